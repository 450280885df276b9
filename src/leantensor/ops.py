"""Operations on `SparseTensor`, `IndexedSlices` and dense arrays.

Made dense, each result equals NumPy's on the dense operands, in value and dtype. The one exception:
in `multiply` and `matmul`, an entry that is not stored is zero even against inf or NaN.
"""

from leantensor.sparse.operations import *  # noqa: F403
from leantensor.sparse.table import TABLE

__all__ = [each.name for each in TABLE]
