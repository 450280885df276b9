"""Signatures stand in for schemas, and what they do not list is refused."""

import inspect

import onnx
import pytest
from onnxruntime.capi._pybind_state import get_all_operator_schema

from leantensor.graph.operators import bind
from leantensor.graph.operators.attributes import attribute_value
from leantensor.graph.operators.registry import DEFINITIONS
from leantensor.program.operator import UnsupportedOperatorError
from tests.graph.operators.microsoft.checking import fused
from tests.graph.operators.nodes import MICROSOFT, make_node, normal

X = normal(1, 2, 8)
HEADS = {"num_heads": 1, "kv_num_heads": 1}


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "message"),
    [
        ("Gelu", [X], {"approximate": "tanh"}, "the attribute 'approximate'"),
        ("Gelu", [X, X], {}, "more than 1 inputs"),
        ("Attention", [X, X], {}, "lacks its attribute 'num_heads'"),
        ("Attention", [X, X], {"num_heads": 1, "do_rotary": 1}, "do_rotary=1"),
        ("FusedMatMul", [X, X], {"work": 1}, "the attribute 'work'"),
        ("FusedConv", [X, X], {"activation": "Mish"}, "activation='Mish'"),
        ("MoE", [X, *[None] * 5, X], {}, "the input 'third'"),
        ("GroupQueryAttention", [X], HEADS | {"qk_output": 1}, "qk_output=1"),
        ("GroupQueryAttention", [X], HEADS | {"imitating": 1}, "the attribute 'imitating'"),
        ("Gelu", [X], {"domain": "", "opset": 17}, "not a standard ONNX operator"),
    ],
)
def test_refused_before_running(op_type, inputs, attributes, message):
    with pytest.raises(UnsupportedOperatorError, match=message):
        fused(op_type, inputs, **attributes)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes"),
    [
        ("MultiHeadAttention", [X, X, X], {"num_heads": 1, "outputs": 4}),
        ("MultiHeadAttention", [X, X, X, None, normal(5)], {"num_heads": 1}),
        ("MultiHeadAttention", [X[:, :1], X, X], {"num_heads": 1, "unidirectional": 1}),
        ("RotaryEmbedding", [X] * 4, {"scale": 2.0}),
    ],
)
def test_refused_when_run(op_type, inputs, attributes):
    with pytest.raises(UnsupportedOperatorError, match="not supported"):
        fused(op_type, inputs, **attributes).run(inputs)


def test_a_later_version_of_the_domain_is_refused():
    with pytest.raises(UnsupportedOperatorError):
        bind(make_node("Gelu", [X], domain=MICROSOFT), {MICROSOFT: 2})


def test_signatures_agree_with_the_runtimes_schemas():
    schemas = {
        each.name: each
        for domain in ("", MICROSOFT)
        for each in get_all_operator_schema()
        if each.domain == domain and each.since_version == 1
    }
    names = [name for name in DEFINITIONS if name.startswith(MICROSOFT)]
    assert len(names) > 30
    for name in names:
        schema = schemas[name.removeprefix(f"{MICROSOFT}.")]
        for each in inspect.signature(DEFINITIONS[name][0].function).parameters.values():
            if each.kind is not each.KEYWORD_ONLY or each.name in (
                "work",
                "output_count",
                "imitating",
            ):
                continue
            declared = schema.attributes[each.name]
            assert declared.required == (each.default is each.empty), (name, each.name)
            default = onnx.AttributeProto.FromString(declared._default_value)
            if default.type:
                assert each.default == attribute_value(default), (name, each.name)
