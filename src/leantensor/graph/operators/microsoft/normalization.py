"""Layer normalisations, fused with the sums that feed them."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from leantensor.arrays.dtypes import FLOAT32, Array, DType
from leantensor.graph.operators.microsoft.activations import biased
from leantensor.graph.operators.microsoft.domain import microsoft
from leantensor.graph.operators.microsoft.layouts import with_channels_first
from leantensor.graph.operators.standard import normalization
from leantensor.graph.operators.standard.activations import sigmoid, swish
from leantensor.graph.operators.standard.indices import gather
from leantensor.graph.operators.standard.quantization import dequantize_linear
from leantensor.graph.structure import numpy_dtype
from leantensor.program.dtypes import widen
from leantensor.program.error_models import Attributes, Call, normalising
from leantensor.program.manner import total

_EPSILON = float(np.float32(1e-5))
_FUSED_EPSILON = float(np.float32(1e-12))
_INT32 = np.dtype(np.int32)


def _row_length(call: Call) -> float:
    return float(np.prod(call.results[0].shape[call.attributes.get("axis", -1) :]))


_NORMALISES = normalising(_row_length)


def _layer_types(inputs: Sequence[Any], attributes: Attributes) -> list[DType]:
    return [inputs[1].dtype, *[numpy_dtype(attributes["stash_type"])] * 2]


@microsoft("LayerNormalization", _NORMALISES, result_types=_layer_types)
def layer_normalization(
    x: Array,
    scale: Array,
    bias: Array | None = None,
    *,
    axis: int = -1,
    epsilon: float = _EPSILON,
    stash_type: int = 1,
) -> tuple[Array, Array, Array]:
    return normalization.layer_normalization(
        x, scale, bias, axis=axis, epsilon=epsilon, stash_type=stash_type
    )


@microsoft("SimplifiedLayerNormalization", _NORMALISES, result_types=_layer_types)
def simplified_layer_normalization(
    x: Array, scale: Array, *, axis: int = -1, epsilon: float = _EPSILON, stash_type: int = 1
) -> tuple[Array, Array]:
    squares = total(np.square(x), range(x.ndim)[axis:], stashed=True)
    inverse_deviation = 1 / np.sqrt(squares / np.prod(x.shape[axis:], dtype=x.dtype) + epsilon)
    return x * inverse_deviation * scale, inverse_deviation


@microsoft("GatedRMSNorm", normalising(lambda call: call.inputs[1].size, typical=16, near_one=True))
def gated_rms_norm(
    x: Array,
    scale: Array,
    gate: Array,
    *,
    activation: Literal["silu", "swish", "sigmoid"] = "silu",
    epsilon: float = _EPSILON,
) -> Array:
    heads = x.reshape(*x.shape[:-1], x.shape[-1] // scale.size, scale.size)
    result = simplified_layer_normalization(heads, scale, epsilon=epsilon)[0].reshape(x.shape)
    result *= sigmoid(gate) if activation == "sigmoid" else swish(gate, alpha=1)
    return result


def _skip_types(inputs: Sequence[Any], attributes: Attributes) -> list[DType]:
    return [inputs[0].dtype, FLOAT32, FLOAT32, inputs[0].dtype]


@microsoft("SkipLayerNormalization", _NORMALISES, result_types=_skip_types)
def skip_layer_normalization(
    x: Array,
    skip: Array,
    scale: Array,
    shift: Array | None = None,
    bias: Array | None = None,
    *,
    epsilon: float = _FUSED_EPSILON,
) -> tuple[Array, ...]:
    summed = biased(x + skip, bias)
    return *layer_normalization(summed, scale, shift, epsilon=epsilon), summed


@microsoft("SkipSimplifiedLayerNormalization", _NORMALISES, result_types=_skip_types)
def skip_simplified_layer_normalization(
    x: Array,
    skip: Array,
    scale: Array,
    bias: Array | None = None,
    *,
    epsilon: float = _FUSED_EPSILON,
) -> tuple[Array, ...]:
    summed = biased(x + skip, bias)
    result, inverse_deviation = simplified_layer_normalization(summed, scale, epsilon=epsilon)
    return result, np.zeros_like(inverse_deviation), inverse_deviation, summed


def _looked_up(
    tables: Sequence[Array | None], ids: Array, segment_ids: Array | None, positions: Array | None
) -> list[Array | None]:
    """The rows of the tables of words, positions and segments."""
    if (segment_ids is None) != (tables[2] is None):
        raise ValueError("segment ids and their table must be given together")
    indices = (ids, np.arange(ids.shape[1]) if positions is None else positions, segment_ids)
    if any(x is not None and (x < 0).any() for x in indices):
        raise IndexError("an id is negative")
    pairs = zip(tables, indices, strict=True)
    return [None if x is None or at is None else gather(x, at, axis=0) for x, at in pairs]


def _word_counts(ids: Array, mask: Array | None) -> Array:
    return np.zeros(len(ids), _INT32) if mask is None else np.asarray((mask == 1).sum(1), _INT32)


def _count_or_first_gap(call: Call, got: Sequence[Any]) -> Sequence[Any]:
    """The mask's index is defined as both, and they differ unless the padding comes last."""
    results, mask = list(call.results), (*call.inputs, None)[7]
    if mask is not None and len(got) > 1 and np.shape(got[1]) == (len(mask),):
        first_gap = np.cumprod(mask != 0, 1).sum(1, _INT32)
        results[1] = np.where(got[1] == first_gap, first_gap, results[1])
    return results


