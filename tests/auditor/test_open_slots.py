"""Free cache slots and tipped levels are excused in a model's outputs, and nothing beside them."""

import itertools

import numpy as np
import pytest

import leantensor as lt
from leantensor.graph.loader import load_graph
from tests.auditor.mutations.case import MICROSOFT, Draws
from tests.auditor.planting import computing
from tests.graph.building import model, node, tensor

TOKENS, USED = 40, 30


def layer(dtype):
    """A right-padded prompt, through a projection into an 8-bit cache."""
    draw, reads = Draws(), ["qkv", *[""] * 4, "last", "total", *[""] * 5, "step", "step"]
    settings = {"k_quant_type": "PER_TENSOR", "v_quant_type": "PER_TENSOR", "kv_cache_bit_width": 8}
    settings |= {"num_heads": 1, "kv_num_heads": 1, "domain": MICROSOFT}
    nodes = [
        node("MatMul", ["x", "w"], ["qkv"]),
        node("GroupQueryAttention", reads, ["y", "keys", "values"], **settings),
    ]
    weights = {"w": (draw.normal(16, 48) / 4).astype(dtype), "step": np.float32([0.03])}
    weights |= {"last": np.int32([USED - 1]), "total": np.int32(TOKENS)}
    outputs = [tensor("y", dtype=dtype), tensor("keys", dtype=np.int8)]
    inputs = [tensor("x", [1, TOKENS, 16], dtype)]
    return model(nodes, inputs, outputs, weights, domains=[MICROSOFT])


def backend(wrong_slot=None):
    """It leaves other junk in each run, and a product that is fused is a step off."""
    junk = itertools.count(20)

    def run(path, feeds):
        is_whole = len(load_graph(path).nodes) > 1 and "keys" in load_graph(path).output_names

        def kernel(each, operands, run):
            first, *caches = run(operands)
            if each.op_type == "MatMul":
                ends = np.resize([9, -9], 48).astype(first.dtype)
                return [np.nextafter(first, ends) if is_whole else first]
            first[:, USED:] = caches[0][:, :, USED:] = next(junk) % 100
            if is_whole and wrong_slot is not None:
                caches[0][:, :, wrong_slot] = 99
            return [first, *caches]

        return computing(kernel)(path, feeds)

    return run


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_only_free_slots_may_hold_anything(dtype):
    assert lt.audit(layer(dtype), backend=backend()).verdict == "clean"
    assert not lt.audit(layer(dtype), backend=backend(wrong_slot=USED - 1)).ok
