"""NumPy's own checks of axes, which moved in NumPy 2."""

from typing import TYPE_CHECKING

import numpy as np

__all__ = ["normalize_axis_index", "normalize_axis_tuple"]

if TYPE_CHECKING or np.lib.NumpyVersion(np.__version__).major >= 2:
    from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple  # noqa: TID251
else:
    from numpy.core.numeric import normalize_axis_index, normalize_axis_tuple
