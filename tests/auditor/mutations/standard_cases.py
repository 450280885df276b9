"""A case for each definition of an ONNX operator, with `b` samples of width `n`."""

import numpy as np
from onnx import TensorProto, numpy_helper

from tests.auditor.mutations.case import Draws, case, int64, scalar


def standard_cases(b, n):
    for family in (_elementwise, _reducing, _layers, _moving, _quantised, _containers):
        yield from family(Draws(), b, n)


def _elementwise(draw, b, n):
    x, y, z = (draw.normal(b, n) for _ in range(3))
    unit, positive = draw.between(-0.9, 0.9, b, n), draw.between(1.1, 3, b, n)
    flags, bits = (x > 0, y > 0), (draw.levels(b, n), draw.levels(b, n))
    for names, inputs in [
        ("Abs Neg Atan Cosh Exp Expm1 Asinh Cos Sin Sinh Tanh Erf Reciprocal IsNaN", [x]),
        ("Relu Sigmoid HardSwish Softplus Softsign Mish Ceil Floor Round Sign", [2 * x]),
        ("Asin Acos Atanh Tan Log1p", [unit]),
        ("Sqrt Log Acosh", [positive]),
        ("Add Sub Mul Div PRelu Equal Greater GreaterOrEqual Less LessOrEqual", [x, y]),
        ("Sum Mean Max Min", [x, y, z]),
        ("And Or Xor", flags),
        ("BitwiseAnd BitwiseOr BitwiseXor", bits),
        ("Not", flags[:1]),
        ("BitwiseNot", bits[:1]),
        ("Pow", [positive, y]),
        ("Clip", [x, scalar(-0.5), scalar(1)]),
    ]:
        yield from (case(name, *inputs) for name in names.split())
    yield case("Where", y < y.max(), x, y).but(nan_in=1)
    yield case("Mod", draw.whole(-50, 0, b, n), draw.whole(3, 9, b, n), fmod=(0, 1))
    yield case("BitShift", bits[0], bits[1] % 4, direction=("LEFT", "RIGHT"))
    infinite = np.where(np.abs(x) > 0.3, x * np.inf, x)
    yield case("IsInf", infinite, detect_negative=(1, 0), detect_positive=(1, 0))
    for name in ("LeakyRelu", "Elu", "Celu", "Swish"):
        yield case(name, x, alpha=(0.5, 0.501))
    yield case("ThresholdedRelu", x, alpha=(0.1, -1.0))
    yield case("Shrink", x, bias=(0.1, 0.101), lambd=(0.1, 1.0))
    yield case("Selu", x, alpha=(1.67, 1.671), gamma=(1.05, 1.051))
    yield case("HardSigmoid", x, alpha=(0.2, 1 / 6), beta=(0.5, 0.501))
    yield case("SwiGLU", x, y, alpha=(1.0, 1.001))
    yield case("Gelu", x, approximate=("none", "tanh"))
    yield case("GeGLU", x, y, approximate=("none", "tanh"))
    yield case("Cast", x, to=(TensorProto.DOUBLE, TensorProto.FLOAT))
    yield case("Cast", 100 * x, to=(TensorProto.INT32, TensorProto.INT64))
    yield case("CastLike", 1000 * x, scalar(0, np.float64))


def _reducing(draw, b, n):
    x, positive, last = draw.normal(b, 3, n), draw.between(0.8, 1.3, b, 3, n), int64(-1)
    for names, data in [
        ("Sum Mean Max Min L1 L2 SumSquare LogSumExp", x),
        ("Prod LogSum", positive),
    ]:
        yield from (case(f"Reduce{name}", data, last, keepdims=(1, 0)) for name in names.split())
    tied = np.concatenate([x, x], -1)
    for name in ("ArgMax", "ArgMin"):
        yield case(name, tied, axis=(2, 1), keepdims=(1, 0), select_last_index=(0, 1))
    for name in ("CumSum", "CumProd"):
        yield case(name, positive, scalar(2, np.int64), exclusive=(0, 1), reverse=(0, 1))
    yield case("TopK", x, int64(3), axis=(2, 1), largest=(1, 0)).but(outputs=2)
    for name in ("Softmax", "LogSoftmax", "Hardmax"):
        yield case(name, x, axis=(2, 1))
        yield case(name, x, axis=(1, 2)).but(opset=11)

    image = draw.normal(b, 2, 5, n)
    window = {"kernel_shape": ([2, 3], [3, 2]), "pads": ([1, 1, 0, 0], [0, 0, 1, 1])}
    yield case("MaxPool", image, storage_order=(0, 1), **window).but(outputs=2)
    yield case("AveragePool", image, count_include_pad=(0, 1), **window)
    yield case("LpPool", image, p=(2, 3), **window)
    yield from (case(f"Global{name}Pool", image) for name in ("Average", "Max"))
    yield case("GlobalLpPool", image, p=(2, 3))


