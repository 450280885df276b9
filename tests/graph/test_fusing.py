"""Fused plans against the original nodes and ONNX Runtime, with a check of which path ran.

The samples are exports of `torch.nn.EmbeddingBag(10, 4)` without their metadata. Those marked 2.14
are from torch 2.14.1 with onnxscript 0.7.2, and the others from torch 2.13.0.
"""

from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper

import leantensor as lt
from leantensor.graph.structure import subgraphs
from leantensor.kernels.cpu.base.launch import events
from leantensor.program.errors import BackendError
from tests.graph.building import model, node, tensor

EXPORTS = Path(__file__).parents[1] / "data" / "embedding-bags"
NAMES = sorted(path.stem for path in EXPORTS.glob("*.onnx"))
EXPORTERS = ("torchscript", "dynamo", "dynamo-2.14")
DYNAMIC = [f"{by}-{mode}" for by in EXPORTERS for mode in ("sum", "mean", "max")]
TABLE = np.random.default_rng(0).standard_normal((10, 4), np.float32)
TABLE[7, 1], TABLE[8, 2] = np.nan, np.inf


def launches():
    return sum(
        count
        for (name, how), count in events.items()
        if name == "_reduce" and how not in ("compiled", "loaded")
    )


def run(proto, feeds, backend="numpy", outputs=None):
    """The first output or the error, and whether the kernel ran."""
    before = launches()
    try:
        result = next(iter(lt.GraphModel(proto, backend).execute(feeds, outputs).values()))
    except BackendError as error:
        result = error
    return result, launches() > before


