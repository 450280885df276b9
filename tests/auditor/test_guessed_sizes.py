"""A size that the audit made up is never a culprit."""

import numpy as np
import pytest

import leantensor as lt
from tests.auditor.planting import blamed
from tests.graph.building import model, node, tensor


def in_threes(*shape):
    split = node("Reshape", ["x", "rows"], ["y"], name="split")
    return model([split], [tensor("x", shape), tensor("z", ["n"])], ["y"], {"rows": [-1, 3]})


@pytest.mark.parametrize("backend", ["numpy", "onnxruntime"])
def test_a_model_that_cannot_run_on_a_guess_asks_for_a_shape(backend):
    with pytest.raises(ValueError, match=r"'split' .*\(length=16\).* of 'x' with --shape"):
        lt.audit(in_threes(1, "length"), backend=backend)


def test_so_does_an_image_that_is_guessed_too_small():
    weights = {"w": np.ones((1, 1, 70, 70), np.float32)}
    proto = model(
        [node("Conv", ["x", "w"], ["y"])], [tensor("x", [1, 1, "h", "w"])], ["y"], weights
    )
    with pytest.raises(ValueError, match=r"h=64, w=64.*--shape"):
        lt.audit(proto)


def test_on_a_size_that_is_given_or_fixed_the_node_is_blamed():
    assert lt.audit(in_threes(1, "length"), shapes={"x": (1, 6)}).verdict == "clean"
    assert blamed(lt.audit(in_threes(1, "length"), shapes={"x": (1, 7)})) == [("model", "split")]
    assert blamed(lt.audit(in_threes(1, 7))) == [("model", "split")]
