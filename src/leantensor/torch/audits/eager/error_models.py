"""What a right kernel for each of PyTorch's operators may get wrong."""

from typing import Any

import torch

from leantensor.program import error_models as models
from leantensor.program.error_models import Call, ErrorModel


def _table(model: ErrorModel, names: str) -> dict[str, ErrorModel]:
    return dict.fromkeys(names.split(), model)


def _convolved_terms(call: Call) -> float:
    return float(call.inputs[1].size / max(len(call.inputs[1]), 1))


def _inner_terms(call: Call) -> float:
    factor = call.inputs[1 if len(call.inputs) == 3 and call.inputs[2].ndim > 1 else 0]
    return float(factor.shape[-1])


_PRODUCT = models.summing(_inner_terms, multiplies=True)
_UNKNOWN = models.ROUNDS.but(sums=True)
_MODELS = {
    **_table(
        models.MOVES,
        """_unsafe_view clone copy cat stack index index_select gather embedding where masked_fill
        fill zero flip roll repeat tril triu constant_pad_nd slice_scatter select_scatter
        slice_backward select_backward unsafe_split split_with_sizes_copy lift_fresh_copy full
        full_like new_full zeros zeros_like new_zeros ones ones_like new_ones empty empty_like
        new_empty empty_strided new_empty_strided scalar_tensor eye neg abs relu clamp clamp_min
        clamp_max hardtanh maximum minimum amax amin max min sort topk max_pool2d_with_indices
        max_pool3d_with_indices threshold_backward reflection_pad1d reflection_pad2d
        replication_pad1d replication_pad2d pixel_shuffle pixel_unshuffle im2col
        upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d
        _upsample_nearest_exact2d _upsample_nearest_exact3d max_pool1d max_pool2d max_pool3d
        repeat_interleave pad concat tile relu6 lift_fresh""",
    ),
    **_table(models.DISCRETE, "floor ceil round trunc sign histc nextafter"),
    **_table(models.DISCRETE.but(converts=True), "_to_copy to type_as"),
    **_table(models.ARITHMETIC, "add sub rsub mul div reciprocal sqrt addcmul addcdiv arange"),
    **_table(_PRODUCT, "mm bmm addmm baddbmm mv dot matmul linear"),
    **_table(models.ROUNDS.but(multiplies=True), "einsum addmv"),
    **_table(models.summing(_convolved_terms, multiplies=True), "convolution conv1d conv2d conv3d"),
    **_table(models.summing(models.reduced_terms), "sum mean var std var_mean linalg_vector_norm"),
    **_table(
        models.normalising(models.longest_axis),
        """_softmax _log_softmax _safe_softmax native_layer_norm native_batch_norm
        native_group_norm softmax log_softmax layer_norm rms_norm batch_norm group_norm""",
    ),
}


def error_model_of(function: Any, gives_floats: bool) -> ErrorModel:
    name = function.overloadpacket.__name__.removesuffix("_")
    if function.namespace == "aten" and name in _MODELS:
        model = _MODELS[name]
    elif function.is_view:
        model = models.MOVES
    else:
        model = models.NEAR_ONE if torch.Tag.pointwise in function.tags else _UNKNOWN
    return model if gives_floats or model is models.MOVES else models.DISCRETE
