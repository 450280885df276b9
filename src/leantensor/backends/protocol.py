"""What a backend provides."""

from __future__ import annotations

import importlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np

from leantensor.graph.wire import NARROW_TYPES, name_of
from leantensor.program.errors import MissingBackendError, UnsupportedError, one_line

if TYPE_CHECKING:
    from leantensor.arrays.dtypes import Array
    from leantensor.backends.model import Model

    Run = Callable[[dict[str, Any]], Mapping[str, Any]]


class Backend(ABC):
    """A runtime. Register a subclass in the entry-point group `leantensor.backends`.

    Only `load` is required. An audit makes the instance in a worker process, which may be of
    another environment, so import the runtime in `__init__` or `load`.
    """

    option_values: ClassVar[Mapping[str, tuple[str, ...] | type[int] | type[str]]] = {}
    """The keys of a spec, or globs for them, each with its choices, or `int`, or `str`."""
    external_data: ClassVar[Literal["none", "files", "links"]] = "none"
    """What it reads beside the model's file. With "none", a model under 2 GiB is one file."""
    needs_output_types: ClassVar[bool] = True
    """Whether a piece of a model must declare its outputs' types and ranks."""
    needs_constant_sizes: ClassVar[bool] = False
    """Whether it works out shapes as it compiles, so that a piece must hold them as constants."""
    takes_containers: ClassVar[bool] = False
    """Whether a dump may ask it for intermediate strings, sequences and optionals."""
    is_reentrant: ClassVar[bool] = False
    """Whether threads may run it at once, it never writes to inputs, and its results are new."""
    is_costly: ClassVar[bool] = False
    """Whether runs are so slow that none is repeated, and the report counts them."""

    version: str = ""
    """The runtime's version, for the report."""

    def __init__(self, options: Mapping[str, str]) -> None:
        self.options = options

    @abstractmethod
    def load(self, model: Model) -> Run:
        """Compile the model, and return a function from inputs by name to outputs by name."""

    def lacks(self, error: Exception) -> bool:
        """Whether an error means that the runtime lacks an operator, a type or an opset."""
        return isinstance(error, NotImplementedError)

    def explain(self, error: Exception) -> str:
        """The part of an error that a user can act on."""
        return f"{type(error).__name__}: {error}"

    def kernels(self) -> Hashable:
        """What chooses the code for a single node, given the runtime and its version."""
        return tuple(sorted(x for x in self.options.items() if x[0] not in ("optimize", "threads")))

    @cached_property
    def notes(self) -> list[str]:
        """Append a sentence to have it in the report."""
        return []

    @cached_property
    def fallen_back(self) -> set[str]:
        """Add the nodes, or their outputs, that ran on the CPU in place of the chosen device."""
        return set()

    @cached_property
    def _placed(self) -> list[tuple[str, str]]:
        """Each kernel of the loaded model, with the provider that runs it."""
        return []

    @classmethod
    def advice(cls, format_name: str) -> str | None:
        """How to stop the runtime from computing in a format, such as "tensorfloat32"."""
        return None

    @classmethod
    def reproducer(cls, options: Mapping[str, str]) -> str | None:
        """Python source that defines `load(path, inputs, outputs)` without leantensor.

        `inputs` and `outputs` are lists of names. It returns a function from inputs by name to
        a list of outputs. The script has imported `os`, `tempfile`, `Path` and `numpy as np`.
        """
        return None


def require_plain(feeds: Mapping[str, Any]) -> dict[str, Array]:
    """The inputs in C order, for a runtime that takes only NumPy's own real numbers."""
    for name, value in feeds.items():
        if not isinstance(value, (np.ndarray, np.generic)):
            raise UnsupportedError(f"it takes only tensors, and {name!r} is none")
        if value.dtype.kind not in "biuf" or name_of(value.dtype) in NARROW_TYPES:
            kind = "strings" if value.dtype.kind in "OUST" else name_of(value.dtype)
            raise UnsupportedError(f"it cannot be given {kind}, as in {name!r}")
    return {name: np.asarray(value, order="C") for name, value in feeds.items()}


def import_runtime(package: str, extra: str | None = None) -> Any:
    """Import an optional runtime, with its telemetry off unless the user has said otherwise."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
    try:
        return importlib.import_module(package)
    except ImportError as error:
        problem = "is not installed" if error.name == package else f"is broken ({one_line(error)})"
        raise MissingBackendError(
            f"{package} {problem}; install it with: pip install 'leantensor[{extra or package}]'"
        ) from error
