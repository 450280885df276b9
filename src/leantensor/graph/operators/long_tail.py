"""What we know about the operators that are left to `onnx.reference`."""

import onnx

from leantensor.graph.operators.registry import DEFINITIONS, qualified_name
from leantensor.graph.operators.standard.spectra import rounded_angles
from leantensor.program.error_models import (
    DISCRETE,
    MOVES,
    RANDOM,
    ROUNDS,
    Arithmetic,
    Attributes,
    ErrorModel,
    longest_axis,
)
from leantensor.program.operator import UnsupportedOperatorError

_DECLARED = {
    "CenterCropPad EyeLike MaxRoiPool MaxUnpool ReverseSequence StringConcat TensorScatter "
    "ml.ArrayFeatureExtractor ml.DictVectorizer ml.FeatureVectorizer ml.Imputer ml.ZipMap": MOVES,
    "BitCast ImageDecoder NonMaxSuppression Pack RegexFullMatch StringNormalizer StringSplit "
    "Unique Unpack ml.Binarizer ml.CastMap ml.CategoryMapper ml.LabelEncoder "
    "ml.OneHotEncoder": DISCRETE,
    "Bernoulli": RANDOM,
    "RandomNormal RandomNormalLike RandomUniform RandomUniformLike": RANDOM.but(
        arithmetic=Arithmetic.ROUNDS
    ),
    "BlackmanWindow HammingWindow HannWindow SoftmaxCrossEntropyLoss": ROUNDS.but(near_one=True),
    "DFT": ROUNDS.but(growth=lambda call: rounded_angles(longest_axis(call))),
    "MelWeightMatrix": ROUNDS.but(settings=(3, 4)),
    # Its coordinates are rounded, and are as large as the image.
    "RoiAlign": ROUNDS.but(growth=longest_axis, settings=(1,)),
    "ml.TreeEnsemble ml.TreeEnsembleClassifier ml.TreeEnsembleRegressor": ROUNDS.but(settings=(0,)),
}
_ERROR_MODELS = {
    name.replace("ml.", "ai.onnx.ml."): model
    for names, model in _DECLARED.items()
    for name in names.split()
}

_LEGACY_BROADCASTING = frozenset(
    {"Add", "And", "Div", "Equal", "Greater", "Less", "Mul", "Or", "Pow", "Sub", "Xor"}
)


def error_model_of(domain: str, op_type: str, attributes: Attributes) -> ErrorModel:
    name = qualified_name(domain, op_type)
    if name not in DEFINITIONS:
        return _ERROR_MODELS.get(name, ROUNDS)
    # One of ours in a version that we do not know, whose inputs may mean something else.
    known = DEFINITIONS[name][-1].error_model(attributes)
    return ROUNDS.but(arithmetic=known.arithmetic, near_one=known.near_one, random=known.random)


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