_EMBEDS = _NORMALISES.but(closest=_count_or_first_gap)


@microsoft(
    "EmbedLayerNormalization",
    _EMBEDS,
    result_types=lambda inputs, _: [inputs[2].dtype, _INT32, inputs[2].dtype],
)
def embed_layer_normalization(
    ids: Array,
    segment_ids: Array | None,
    words: Array,
    positions: Array,
    segments: Array | None,
    scale: Array,
    shift: Array,
    mask: Array | None = None,
    position_ids: Array | None = None,
    *,
    work: DType,
    epsilon: float = _FUSED_EPSILON,
    mask_index_type: Literal[0, 1] = 1,
) -> tuple[Array, Array, Array]:
    rows = _looked_up((words, positions, segments), ids, segment_ids, position_ids)
    summed = np.asarray(sum(widen(x, work) for x in rows if x is not None))
    result = layer_normalization(summed, widen(scale, work), widen(shift, work), epsilon=epsilon)[0]
    return result, _word_counts(ids, mask), summed


@microsoft(
    "QEmbedLayerNormalization",
    _EMBEDS.but(levels=(2, 3, 4, 5, 6)),
    result_types=lambda inputs, _: [inputs[8].dtype, _INT32],
)
def quantized_embed_layer_normalization(
    ids: Array,
    segment_ids: Array | None,
    words: Array,
    positions: Array,
    segments: Array | None,
    scale: Array,
    shift: Array,
    mask: Array | None,
    *steps_and_zeros: Array,
    work: DType,
    epsilon: float = _FUSED_EPSILON,
) -> tuple[Array, Array]:
    levels = [*_looked_up((words, positions, segments), ids, segment_ids, None), scale, shift]
    *rows, scale, shift = (
        dequantize_linear(x, step, zero, work=work)
        for x, step, zero in zip(levels, steps_and_zeros[:5], steps_and_zeros[5:], strict=True)
        if x is not None
    )
    result = layer_normalization(np.asarray(sum(rows)), scale, shift, epsilon=epsilon)[0]
    return result, _word_counts(ids, mask)


def _group_length(call: Call) -> float:
    return float(np.prod(call.inputs[0].shape[1:]) / call.attributes["groups"])


@microsoft(
    "GroupNorm",
    lambda attributes: normalising(_group_length, near_one=bool(attributes["activation"])),
)
def group_norm(
    x: Array,
    scale: Array,
    shift: Array,
    *,
    activation: Literal[0, 1],
    groups: int,
    channels_last: int = 1,
    epsilon: float = _EPSILON,
) -> Array:
    def normalise(x: Array) -> Array:
        return normalization.group_normalization(
            x, scale, shift, epsilon=epsilon, num_groups=groups
        )

    result = with_channels_first(normalise, x, channels_last)
    return swish(result, alpha=1) if activation else result
