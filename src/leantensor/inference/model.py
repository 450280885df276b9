"""The public way to run a model."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

from leantensor.arrays.dtypes import Array
from leantensor.backends.resolution import resolve_backend
from leantensor.graph.cancellation import CANCELLATION, Cancellation
from leantensor.graph.dumps import PendingDumps, start_dumps
from leantensor.graph.loader import ModelSource, load_graph
from leantensor.inference.requests import Server
from leantensor.program.errors import release_frames


class GraphModel:
    """An ONNX model, planned once and run any number of times, from any number of threads.

    Parameters
    ----------
    path_or_proto
        An ONNX file, or an `onnx.ModelProto`, which is left unchanged.
    backend
        `name[:key=value,...]`, where the name is "numpy", "exact", "onnxruntime", "openvino",
        or another that `leantensor --version` lists.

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
        runtime = resolve_backend(backend)
        self._runner = Server(load_graph(path_or_proto), runtime)

    def execute(
        self, inputs: Mapping[str, Any], outputs: Sequence[str] | None = None
    ) -> dict[str, Array]:
        """Run the model. The first call for each choice of `outputs` also plans it.

        Parameters
        ----------
        inputs
            An array, CPU tensor or nested list for each input. An array of another type than
            declared is cast if no value changes. A name may also be that of an intermediate
            tensor, which is then not computed; inputs that are no longer needed can be left out.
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
        dumps = start_dumps()
        results = self._run(inputs, outputs, dumps)
        if dumps:
            dumps.deliver()
        return results

    async def execute_async(
        self, inputs: Mapping[str, Any], outputs: Sequence[str] | None = None
    ) -> dict[str, Array]:
        """`execute` on a worker thread, with the same arguments, results and errors.

        The inputs are read in place: leave them unchanged until the call has ended. A cancelled
        call ends at once and leaves no dump, and its worker stops before the next node.
        """
        dumps, cancellation = start_dumps(), Cancellation()

        def work() -> dict[str, Array]:
            CANCELLATION.set(cancellation)  # The worker has its own copy of the context.
            return self._run(inputs, outputs, dumps)

        try:
            results = await asyncio.to_thread(work)
        except asyncio.CancelledError:
            cancellation.request()
            if dumps:
                dumps.discard()
            raise
        if dumps:
            dumps.deliver()
        return results

    def __repr__(self) -> str:
        path = self._runner.graph.path
        source = "<proto>" if path is None else repr(str(path))
        return f"GraphModel({source}, backend={self._runner.backend.spec!r})"

    def _run(
        self, inputs: Mapping[str, Any], outputs: Sequence[str] | None, dumps: PendingDumps | None
    ) -> dict[str, Array]:
        try:
            return self._runner.run(inputs, outputs, dumps)
        except BaseException as error:
            if dumps:
                dumps.discard()
            release_frames(error)
            raise
