"""Each remedy for a quantised region is made on one input, and must then hold on others."""

import functools
import logging
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leantensor.backends.runner import Runner
from leantensor.graph.loader import load_graph
from leantensor.repairer import storage
from leantensor.repairer.editor import Editor
from leantensor.repairer.quantised.regions import RESTORED, Surveyor, extents_of
from leantensor.repairer.quantised.remedies import REDUCED_SPAN, REMEDIES
from leantensor.repairer.trials import Clock, Trials
from tests.repairer.models import by_onnxruntime, error, normal, parse
from tests.repairer.test_quantised import dynamic, four_bit

LAYER = "g (float[n, 80] x) => (float[n, 32] y) { [layer] y = MatMul(x, w) }"
LOOKUP = "g (int64[n] x) => (float[n, 32] y) { [layer] y = Gather(w, x) }"


def too_coarse(source, target):
    text = "p = MatMul(x, w) q = QuantizeLinear(p, s, z) y = DequantizeLinear(q, s, z) }"
    weights = {"w": normal(80, 32), "s": np.float32(3), "z": np.int8(0)}
    onnx.save(parse(LAYER.partition("[layer]")[0] + text, **weights), target)


COPIES = [
    (LAYER, dynamic),
    (LOOKUP, dynamic),
    (LAYER, too_coarse),
    (LAYER, functools.partial(four_bit, block=64)),
]


def feeds_of(text, count, seed):
    ids = np.random.default_rng(seed).integers(80, size=count)
    return {"x": ids if text is LOOKUP else normal(count, 80, seed=seed)}


@functools.cache
def adjusted():
    """By each remedy's text: the original's text and model, the edited copy, and its error."""
    found = {}
    for text, quantise in COPIES:
        original, feeds = parse(text, w=normal(80, 32)), feeds_of(text, 40, 0)
        with tempfile.TemporaryDirectory() as folder:
            onnx.save(original, source := Path(folder, "a.onnx"))
            logging.disable()
            try:
                quantise(source, target := Path(folder, "b.onnx"))
            finally:
                logging.disable(logging.NOTSET)
            copy = onnx.load(target)
        graph, right = load_graph(copy), load_graph(original)
        trials = Trials(graph, right, [feeds], Runner("numpy"), Clock(None), lambda *_: None)
        surveyor = Surveyor(graph, trials, 0, extents_of(trials), {})
        name, repair, *_ = surveyor.suspects((), with_losses=True)["y"]
        for option in surveyor.region(name, repair, is_broken=False).options[1:]:
            option.apply(editor := Editor(storage.open_model(copy, graph)), REDUCED_SPAN)
            edited = storage.ir.to_proto(editor.finish())
            seen = error(by_onnxruntime(edited, feeds), by_onnxruntime(original, feeds))
            found.setdefault(option.text, []).append((text, original, edited, seen))
    return found


@pytest.mark.parametrize("remedy", [RESTORED, *(x.text for x in REMEDIES)])
@settings(max_examples=6, deadline=None, derandomize=True)
@given(count=st.integers(1, 70), seed=st.integers(1, 999))
def test_it_is_as_near_on_other_sizes_and_values(remedy, count, seed):
    for text, original, edited, seen in adjusted()[remedy]:
        feeds = feeds_of(text, count, seed)
        other = error(by_onnxruntime(edited, feeds), by_onnxruntime(original, feeds))
        assert other <= 2 * seen + 1e-6 < 0.25
