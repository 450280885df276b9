import onnx

from leantensor.backends.provider_rules import lost_providers
from leantensor.graph.loader import load_graph


def with_weight(kind, level, zero):
    text = f"""
        <ir_version: 10, opset_import: ["" : 18]>
        g (float[1] x) => (float[1] y)
        <{kind}[1] w = {{{level}}}, float s = {{0.5}}, {kind} z = {{{zero}}}> {{
            [weight] v = DequantizeLinear(w, s, z)
            y = Mul(x, v)
        }}"""
    return load_graph(onnx.parser.parse_model(text))


def test_only_a_provider_that_took_the_model_before_is_named():
    signed, unsigned = with_weight("int8", 3, 0), with_weight("uint8", 131, 128)
    (note,) = lost_providers(signed, unsigned)
    assert "TensorRT does not take zero points other than 0" in note
    assert "'weight'" in note
    assert not [*lost_providers(unsigned, unsigned), *lost_providers(unsigned, signed)]