def _layers(draw, b, n):
    x, row, matrix = draw.normal(b, 4, n), draw.normal(n), draw.normal(n, n)
    channels = [draw.normal(4) for _ in range(3)]
    epsilon = {"epsilon": (1e-5, 1e-4)}
    yield case("LayerNormalization", x, row, row, axis=(-1, 1), **epsilon).but(outputs=3)
    yield case("RMSNormalization", x, row, axis=(-1, 1), **epsilon)
    yield case("InstanceNormalization", x, *channels[:2], **epsilon)
    yield case("GroupNormalization", x, *channels[:2], num_groups=(2, 4), **epsilon)
    groups = draw.normal(2), draw.normal(2)
    yield case("GroupNormalization", x, *groups, num_groups=2, **epsilon).but(opset=18)
    batch = case("BatchNormalization", x, *channels, draw.between(0.5, 1, 4), **epsilon)
    yield from (batch, batch.but(opset=11))
    training = case(batch.op_type, *batch.inputs, training_mode=1, momentum=(0.9, 0.901))
    yield training.but(outputs=3)
    image = draw.normal(b, 4, 3, n)
    yield case("LRN", image, size=(3, 5), alpha=(0.1, 0.11), beta=(0.75, 0.76), bias=(1.0, 1.001))
    yield case("LpNormalization", x, axis=(-1, 1), p=(2, 1))
    yield case("MeanVarianceNormalization", image, axes=([0, 2, 3], [2, 3]))

    yield case("MatMul", x, matrix)
    yield case("Gemm", x[0], matrix, row, alpha=(1.0, 1.001), beta=(1.0, 1.001), transB=(0, 1))
    yield case("Einsum", x, matrix, equation=("bij,jk->bik", "bij,kj->bik"))
    window = {"pads": ([1, 1, 0, 0], [0, 0, 1, 1]), "dilations": ([1, 1], [1, 2])}
    for name in ("Conv", "ConvTranspose"):
        yield case(name, image, draw.normal(4, 4, 2, 3), channels[0], **window)
    for name, gates, more in [
        ("RNN", 1, {"activations": (["Tanh"], ["Softsign"])}),
        ("GRU", 3, {"linear_before_reset": (0, 1)}),
        ("LSTM", 4, {"input_forget": (0, 1)}),
    ]:
        weights = [draw.normal(1, 3 * gates, width) / width**0.5 for width in (n, 3)]
        inputs = draw.normal(4, b, n), *weights, draw.normal(1, 6 * gates)
        yield case(name, *inputs, hidden_size=3, direction=("forward", "reverse"), **more)

    signal, step = draw.normal(b, 4 * n, 1), scalar(3, np.int64)
    yield case("STFT", signal, step, row, onesided=(1, 0))
    grid = draw.between(-1.1, 1.1, b, 3, n, 2)
    for modes in (("linear", "cubic"), ("nearest", "linear")):
        yield case("GridSample", image, grid, mode=modes, align_corners=(0, 1))
    scales = np.float32([1, 1, 2, 3])
    corners = {"coordinate_transformation_mode": ("half_pixel", "align_corners")}
    yield case("Resize", image, None, scales, mode=("linear", "cubic"), **corners)
    yield case("Resize", image, None, scales, mode="cubic", cubic_coeff_a=(-0.75, -0.5))
    yield case("Resize", image, None, scales, nearest_mode=("round_prefer_floor", "floor"))
    yield case("Resize", image, scales, mode=("linear", "nearest")).but(opset=10)
    yield case("Upsample", image, scales, mode=("nearest", "linear")).but(opset=9)


