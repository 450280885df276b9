"""Two processes give what one gives on the joined batch. The checks are in `scenarios`."""

import pytest
import torch

from tests.distributed.ranks import Ranks


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    pair = Ranks(tmp_path_factory)
    yield pair
    pair.stop()


@pytest.mark.parametrize("lazy", [False, True], ids=["exact", "lazy"])
@pytest.mark.parametrize("name", ["SGD", "Adagrad", "RowwiseAdagrad", "RMSprop", "Adam", "AdamW"])
def test_training(ranks, name, lazy):
    ranks.run("training", optimiser=name, options={"lazy": lazy})


@pytest.mark.parametrize(
    "options",
    [{"passes": 3}, {"gradient_as_bucket_view": True}, {"find_unused_parameters": True}],
    ids=str,
)
def test_accumulation_and_options(ranks, options):
    ranks.run("training", optimiser="SGD", options={"momentum": 0.9}, **options)


def test_bytes_follow_the_rows_touched_not_the_table(ranks):
    ranks.run("bytes_follow_rows")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_rows_are_summed_in_float32(ranks, dtype):
    ranks.run("half_rows", dtype=dtype)


def test_groups_other_than_the_default(ranks):
    ranks.run("other_groups")


BATCH_NORMS = {
    "unequal batches": {},
    "one empty": {"split": 0},
    "one fully masked": {"masked": 2},
    "both fully masked": {"masked": 6},
    "no mask": {"has_mask": False},
    "no mask, one empty": {"has_mask": False, "split": 6},
    "no mask, one value": {"has_mask": False, "split": 1, "shape": (6, 3)},
    "2d, cumulative": {"shape": (6, 3, 2, 4), "momentum": None},
    "3d, untracked": {"shape": (6, 3, 2, 2, 3), "track_running_stats": False},
    "no bias": {"bias": False},
    "no input gradient": {"needs_gradient": ()},
    "one input gradient": {"needs_gradient": (1,)},
    "one input gradient, no parameters": {"needs_gradient": (0,), "affine": False},
    "mean dwarfs spread": {"offset": 1e9},
    "bfloat16": {"dtype": torch.bfloat16},
    "compiled": {"compiled": True},
}


@pytest.mark.parametrize("case", BATCH_NORMS)
def test_batch_norm(ranks, case):
    ranks.run("batch_norm", **BATCH_NORMS[case])


def test_batch_norm_makes_no_temporary(ranks):
    ranks.run("batch_norm_memory")


def test_evaluation_communicates_nothing(ranks):
    ranks.run("evaluation_is_silent")


def test_a_collection_under_ddp(ranks):
    ranks.run("collection")


@pytest.mark.parametrize("name", ["SGD", "RowwiseAdagrad", "AdamW"])
def test_fully_sharded(ranks, name):
    ranks.run("fully_sharded", optimiser=name)
