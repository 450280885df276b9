"""Interpolation kernels: the weight of a sample at some distance."""

import numpy as np

from leantensor.arrays.dtypes import Array


def linear_weight(distance: Array) -> Array:
    return np.asarray(np.maximum(1 - np.abs(distance), 0))


def cubic_weight(distance: Array, a: float = -0.75) -> Array:
    """Keys' cubic convolution, factored so that it is exactly zero at whole distances."""
    d = np.abs(distance)
    near = (d - 1) * ((a + 2) * d * d - d - 1)
    far = a * (d - 1) * (d - 2) ** 2
    return np.where(d <= 1, near, np.where(d >= 2, 0, far))
