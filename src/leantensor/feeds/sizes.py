"""Match the names and shapes that a user gives against the inputs that a model declares."""

from collections.abc import Sequence

from leantensor.program.errors import did_you_mean, list_names
from leantensor.program.nodes import Program
from leantensor.program.values import TensorSpec, format_shape


class SymbolicSizes:
    """The size of each named dimension, which all inputs must agree on."""

    def __init__(self) -> None:
        self.sizes: dict[str, int] = {}
        self._set_by: dict[str, str] = {}

    def bind(self, spec: TensorSpec, shape: Sequence[int]) -> None:
        """Check `shape` against the declaration and the shapes bound so far."""
        if spec.shape is None:
            return
        if len(shape) != len(spec.shape):
            raise _misfit(spec, shape, f": {len(spec.shape)} dimensions, not {len(shape)}")
        for dim, size in zip(spec.shape, shape, strict=True):
            if isinstance(dim, int) and dim != size:
                raise _misfit(spec, shape)
            if isinstance(dim, str):
                set_by = self._set_by.setdefault(dim, spec.name)
                if self.sizes.setdefault(dim, size) != size:
                    raise _misfit(spec, shape, f", and {dim} is {self.sizes[dim]} in {set_by!r}")


def _misfit(spec: TensorSpec, shape: Sequence[int], detail: str = "") -> ValueError:
    return ValueError(
        f"input {spec.name!r} has shape {format_shape(shape)}, "
        f"but the model takes {format_shape(spec.shape or ())}{detail}"
    )


def unknown_input(name: str, program: Program) -> ValueError:
    known = [spec.name for spec in program.inputs + program.optional_inputs]
    return ValueError(
        f"the model has no input {name!r}{did_you_mean(name, known)}; "
        f"it takes {list_names(spec.name for spec in program.inputs)}"
    )
