"""What a front end does, and NumPy's way of doing it."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from leantensor.arrays.views import as_numpy, refuse_gradient
from leantensor.dispatch.declaration import Declaration
from leantensor.dispatch.standard import Standard


class FrontEnd:
    """How a framework runs declared operations. This one is NumPy's; others subclass it."""

    standard = Standard(np)
    writes = True  # whether its arrays can be changed in place

    def owns(self, value: object) -> bool:
        """Asked of registered front ends, about whatever is no ndarray and no torch tensor."""
        return False

    def adopt(self, value: Any, name: str) -> Any:
        """A value that it owns, as an array. `name` is the argument, for errors."""
        return as_numpy(value, name)

    def convert(self, value: Any, name: str, model: Any) -> Any:
        """Any other argument of a call, as an array that can meet `model`."""
        refuse_gradient(value, name)
        return as_numpy(value, name)

    def run(self, operation: Declaration, arguments: Sequence[Any]) -> Any:
        return operation.cpu(*arguments)

    def wants_gradient(self, array: Any) -> bool:
        return False

    def is_writable(self, value: object) -> bool:
        """Whether `value` is one of its arrays, and can be assigned to."""
        return isinstance(value, np.ndarray) and value.flags.writeable

    def assign(self, target: Any, values: Any) -> None:
        np.copyto(target, values, casting="unsafe")

    def sparse_rows(self, rows: Any, values: Any, shape: Sequence[int]) -> Any:
        """A gradient that is `values` at the increasing `rows`, and 0 elsewhere."""
        return self.standard.scatter("sum", values, rows, shape[0], 0)
