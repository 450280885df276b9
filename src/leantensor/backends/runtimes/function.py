"""A Python function as a backend."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from leantensor.backends.protocol import Backend

if TYPE_CHECKING:
    from pathlib import Path

    from leantensor.backends.model import Model
    from leantensor.backends.protocol import Run


def backend_of(function: Callable[[Path, dict[str, Any]], Mapping[str, Any]]) -> type[Backend]:
    class FunctionBackend(Backend):
        needs_output_types = False

        def load(self, model: Model) -> Run:
            return partial(function, model.path)

    return FunctionBackend
