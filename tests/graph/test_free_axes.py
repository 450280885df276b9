"""Sizes that a model leaves open, though only one of them can work."""

import numpy as np
import pytest

import leantensor as lt
from leantensor.graph.free_axes import derived_sizes
from leantensor.graph.generated_inputs import generate_inputs, guessed_axes
from leantensor.graph.loader import load_graph
from tests.graph.building import model, node, tensor

MICROSOFT = "com.microsoft"


def ones(*shape):
    return np.ones(shape, np.float32)


def decoder(**attributes):
    """Heads of size 24, which no guess would be, and nothing declared about inner tensors."""
    reads = ["qkv", "", "", "keys", "values", "last", "length"]
    settings = {"num_heads": 2, "kv_num_heads": 1, "domain": MICROSOFT} | attributes
    nodes = [
        node("MatMul", ["x", "w"], ["qkv"]),
        node("ReduceSum", ["mask", "one"], ["count"], keepdims=0),
        node("Sub", ["count", "unit"], ["last"]),
        node("ReduceMax", ["count"], ["length"], keepdims=0),
        node("GroupQueryAttention", reads, ["y", "new_keys", "new_values"], **settings),
    ]
    inputs = [tensor("x", ["batch", "tokens", 8]), tensor("mask", ["batch", "total"], np.int32)]
    inputs += [tensor(name, ["batch", 1, "past", "head"]) for name in ("keys", "values")]
    weights = {"w": ones(8, 96), "one": np.int64([1]), "unit": np.int32(1)}
    return load_graph(model(nodes, inputs, ["y"], weights, domains=[MICROSOFT]))


def test_a_cache_has_the_head_size_and_window_of_its_attention():
    assert derived_sizes(decoder()) == {"head": 24}
    assert derived_sizes(decoder(kv_cache_bit_width=4)) == {"head": 12}
    windowed = decoder(sliding_window_cache=1, local_window_size=5)
    assert derived_sizes(windowed) == {"head": 24, "past": 5}


@pytest.mark.parametrize(
    ("given", "tokens", "past"),
    [
        ({}, 1, 16),
        ({"x": (2, 7, 8)}, 7, 0),
        ({"mask": (2, 9)}, 1, 8),
        ({"keys": (2, 1, 3, 24)}, 1, 3),
        ({"keys": (2, 1, 3, 24), "mask": (2, 9)}, 6, 3),
        ({"keys": (2, 1, 3, 24), "x": (2, 7, 8)}, 7, 3),
    ],
)
def test_the_mask_covers_the_cache_and_the_new_tokens(given, tokens, past):
    shapes = {name: x.shape for name, x in generate_inputs(decoder(), given).items()}
    assert (shapes["x"], shapes["mask"]) == ((2, tokens, 8), (2, past + tokens))
    assert shapes["values"] == (2, 1, past, 24)


@pytest.mark.parametrize("dim", ["width", None])
@pytest.mark.parametrize(
    ("reader", "weight", "shape"),
    [
        (node("MatMul", ["x", "w"], ["y"]), ones(5, 3), (2, 5)),
        (node("Gemm", ["x", "w"], ["y"], transB=1), ones(3, 5), (2, 5)),
        (node("Conv", ["x", "w"], ["y"], group=5), ones(5, 1, 3), (2, 5, 4)),
        (node("Concat", ["w", "x"], ["y"], axis=0), ones(1, 5), (2, 5)),
    ],
    ids=lambda x: getattr(x, "op_type", ""),
)
def test_a_weight_fixes_the_axis_that_it_meets(reader, weight, shape, dim):
    proto = model([reader], [tensor("x", ["n", dim, *shape[2:]])], ["y"], {"w": weight})
    assert generate_inputs(load_graph(proto))["x"].shape == shape
    assert lt.audit(proto, backend="numpy").verdict == "clean"


def test_only_sizes_that_are_neither_given_nor_derived_are_guesses():
    assert guessed_axes(decoder(), {"x": (2, 1, 8)}) == {
        "mask": ["total=17"],
        "keys": ["past=16"],
        "values": ["past=16"],
    }
    assert not guessed_axes(decoder(), {"x": (2, 1, 8), "mask": (2, 4), "keys": (2, 1, 3, 24)})
