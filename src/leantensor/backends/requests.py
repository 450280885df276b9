"""A backend in a worker that runs no ONNX, and answers requests of its own."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from leantensor.backends.hosted import Choice
from leantensor.backends.model import Model, Purpose
from leantensor.backends.protocol import Backend
from leantensor.backends.remote import RemoteEngine
from leantensor.backends.specs import name_in, parse_options
from leantensor.program.errors import BackendError

_numbers = itertools.count(-1, -1)  # apart from those of ONNX graphs


def engine_of(spec: str, backend: type[Backend]) -> RemoteEngine:
    options = parse_options(spec, {**backend.option_values, "python": str})
    target = f"{backend.__module__}:{backend.__name__}"
    return RemoteEngine(Choice(name_in(spec), backend, options, target))


class Responder:
    """What the backend makes of one `load`. The worker keeps it until another is asked.

    Without a file there is nothing to keep, and the worker can go on to serve the next audit.
    """

    def __init__(
        self, engine: RemoteEngine, path: Path | None = None, names: Sequence[str] = ()
    ) -> None:
        self._engine, self._number = engine, next(_numbers)
        purpose: Purpose = "serving" if path else "once"
        file = str((path or Path()).absolute())
        self._model = vars(Model(list(names), ["answer"], [], {}, purpose, file))

    def ask(self, request: Mapping[str, Any], seconds: float) -> Any:
        message = {"feeds": request, "watched": [], "seconds": 0.0}
        try:
            answer = self._engine.run_model(self._number, self._model, message, seconds)
        except BackendError as error:
            raise type(error)(str(error).rpartition(" the graph: ")[2]) from None
        return answer["results"][0]["answer"]["is"]
