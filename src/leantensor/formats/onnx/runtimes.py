"""The backend and the reference of an audit of an ONNX graph."""

from contextlib import ExitStack, suppress
from typing import TYPE_CHECKING, Literal

from leantensor.auditor.findings import RanOn, Remark
from leantensor.auditor.numerics.deviation import output_error
from leantensor.auditor.walk import Walk
from leantensor.backends.registry import is_installed
from leantensor.backends.runner import BackendFunction, Runner
from leantensor.formats.onnx.reference import Reference
from leantensor.formats.onnx.subject import OnnxSubject
from leantensor.graph.structure import Graph
from leantensor.program.errors import BackendError, MissingBackendError
from leantensor.program.values import Values, count_bytes

if TYPE_CHECKING:
    from leantensor.backends.cluster.client import Cluster

_FAST = "onnxruntime:session.force_spinning_stop=1"  # The backend needs the cores in between.
_LARGE_BYTES, _TRUSTED_ERROR = 2**24, 1e-4
NO_RUNTIME = (
    "No runtime was tested, only the built-in numpy backend. To test one: pip install onnxruntime"
)


class Runtimes:
    def __init__(
        self,
        stack: ExitStack,
        backend: str | BackendFunction | None,
        reference: str,
        scheduler: object = None,
    ) -> None:
        self._remarks: list[Remark] = []
        self.cluster: Cluster | None = None
        if backend is None:
            backend = "onnxruntime" if scheduler or is_installed("onnxruntime") else "numpy"
            self._remarks += [Remark(NO_RUNTIME)] * (backend == "numpy")
        if scheduler is None:
            runner = stack.enter_context(Runner(backend))
        else:
            from leantensor.backends.cluster.runner import ClusterRunner

            runner = stack.enter_context(far := ClusterRunner.at(scheduler, backend, stack))
            self.cluster = far.cluster
        oracle = stack.enter_context(Runner(reference))
        if oracle.kernels == runner.kernels and oracle.name != "exact":
            text = f"{reference} computes each node as the backend does, so exact is the reference."
            self._remarks.append(
                Remark(text, "incomplete" if oracle.spec == runner.spec else "clean")
            )
            oracle = stack.enter_context(Runner(reference := "exact"))
        self.backend, self.reference, self._oracle = runner, reference, oracle
        self._judge = Reference(oracle, runner)
        self._plain = Runner("numpy")
        self._stack = stack
        self._fast: Runner | Literal[False] | None = None

    def subject(self, graph: Graph, feeds: Values) -> OnnxSubject:
        if self.cluster:
            self.cluster.share(graph)
        return OnnxSubject(graph, feeds, self._judge, self.backend)

    def quickly(self, graph: Graph, feeds: Values) -> Values:
        """The reference's outputs, but in the model's own types, which is several times faster."""
        with suppress(BackendError):
            runner = self._plain if self._oracle.name == "exact" else self._oracle
            return runner.serve(graph, feeds)
        return Walk(self.subject(graph, feeds)).vouched_outputs()

    def of_original(self, graph: Graph, feeds: Values) -> Values:
        """A large one runs on ONNX Runtime, which is twice as fast again, if that gets it right."""
        if self._fast:
            with suppress(BackendError):
                return self._fast.serve(graph, feeds)
        right = self.quickly(graph, feeds)
        is_large = count_bytes(list(graph.weights.values())) > _LARGE_BYTES
        if self._fast is None and is_large and self._oracle.name == "exact":
            self._fast = self._trusted(graph, feeds, right) or False
        return right

    def _trusted(self, graph: Graph, feeds: Values, right: Values) -> Runner | None:
        with suppress(BackendError, MissingBackendError):
            runner = self._stack.enter_context(Runner(_FAST))
            if output_error(runner.serve(graph, feeds), right) < _TRUSTED_ERROR:
                text = (
                    "On the other sets the original ran on ONNX Runtime, and not on the reference."
                )
                self._remarks.append(Remark(text))
                return runner
        return None

    def remarks(self) -> list[Remark | RanOn]:
        placed = RanOn(self.backend.providers, self.backend.fallen_back)
        return [*self._remarks, *map(Remark, self.backend.notes()), placed]

    def cancel(self) -> None:
        self.backend.cancel()
        self._oracle.cancel()
        if self._fast:
            self._fast.cancel()
