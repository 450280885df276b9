"""GridSample, for any number of spatial axes."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from leantensor.arrays.dtypes import FLOAT32, FLOAT64, Array
from leantensor.graph.operators.attributes import choose
from leantensor.graph.operators.registry import operator
from leantensor.graph.operators.standard.interpolation import cubic_weight, linear_weight
from leantensor.program.dtypes import is_float, widen, zero
from leantensor.program.error_models import DISCRETE, Attributes, ErrorModel


class _Tap(NamedTuple):
    """Along one axis, one neighbour of every grid point."""

    indices: Array
    inside: Array
    weights: Array


def _error_model(attributes: Attributes) -> ErrorModel:
    return DISCRETE if attributes.get("mode") == "nearest" else ErrorModel()


@operator("GridSample", _error_model)
def grid_sample(
    x: Array, grid: Array, *, align_corners: int, mode: str, padding_mode: str
) -> Array:
    radius = choose("mode", mode, nearest=0, linear=1, bilinear=1, cubic=2, bicubic=2)
    choose("padding_mode", padding_mode, zeros=None, border=None, reflection=None)
    rank = x.ndim - 2
    points = widen(grid, FLOAT32).reshape(len(x), math.prod(grid.shape[1:-1]), rank)
    neighbours = [
        # The grid lists the innermost axis first.
        _taps(points[..., rank - 1 - axis], length, radius, padding_mode, bool(align_corners))
        for axis, length in enumerate(x.shape[2:])
    ]
    pixels = np.moveaxis(x, 1, -1)
    samples = np.arange(len(x))[:, None]
    dtype = x.dtype if is_float(x.dtype) or not radius else FLOAT64
    result = np.zeros((*points.shape[:2], x.shape[1]), dtype)
    for corner in itertools.product(*neighbours):
        values = pixels[(samples, *(tap.indices for tap in corner))]
        values[~np.logical_and.reduce([tap.inside for tap in corner])] = zero(x.dtype)
        if radius:
            result += values * np.prod([tap.weights for tap in corner], axis=0)[..., None]
        else:
            result = values
    return np.moveaxis(result, -1, 1).reshape(*x.shape[:2], *grid.shape[1:-1])


def _taps(
    normalized: Array, length: int, radius: int, padding: str, align_corners: bool
) -> list[_Tap]:
    if align_corners:
        centres = (normalized + 1) / 2 * (length - 1)
    else:
        centres = ((normalized + 1) * length - 1) / 2
    # A cubic pads each of its samples, not the point: moving that would change the weights.
    if radius < 2:
        centres = _padded(centres, length, padding, align_corners)
    base = np.floor(centres) if radius else np.rint(centres)
    taps = []
    for offset in range(1 - radius, radius + 1) if radius else (0,):
        positions = base + offset
        weights = (cubic_weight if radius == 2 else linear_weight)(positions - centres)
        positions = _padded(positions, length, padding, align_corners)
        inside = (positions >= 0) & (positions < length)
        taps.append(_Tap(np.where(inside, positions, 0).astype(np.intp), inside, weights))
    return taps


def _padded(positions: Array, length: int, padding: str, align_corners: bool) -> Array:
    if padding == "zeros":
        return positions
    if padding == "reflection" and length > 1:
        low, span = (0.0, length - 1) if align_corners else (-0.5, length)
        reflected = low + span - np.abs((positions - low) % (2 * span) - span)
        positions = np.where((positions < low) | (positions > low + span), reflected, positions)
    return np.asarray(np.clip(positions, 0, length - 1))
