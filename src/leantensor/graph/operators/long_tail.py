"""What we know about the operators that are left to `onnx.reference`."""

import onnx

from leantensor.graph.operators.attributes import attribute_value
from leantensor.graph.operators.base import Arithmetic, UnsupportedOperatorError
from leantensor.graph.operators.registry import DEFINITIONS

# Every operator that is neither listed here nor one of our own rounds.
_ARITHMETIC = {
    Arithmetic.MOVES: (
        "ArrayFeatureExtractor CenterCropPad DictVectorizer EyeLike FeatureVectorizer Imputer "
        "MaxRoiPool MaxUnpool ReverseSequence StringConcat TensorScatter ZipMap"
    ),
    Arithmetic.DISCRETE: (
        "Bernoulli Binarizer BitCast CastMap CategoryMapper ImageDecoder LabelEncoder Multinomial "
        "NonMaxSuppression OneHotEncoder Pack RegexFullMatch StringNormalizer StringSplit Unique "
        "Unpack"
    ),
}
_ARITHMETIC_BY_NAME = {name: kind for kind, names in _ARITHMETIC.items() for name in names.split()}

SETTINGS = {
    "MelWeightMatrix": (3, 4),
    "RoiAlign": (1,),
    "TreeEnsemble": (0,),
    "TreeEnsembleClassifier": (0,),
    "TreeEnsembleRegressor": (0,),
}
"""The float inputs in which a result is not continuous, and which must not be perturbed."""

_LEGACY_BROADCASTING = frozenset(
    {"Add", "And", "Div", "Equal", "Greater", "Less", "Mul", "Or", "Pow", "Sub", "Xor"}
)


def classify(node: onnx.NodeProto) -> Arithmetic:
    if node.op_type not in DEFINITIONS:
        return _ARITHMETIC_BY_NAME.get(node.op_type, Arithmetic.ROUNDS)
    # One of ours, in a version that we do not know.
    rule = DEFINITIONS[node.op_type][-1].arithmetic
    if isinstance(rule, Arithmetic):
        return rule
    return rule({attribute.name: attribute_value(attribute) for attribute in node.attribute})


def prepare_for_reference(node: onnx.NodeProto, version: int) -> None:
    """Spell out in `node` what `onnx.reference` would misread, or refuse what it would ignore."""
    names = {attribute.name for attribute in node.attribute}
    if node.op_type in _LEGACY_BROADCASTING and "axis" in names:
        raise UnsupportedOperatorError(
            f"{node.op_type} with the 'axis' broadcasting of opsets before 7 is not supported"
        )
    if node.op_type == "RoiAlign" and version < 16:
        # It would apply the default of opset 16, which shifts every box by half a pixel.
        node.attribute.append(
            onnx.helper.make_attribute("coordinate_transformation_mode", "output_half_pixel")
        )
    if node.op_type == "Attention" and "softmax_precision" in names:
        # It would narrow the scores to that type, even from float64.
        order = [attribute.name for attribute in node.attribute]
        del node.attribute[order.index("softmax_precision")]
