"""The public way to run a model."""

import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any

from leantensor.graph.backends import Session, resolve_backend
from leantensor.graph.inputs import check_inputs
from leantensor.graph.loading import ModelSource, load_graph
from leantensor.graph.structure import Array

# A runtime's session holds its own copy of the weights, so only a few are kept.
_MOST_SESSIONS = 4


class GraphModel:
    """An ONNX model, planned once and run any number of times, from any number of threads.

    Parameters
    ----------
    path_or_proto
        An ONNX file, or an `onnx.ModelProto`, which is left unchanged.
    backend
        `name[:key=value,...]`, where the name is "numpy", "exact", "onnxruntime" or "openvino".

    Raises
    ------
    FileNotFoundError
        If there is no such file.
    ValueError
        If the model is malformed, or the backend or one of its options is unknown.
    ImportError
        If the backend's package is not installed.
    """

    def __init__(self, path_or_proto: ModelSource, backend: str = "numpy") -> None:
        self._backend = resolve_backend(backend)
        self._graph = load_graph(path_or_proto)
        self._sessions: OrderedDict[tuple[str, ...] | str | None, Session] = OrderedDict()
        self._lock = threading.Lock()

    def execute(
        self, inputs: Mapping[str, Any], outputs: Sequence[str] | None = None
    ) -> dict[str, Array]:
        """Run the model. The first call for each choice of `outputs` also plans it.

        Parameters
        ----------
        inputs
            An array, CPU tensor or nested list for each input. An array of another type than
            declared is cast if no value changes.
        outputs
            The names of the tensors to compute, which may be intermediate ones. By default, the
            model's outputs.

        Returns
        -------
        dict
            The tensors by name. They share no memory with the inputs, the model or each other.

        Raises
        ------
        ValueError
            If an input is missing, unknown or of the wrong shape or type, or an output is unknown.
        RuntimeError
            If the backend cannot load or run the model.
        """
        feeds = check_inputs(self._graph, inputs)
        return self._session_for(outputs).run(feeds)

    def __repr__(self) -> str:
        source = "<proto>" if self._graph.path is None else repr(str(self._graph.path))
        return f"GraphModel({source}, backend={self._backend.spec!r})"

    def _session_for(self, outputs: Sequence[str] | None) -> Session:
        # A bare string is passed on whole, to be refused with a better message.
        key = outputs if outputs is None or isinstance(outputs, str) else tuple(outputs)
        with self._lock:
            if key not in self._sessions:
                self._sessions[key] = self._backend.prepare(self._graph, key)
            self._sessions.move_to_end(key)
            if len(self._sessions) > _MOST_SESSIONS:
                self._sessions.popitem(last=False)
            return self._sessions[key]
