import ml_dtypes
import numpy as np
import pytest
import torch

import leantensor as lt
from leantensor.feeds.checks import check_inputs
from leantensor.graph.generated_inputs import generate_inputs
from leantensor.graph.loader import load_graph
from tests.graph.building import dense_layer, model, node, tensor


def taking(*inputs, nodes=(), weights=None):
    return load_graph(model(nodes, inputs, [inputs[0]], weights))


def tokens(name):
    return tensor(name, ["batch", "sequence"], np.int64)


TEXT = taking(
    tokens("input_ids"),
    tokens("attention_mask"),
    tokens("token_type_ids"),
    tensor("lengths", ["batch"], np.int32),
    nodes=[
        node("Gather", ["words", "input_ids"], ["a"]),
        node("Identity", ["token_type_ids"], ["types"]),
        node("OneHot", ["types", "depth", "levels"], ["b"]),
    ],
    weights={"words": np.zeros((7, 2)), "depth": np.int64(3), "levels": np.float32([0, 1])},
)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"inputids": 1}, r"no input 'inputids' \(did you mean 'input_ids'\?\)"),
        ({"input_ids": [1]}, r"'input_ids' has shape \[1\], but the model takes \[batch, sequence"),
        ({"attention_mask": [[1], [1]]}, "sequence is 16 in 'input_ids'"),
        ({"input_ids": np.full((2, 16), 0.5)}, "is float64, but the model takes int64"),
        ({"input_ids": [[1], [1, 2]]}, "'input_ids' is not an array"),
        ({"input_ids": [["1"]]}, "but the model takes int64"),
        ({"input_ids": None}, "is None"),
    ],
)
def test_bad_inputs(change, message):
    with pytest.raises(ValueError, match=message):
        check_inputs(TEXT, generate_inputs(TEXT) | change)


def test_missing_and_misshapen_inputs():
    graph = taking(tensor("x", [2]))
    with pytest.raises(ValueError, match=r"missing input 'x' \(float32 \[2\]\)"):
        check_inputs(graph, {})
    with pytest.raises(ValueError, match=r"has shape \[3\], but the model takes \[2\]"):
        check_inputs(graph, {"x": [1, 2, 3]})
    with pytest.raises(TypeError, match="must map names"):
        check_inputs(graph, np.zeros(2))


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (np.int32([-1, 5]), np.int64),
        (np.float64([0.5, np.nan, np.inf]), np.float32),
        (np.array([1, 2], ">f4"), np.float32),
        (np.array([1, 2], "q"), np.int64),
        (np.int64([0, 1]), bool),
        (np.float32([1.5]), ml_dtypes.bfloat16),
        ([0.1, 2], np.float32),
        (["a", "b"], object),
    ],
)
def test_casts_that_keep_values(value, dtype):
    checked = check_inputs(taking(tensor("x", None, dtype)), {"x": value})["x"]
    assert checked.dtype.char == np.dtype(dtype).char
    assert checked.dtype.isnative
    np.testing.assert_array_equal(checked, np.array(value, dtype))


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (np.float64([0.1]), np.float32),
        (np.int64([-1]), np.uint64),
        (np.int64([2**31]), np.int32),
        (np.int64([2**53 + 1]), np.float64),
        (np.int64([2]), bool),
        (np.float32([np.nan]), np.int32),
        (np.complex64([1j]), np.float32),
        ([1e300], np.float32),
    ],
)
def test_casts_that_would_change_values(value, dtype):
    with pytest.raises(ValueError, match="a cast would change its values"):
        check_inputs(taking(tensor("x", None, dtype)), {"x": value})


def test_torch_tensors_are_read_in_place():
    torch = pytest.importorskip("torch")
    graph = taking(tensor("x"), tensor("narrow", None, ml_dtypes.bfloat16))
    x = torch.ones(2, requires_grad=True)
    checked = check_inputs(graph, {"x": x, "narrow": x.bfloat16()})
    assert checked["x"].ctypes.data == x.data_ptr()
    assert checked["narrow"].tolist() == [1, 1]


def test_generated_integers_are_valid():
    inputs = check_inputs(TEXT, generate_inputs(TEXT, {"input_ids": (3, 40)}))
    assert set(inputs["input_ids"].flat) == set(range(7))
    assert set(inputs["token_type_ids"].flat) == set(range(3))
    assert inputs["attention_mask"].sum(axis=1).tolist() == [40, 40, 30]
    assert inputs["lengths"].tolist() == [40, 40, 40]


def test_a_tiny_mask_is_never_all_zero():
    assert generate_inputs(TEXT, {"input_ids": (1, 1)})["attention_mask"].all()


def test_default_sizes_and_seeds():
    graph = taking(tensor("x", ["n", 3, None, None]), tensor("y", ["n", "past + 1"]))
    first, again, other = (generate_inputs(graph, seed=seed) for seed in (1, 1, 2))
    assert (first["x"].shape, first["y"].shape) == ((2, 3, 64, 64), (2, 17))
    assert np.array_equal(first["x"], again["x"])
    assert not np.array_equal(first["x"], other["x"])


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"input_id": (1, 2)}, "did you mean 'input_ids'"),
        ({"input_ids": (1,)}, "2 dimensions, not 1"),
        ({"input_ids": (1, -2)}, "non-negative integers"),
        ({"input_ids": (1, 2), "lengths": (3,)}, "batch is 1 in 'input_ids'"),
    ],
)
def test_bad_shapes(shapes, message):
    with pytest.raises(ValueError, match=message):
        generate_inputs(TEXT, shapes)


def test_an_input_of_unknown_rank_needs_a_shape():
    with pytest.raises(ValueError, match="no shape for input 'x'"):
        generate_inputs(taking(tensor("x")))


def test_a_tensor_that_was_fed_can_still_be_resized_and_a_freed_one_is_refused():
    x, layer = torch.ones(2, 4), lt.GraphModel(dense_layer())
    layer.execute({"x": x})
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=r"input 'x'.*storage"):
        layer.execute({"x": x})