def check(proto, feeds, *, kernel, tolerance=1e-5):
    got, ran = run(proto, feeds)
    expected, reference_ran = run(proto, feeds, "exact")
    assert not reference_ran
    assert kernel in (None, ran)
    if isinstance(expected, BackendError):
        assert str(got).endswith(str(expected))
    else:
        lt.assert_close(got, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    return got


def exported(name):
    proto = onnx.load(EXPORTS / f"{name}.onnx")
    weight = next(each for each in proto.graph.initializer if each.name == "weight")
    weight.CopyFrom(numpy_helper.from_array(TABLE, "weight"))
    return proto


def feeds_for(name, indices=(1, -2, 3, 7, 0, 9), offsets=(0, 2, 5)):
    feeds = {"input": np.int64(indices)}
    if "2d" in name:
        feeds["input"] = feeds["input"].reshape(3, 2)
    else:
        feeds["offsets"] = np.int64([*offsets, len(indices)] if "closed" in name else offsets)
    if "weighted" in name:
        feeds["per_sample_weights"] = np.float32(feeds["input"] / 4)
    return feeds


def pooling(op_type, axes, keepdims=0, table=TABLE, opset=21, axis=0):
    as_input = opset >= 18
    attributes = {"keepdims": keepdims} | ({} if as_input else {"axes": axes})
    return model(
        [
            node("Gather", ["table", "ids"], ["rows"], name="lookup", axis=axis),
            node(op_type, ["rows", "axes"][: 1 + as_input], ["y"], **attributes),
        ],
        [tensor("ids", None, np.int64)],
        [tensor("y", None, table.dtype)],
        {"table": table, "axes": np.int64(axes)},
        opset=opset,
    )


def ids(*shape):
    return {"ids": np.random.default_rng(1).integers(-10, 10, shape)}


@pytest.mark.parametrize("op_type", ["ReduceSum", "ReduceMean"])
@pytest.mark.parametrize(("opset", "keepdims"), [(11, 0), (11, 1), (21, 0), (21, 1)])
@pytest.mark.parametrize(
    ("shape", "axes", "kernel"),
    [
        ((5,), [0], True),
        ((5, 3), [-2], True),
        ((2, 3, 2), [2, 1], True),
        ((5, 3), [0], False),
        ((5, 3), [-1], False),
        ((5, 3), [1, 2], False),
        ((5, 0), [1], False),
        ((), [0], False),
    ],
)
def test_gather_then_reduce(op_type, opset, keepdims, shape, axes, kernel):
    check(pooling(op_type, axes, keepdims, opset=opset), ids(*shape), kernel=kernel)


@pytest.mark.parametrize(
    ("table", "kernel"),
    [
        (TABLE.astype(np.float16), True),
        (TABLE.astype(ml_dtypes.bfloat16), True),
        (TABLE.reshape(10, 2, 2), True),
        (TABLE[:, 0], True),
        (np.arange(40).reshape(10, 4), False),
    ],
)
def test_kinds_of_table(table, kernel):
    check(pooling("ReduceMean", [1], table=table), ids(5, 3), kernel=kernel, tolerance=1e-2)


def test_other_uses_of_the_rows_and_other_axes_stay_unfused():
    proto = pooling("ReduceSum", [1])
    assert not run(proto, ids(5, 3), outputs=["y", "rows"])[1]
    proto.graph.node.append(node("Neg", ["rows"], ["z"]))
    proto.graph.output.append(tensor("z"))
    check(proto, ids(5, 3), kernel=False)
    check(pooling("ReduceSum", [1], axis=1), {"ids": np.int64([[0, 1]])}, kernel=False)


@pytest.mark.parametrize("index", [10, -11])
def test_a_bad_index_names_its_node(index):
    error = check(pooling("ReduceSum", [1]), {"ids": np.int64([[0, index]])}, kernel=None)
    assert "node 'lookup' (Gather)" in str(error)
    for name in DYNAMIC:
        error = check(exported(name), feeds_for(name, [0, 1, index, 2, 3, 4]), kernel=None)
        assert isinstance(error, BackendError)


@pytest.mark.parametrize("name", NAMES)
def test_exported_bags(name):
    check(exported(name), feeds_for(name), kernel=True)
    check(exported(name), feeds_for(name, offsets=(0, 0, 6)), kernel=True)


@pytest.mark.parametrize("name", NAMES)
def test_exported_bags_agree_with_onnx_runtime(name):
    pytest.importorskip("onnxruntime")
    feeds = feeds_for(name, [1, -1, 3, 3, 0, 5])
    # ONNX Runtime 1.32 crashes while it optimises the export that torch has not.
    peer = "onnxruntime:optimize=off" if "unoptimised" in name else "onnxruntime"
    got, expected = (run(exported(name), feeds, each)[0] for each in ("numpy", peer))
    lt.assert_close(got, expected)


@pytest.mark.parametrize("name", DYNAMIC)
@pytest.mark.parametrize("offsets", [(0, 4, 2), (0, 2, 9), (0, -2), (-3, 5), (2, 4), (6,), ()])
def test_odd_offsets(name, offsets):
    check(exported(name), feeds_for(name, offsets=offsets), kernel=None)


def test_the_gathered_rows_of_an_exported_bag_can_be_asked_for():
    name = "dynamo-sum"
    assert not run(exported(name), feeds_for(name), outputs=["bags", "new_weight"])[1]


def nested_nodes(owner):
    for body in subgraphs(owner):
        for inner in body.node:
            yield inner
            yield from nested_nodes(inner)


def body_nodes(proto):
    return [inner for owner in proto.graph.node for inner in nested_nodes(owner)]


def graphs_within(graph):
    yield graph
    for owner in graph.node:
        for body in subgraphs(owner):
            yield from graphs_within(body)


def respell(proto, spell):
    """Pass each node's result through the nodes that `spell(node, source, result)` gives."""
    for graph in list(graphs_within(proto.graph))[::-1]:
        nodes = []
        for each in graph.node:
            result = each.output[0]
            extra = spell(each, f"{result}_before", result)
            each.output[0] = f"{result}_before" if extra else result
            nodes += [onnx.NodeProto.FromString(each.SerializeToString()), *extra]
        del graph.node[:]
        graph.node.extend(nodes)
    return proto


def through_identity(_, source, result):
    return [node("Identity", [source], [result])]


def through_casts(writer, source, result):
    to = {"Shape": TensorProto.INT64, "Equal": TensorProto.BOOL, "Less": TensorProto.BOOL}
    to |= dict.fromkeys(("Mul", "ReduceSum", "ReduceMean", "ReduceMax"), TensorProto.FLOAT)
    if writer.op_type in to:
        return [node("Cast", [source], [result], to=to[writer.op_type])]
    is_table = writer.op_type == "Gather" and writer.input[0] == "weight"
    return [node("CastLike", [source, "weight"], [result])] if is_table else []


def through_arithmetic(writer, source, result):
    if writer.op_type != "Constant" or writer.attribute[0].t.data_type != TensorProto.INT64:
        return []
    return [
        node("Neg", [source], [f"{source}_negated"]),
        node("Neg", [f"{source}_negated"], [result]),
    ]


@pytest.mark.parametrize("spell", [through_identity, through_casts, through_arithmetic])
@pytest.mark.parametrize(
    "name", [*DYNAMIC, "torchscript-sum-weighted", "dynamo-2.14-mean-unoptimised"]
)
def test_another_spelling_of_the_same_bag_is_fused(name, spell):
    got = check(respell(exported(name), spell), feeds_for(name), kernel=True)
    np.testing.assert_array_equal(got, run(exported(name), feeds_for(name))[0])


@pytest.mark.parametrize("name", ["torchscript-sum-weighted", "dynamo-2.14-sum"])
@pytest.mark.parametrize("op_type", ["Gather", "Mul", "ReduceSum"])
def test_a_cast_that_rounds_keeps_its_effect(name, op_type):
    def through_float16(writer, source, result):
        if writer.op_type != op_type or (op_type == "Gather" and writer.input[0] != "weight"):
            return []
        return [
            node("Cast", [source], [f"{source}_half"], to=TensorProto.FLOAT16),
            node("CastLike", [f"{source}_half", "weight"], [result]),
        ]

    assert not run(respell(exported(name), through_float16), feeds_for(name))[1]


@pytest.mark.parametrize(("to", "kernel"), [(TensorProto.FLOAT, True), (TensorProto.DOUBLE, False)])
def test_a_cast_between_gather_and_reduce(to, kernel):
    def cast(writer, source, result):
        return [node("Cast", [source], [result], to=to)] if writer.op_type == "Gather" else []

    proto = respell(pooling("ReduceSum", [1]), cast)
    proto.graph.output[0].type.tensor_type.elem_type = to
    check(proto, ids(5, 3), kernel=kernel)
    assert not run(proto, ids(5, 3), outputs=["y", "rows_before"])[1]


@pytest.mark.parametrize(("two", "kernel"), [(2, True), (3, False)])
def test_a_constant_that_can_be_fed_is_checked_on_each_run(two, kernel):
    name = "dynamo-2.14-sum"
    proto = exported(name)
    proto.graph.input.append(tensor("int64_2", [], np.int64))
    check(proto, feeds_for(name) | {"int64_2": np.array(two)}, kernel=kernel)


def test_the_mode_of_an_unoptimised_export_is_read_from_its_constants():
    name = "dynamo-2.14-mean-unoptimised"
    proto = exported(name)
    for target in body_nodes(proto):
        if target.output[0] == "mode":
            target.attribute[0].i = 0
    got = check(proto, feeds_for(name), kernel=True)
    np.testing.assert_array_equal(got, run(exported("dynamo-sum"), feeds_for(name))[0])


def swap_inputs(target):
    if len(target.input) < 2:
        return False
    target.input[-2:] = [target.input[-1], target.input[-2]]
    return True


def change_operator(target):
    others = {"Add": "Sub", "Sub": "Add", "Mul": "Add", "Div": "Mul", "Less": "LessOrEqual"}
    others |= {"Equal": "Less", "ReduceSum": "ReduceProd", "ReduceMean": "ReduceMin"}
    if target.op_type not in others:
        return False
    target.op_type = others[target.op_type]
    return True


def change_attribute(target):
    for attribute in target.attribute:
        if attribute.name in ("axis", "keepdims", "start"):
            attribute.i += 1
            return True
        if attribute.name == "value":
            attribute.t.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(attribute.t) - 1))
            return True
    return False


