"""Random graphs with planted faults. `python -m benchmarks.planted` tries many more."""

import pytest

from benchmarks.planted.faults import CASES
from benchmarks.planted.graphs import TYPES, Network

SEEDS = (0, 7, 10)


def test_the_seeds_cover_masks_mixed_scales_and_bodies():
    types = {x.op_type for seed in SEEDS for x in Network(seed, "float32").model.graph.node}
    assert types >= {"Softmax", "Concat", "If", "Loop", "LayerNormalization"}


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("case", CASES.values(), ids=lambda x: x.__name__)
def test_the_fault_is_named_alone(case, kind):
    assert {case(seed, kind) for seed in SEEDS} <= {"right", None}