def _moving(draw, b, n):
    x, square, image = draw.normal(b, 4, n), draw.normal(n, n), draw.normal(b, 8, 2, 2 * n)
    rows = draw.whole(1, n, n, n)
    yield case("Gather", square, rows[0], axis=(0, 1))
    yield case("GatherElements", square, rows, axis=(0, 1))
    yield case("GatherND", square, rows[:, :1], batch_dims=(0, 1))
    places, updates = np.argsort(draw.normal(n, n), 0)[:2], draw.normal(2, n)
    yield case("Scatter", square, places, updates, axis=(0, 1)).but(opset=10)
    for reduction in (("none", "add"), ("add", "mul"), ("max", "min")):
        yield case("ScatterElements", square, places, updates, reduction=reduction)
        yield case("ScatterND", square, places[:, :1], updates, reduction=reduction)
    yield case("Compress", square, np.arange(n) % 2 == 0, axis=(0, 1))
    yield case("NonZero", np.maximum(square, 0))
    hot = case("OneHot", rows, scalar(n, np.int64), np.float32([2, 5]), axis=(-1, 0))
    yield from (hot, hot.but(opset=10))

    yield from (case(name, x) for name in ("Identity", "Size"))
    yield case("Shape", x, start=(0, 1), end=(3, 2))
    yield case("Reshape", x, int64(0, -1), allowzero=0)
    yield case("Flatten", x, axis=(1, 2))
    yield case("Squeeze", x[None], int64(0))
    yield case("Unsqueeze", x, int64(1))
    yield case("Transpose", square, perm=([1, 0], [0, 1]))
    yield case("Expand", x, int64(2, 1, 1, 1))
    yield case("Tile", x, int64(1, 2, 1))
    yield case("Concat", x, -x, axis=(1, 2))
    yield case("Split", image, num_outputs=2, axis=(1, 3)).but(outputs=2)
    yield case("Slice", x, int64(0), int64(-1), int64(2), int64(2))
    yield case("Pad", x, int64(0, 0, 2, 0, 0, 2), mode=("reflect", "edge"))
    yield case("DepthToSpace", image, blocksize=2, mode=("DCR", "CRD"))
    yield case("SpaceToDepth", image, blocksize=(2, 1))
    yield case("Trilu", square, upper=(1, 0))

    tensors = tuple(map(numpy_helper.from_array, (x, -x, np.float32([2]), np.float32([2.001]))))
    yield case("Constant", value=tensors[:2])
    yield case("ConstantOfShape", int64(b, n), value=tensors[2:])
    yield case("Range", scalar(0.5), scalar(n), scalar(0.3)).but(nan_in=None)
    yield case("Dropout", x).but(outputs=2)
    yield case("Dropout", x, ratio=0.5).but(opset=9)


def _quantised(draw, b, n):
    square, steps = draw.normal(n, n), draw.between(0.02, 0.03, n)
    step, zero, no_offset = scalar(0.0213), scalar(120, np.uint8), scalar(0, np.int8)
    yield case("QuantizeLinear", square, steps, np.full(n, zero), axis=(0, 1))
    yield case("DequantizeLinear", draw.levels(n, n), steps, np.full(n, zero), axis=(0, 1)).but(
        nan_in=1
    )
    yield case("DynamicQuantizeLinear", square).but(outputs=3, nan_in=None)
    window = {"pads": ([1, 1, 0, 0], [0, 0, 1, 1])}
    for name, x, weights, attributes in [
        ("MatMul", draw.levels(b, n), draw.weight_levels(n, 5), {}),
        ("Conv", draw.levels(b, 2, 3, n), draw.weight_levels(3, 2, 2, 2), window),
    ]:
        yield case(f"{name}Integer", x, weights, zero, no_offset, **attributes)
        inputs = x, step, zero, weights, step, no_offset, scalar(0.171), zero
        yield case(f"QLinear{name}", *inputs, **attributes)


def _containers(draw, b, n):
    x, sequence = draw.normal(n, n), [draw.normal(b, n) for _ in range(3)]
    first, second = scalar(0, np.int64), scalar(1, np.int64)
    yield case("SequenceEmpty")
    yield case("SequenceConstruct", *sequence)
    yield case("SequenceLength", sequence)
    yield case("SequenceAt", sequence, first)
    yield case("SequenceInsert", sequence, x, second)
    yield case("SequenceErase", sequence, second)
    yield case("SplitToSequence", x, axis=(0, 1), keepdims=(1, 0))
    yield case("ConcatFromSequence", sequence, axis=(0, 1), new_axis=(0, 1))
    yield from (case(f"Optional{name}", x) for name in ("", "HasElement", "GetElement"))
