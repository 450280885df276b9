"""Resize and Upsample, one axis at a time."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from leantensor.arrays.dtypes import FLOAT64, Array
from leantensor.graph.operators.attributes import choose
from leantensor.graph.operators.axes import along, ints, positive_axes, spread
from leantensor.graph.operators.registry import operator
from leantensor.graph.operators.standard.interpolation import cubic_weight, linear_weight
from leantensor.program.dtypes import is_float, round_to, value_range, widen
from leantensor.program.error_models import DISCRETE, Attributes, Call, ErrorModel
from leantensor.program.hard_cases import SINGLE, TAIL

_TIE_WIDTH = 4 * 2.0**-24


@dataclasses.dataclass(frozen=True)
class _ResizedAxis:
    index: int
    length: int
    resized: int
    scale: Fraction | float
    """A fraction if it follows from `sizes`; a float32 value if the node gave it."""
    start: float = 0.0
    end: float = 1.0

    def coordinates(self, transformation: str, *, discrete: bool) -> Array:
        """Where in the input each output element lies."""
        steps: Array = np.arange(self.resized, dtype=FLOAT64)
        last = self.length - 1
        match transformation:
            case "asymmetric":
                return self._unscaled(steps, discrete)
            case "tf_half_pixel_for_nn":
                return self._unscaled(steps + 0.5, discrete)
            case "pytorch_half_pixel" if self.resized == 1:
                return steps
            case "half_pixel" | "pytorch_half_pixel":
                return self._unscaled(steps + 0.5, discrete) - 0.5
            case "half_pixel_symmetric":
                centred = steps + 0.5 - self.resized / 2
                return self._unscaled(centred, discrete) + last / 2
            case "align_corners":
                return np.asarray(steps * last / max(self.resized - 1, 1))
            case "tf_crop_and_resize" if self.resized == 1:
                return steps + (self.start + self.end) * last / 2
            case "tf_crop_and_resize":
                extent = (self.end - self.start) * last
                return self.start * last + steps * extent / (self.resized - 1)
        raise ValueError(f"unknown coordinate_transformation_mode {transformation!r}")

    def _unscaled(self, positions: Array, discrete: bool) -> Array:
        if isinstance(self.scale, Fraction):
            return np.asarray(positions * self.scale.denominator / self.scale.numerator)
        # float32(1/3) is not a third. To pick pixels, divide in the scale's own type, or every
        # coordinate falls just short of the pixel that it means.
        quotients = positions / self.scale
        return quotients.astype(np.float32).astype(FLOAT64) if discrete else quotients


_NEAREST: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _longest_side(call: Call) -> float:
    """Coordinates are rounded, and are as large as the sides that change."""
    sides = zip(call.inputs[0].shape, call.results[0].shape, strict=True)
    return float(max((max(pair) for pair in sides if pair[0] != pair[1]), default=1))


def _settle_ties(call: Call, got: Sequence[Any]) -> Sequence[Any]:
    """Sizes and coordinates are floored, so one float32 rounding can move either by a pixel."""
    (ours,), (theirs,), attributes = call.results, got, call.attributes
    x, (roi, scales, sizes) = call.inputs[0], (*call.inputs, None, None, None)[1:4]
    if not isinstance(theirs, np.ndarray) or theirs.ndim != ours.ndim:
        return call.results

    def compute(nudges: Sequence[float] | None = None) -> Array:
        wide = resize(widen(x, FLOAT64), roi, scales, sizes, **attributes, nudges=nudges)
        return round_to(wide, ours.dtype)

    if theirs.shape != ours.shape and scales is not None and scales.size:
        larger = np.sign(np.subtract(theirs.shape, ours.shape))
        larger = larger[list(attributes.get("axes", range(x.ndim)))]
        # A power of two gives an exact product, which has no tie to settle.
        larger = np.where(np.frexp(scales)[0] == 0.5, 0, larger)
        scales = (scales * (1 + _TIE_WIDTH * larger)).astype(scales.dtype)
        ours = compute()
    if theirs.shape != ours.shape:
        return call.results
    if attributes["mode"] == "nearest":
        changes = zip(x.shape, ours.shape, strict=True)
        sides = [(0.0,) if old == new else (-_TIE_WIDTH, _TIE_WIDTH) for old, new in changes]
        for candidate in map(compute, itertools.product(*sides)):
            ours = np.where(candidate == theirs, candidate, ours)
    elif not is_float(ours.dtype):  # ONNX does not say how to round
        is_near = np.abs(theirs.astype(FLOAT64) - ours) <= 1
        ours = np.where(is_near, theirs, ours).astype(ours.dtype)
    elif not np.isfinite(x).all():  # a neighbour of weight zero may still make NaN
        marks = np.where(np.isfinite(x), 0, np.nan)
        for shift in (-1, 1):
            near = resize(marks, roi, scales, sizes, **attributes, shift=shift * 2.0**-10)
            ours = np.where(np.isnan(near) & np.isnan(theirs), theirs, ours).astype(ours.dtype)
    return [ours]


def _error_model(attributes: Attributes) -> ErrorModel:
    is_nearest = attributes.get("mode", "nearest") == "nearest"
    return (DISCRETE if is_nearest else ErrorModel(growth=_longest_side)).but(
        settings=(1, 2), hard=(SINGLE, TAIL), sizes=(1, 2, 3)
    )


@operator("Resize", lambda given: _error_model(given).but(closest=_settle_ties), since=11)
def resize(
    x: Array,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: Array | None = None,
    *,
    coordinate_transformation_mode: str,
    mode: str,
    nearest_mode: str,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    nudges: Sequence[float] | None = None,
    shift: float = 0.0,
) -> Array:
    """The last two are no attributes: they move coordinates by a share, and by some pixels."""
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    plan = _plan(x, roi if crops else None, scales, sizes, axes, keep_aspect_ratio_policy)
    if any(axis.resized == 0 for axis in plan):
        lengths = {axis.index: axis.resized for axis in plan}
        return np.empty([lengths.get(i, length) for i, length in enumerate(x.shape)], x.dtype)

    result, outside = x, []
    # Shrinking first leaves less to enlarge.
    for axis in sorted(plan, key=lambda axis: axis.scale):
        if (axis.resized, axis.scale, axis.start, axis.end) == (axis.length, 1, 0, 1):
            continue
        coordinates = axis.coordinates(coordinate_transformation_mode, discrete=mode == "nearest")
        coordinates += shift
        if crops:
            beyond = (coordinates < 0) | (coordinates > axis.length - 1)
            outside.append(along(axis.index, x.ndim, beyond))
        if nudges is not None and not _has_exact_steps(coordinates):
            coordinates = coordinates + nudges[axis.index] * (np.abs(coordinates) + 1)
        if mode == "nearest":
            picked = choose("nearest_mode", nearest_mode, **_NEAREST)(coordinates)
            result = np.take(result, picked.astype(np.intp), axis.index, mode="clip")
        else:
            indices, weights = _filter(
                axis, coordinates, mode, cubic_coeff_a, bool(antialias), bool(exclude_outside)
            )
            result = _weighted_sum(result, axis.index, indices, weights)
    for region in outside:
        result[region] = extrapolation_value
    if is_float(result.dtype) and not is_float(x.dtype):
        return np.asarray(np.clip(np.rint(result), *value_range(x.dtype)), x.dtype)
    return result


@operator("Upsample", _error_model, since=7)
@operator("Resize", _error_model)
def upsample(x: Array, scales: Array | Sequence[float], *, mode: str) -> Array:
    """These versions define no coordinates; runtimes agree on the ones used here."""
    factors = np.asarray(scales)
    for nearest_mode, part in (("ceil", np.minimum(factors, 1)), ("floor", np.maximum(factors, 1))):
        x = resize(
            x,
            scales=part,
            coordinate_transformation_mode="asymmetric",
            mode=mode,
            nearest_mode=nearest_mode,
        )
    return x


def _has_exact_steps(coordinates: Array) -> bool:
    """Steps of a power of two are computed without rounding, by any formula."""
    return len(coordinates) > 1 and math.frexp(coordinates[1] - coordinates[0])[0] == 0.5


def _plan(
    x: Array,
    roi: Array | None,
    scales: Array | None,
    sizes: Array | None,
    axes: Sequence[int] | None,
    policy: str,
) -> list[_ResizedAxis]:
    indices = positive_axes(axes or None, x.ndim)
    lengths = [x.shape[index] for index in indices]
    regions = [(0.0, 1.0)] * len(indices)
    if roi is not None and roi.size:
        regions = list(zip(*roi.astype(FLOAT64).reshape(2, -1).tolist(), strict=True))

    factors: Sequence[Fraction | float]
    if sizes is not None and sizes.size == len(indices):
        resized = list(ints(sizes))
        factors = [Fraction(new, old or 1) for new, old in zip(resized, lengths, strict=True)]
        if policy != "stretch":
            pick = choose("keep_aspect_ratio_policy", policy, not_larger=min, not_smaller=max)
            factors = [pick(factors)] * len(indices)
            resized = [math.floor(factors[0] * length + Fraction(1, 2)) for length in lengths]
    elif scales is not None and scales.size == len(indices):
        factors = scales.tolist()
        # float32(0.7) is less than 0.7: only a product in its own type takes 30 pixels to 21.
        resized = [
            math.floor(np.float32(length * (end - start) * factor))
            if factor != 1 or end - start != 1
            else length
            for length, (start, end), factor in zip(lengths, regions, factors, strict=True)
        ]
    else:
        raise ValueError(f"either scales or sizes must have {len(indices)} values")
    return [
        _ResizedAxis(index, length, new, factor, *region)
        for index, length, new, factor, region in zip(
            indices, lengths, resized, factors, regions, strict=True
        )
    ]


def _filter(
    axis: _ResizedAxis,
    coordinates: Array,
    mode: str,
    cubic_a: float,
    antialias: bool,
    exclude_outside: bool,
) -> tuple[Array, Array]:
    """The input elements behind each output element, and their weights: both (tap, output)."""
    radius = choose("mode", mode, linear=1, cubic=2)
    weight = linear_weight if mode == "linear" else functools.partial(cubic_weight, a=cubic_a)
    squeeze = min(float(axis.scale), 1.0) if antialias else 1.0
    reach = math.ceil(radius / squeeze)
    indices = np.floor(coordinates).astype(np.intp) + np.arange(1 - reach, reach + 1)[:, None]
    weights = weight((indices - coordinates) * squeeze)
    if exclude_outside:
        weights[(indices < 0) | (indices >= axis.length)] = 0
    weights /= weights.sum(0)
    return indices, weights


def _weighted_sum(x: Array, axis: int, indices: Array, weights: Array) -> Array:
    x = np.ascontiguousarray(x, None if is_float(x.dtype) else FLOAT64)
    result = np.zeros((*x.shape[:axis], indices.shape[1], *x.shape[axis + 1 :]), x.dtype)
    term = np.empty_like(result)
    for tap_indices, tap_weights in zip(indices, weights.astype(x.dtype), strict=True):
        np.take(x, tap_indices, axis, out=term, mode="clip")
        term *= spread(tap_weights, axis, x.ndim)
        term[along(axis, x.ndim, tap_weights == 0)] = 0  # Not NaN, beside an infinity.
        result += term
    return result