@pytest.mark.parametrize("name", ["torchscript-sum-weighted", "dynamo-mean", "dynamo-2.14-mean"])
@pytest.mark.parametrize("mutate", [swap_inputs, change_operator, change_attribute])
def test_a_changed_body_stays_unfused(name, mutate):
    mutated = 0
    for position in range(len(body_nodes(exported(name)))):
        proto = exported(name)
        target = body_nodes(proto)[position]
        # With another counter or condition the loop might never end.
        is_stepping = target.output[0] in ("index_tensor_56", "int64_1_55_cast")
        if not is_stepping and mutate(target):
            assert not run(proto, feeds_for(name))[1], target
            mutated += 1
    assert mutated


@pytest.mark.parametrize("constant", ["int64_2", "index_tensor", "int64_0_1d_31", "val_0"])
def test_a_changed_outer_constant_runs_the_original_nodes(constant):
    proto = exported("dynamo-mean")
    weight = next(each for each in proto.graph.initializer if each.name == constant)
    weight.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weight) + 1, constant))
    check(proto, feeds_for("dynamo-mean"), kernel=False)


def test_the_loop_fuses_alone_when_its_bounds_are_asked_for():
    name = "torchscript-mean"
    got, ran = run(exported(name), feeds_for(name), outputs=["bags", "/Slice_output_0"])
    assert ran
    lt.assert_close(got, run(exported(name), feeds_for(name), "exact")[0], equal_nan=True)


def test_changed_nodes_before_the_loop_keep_their_effect():
    name = "torchscript-sum"
    for position in range(len(exported(name).graph.node) - 1):
        proto = exported(name)
        target = proto.graph.node[position]
        if swap_inputs(target) or change_attribute(target):
            check(proto, feeds_for(name), kernel=None)
