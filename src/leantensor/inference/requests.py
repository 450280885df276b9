"""Choose, keep and run the session that a call needs."""

import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from leantensor.backends.engine import Engine, Session
from leantensor.feeds.checks import check_values, input_specs, require_mapping, require_present
from leantensor.feeds.sizes import unknown_input
from leantensor.graph.inferred_types import computed_types
from leantensor.graph.pieces import between
from leantensor.graph.recorder import Recorder, Scope, entering, matches
from leantensor.graph.structure import Graph
from leantensor.program.values import TensorSpec, Value, copy_value, read_only

# A runtime's session holds its own copy of the weights, so only a few are kept.
_MOST_SESSIONS = 4


class _Signature(NamedTuple):
    """All that decides how a call is planned."""

    outputs: tuple[str, ...] | str | None
    fed: frozenset[TensorSpec]  # intermediates that are given as inputs
    is_partial: bool  # Only the inputs that the outputs depend on are required.
    exposing: tuple[str, ...]  # globs for the intermediates that a runtime must return too


class _Served(NamedTuple):
    session: Session
    graph: Graph
    outputs: tuple[str, ...]


class Server:
    """A graph on a backend. Several threads may run it at once."""

    def __init__(self, graph: Graph, backend: Engine) -> None:
        self.graph = graph
        self.backend = backend
        self._input_specs = input_specs(graph)
        self._required = {spec.name for spec in graph.inputs}
        self._prepared: OrderedDict[_Signature, _Served] = OrderedDict()
        self._lock = threading.Lock()

    def run(
        self, inputs: Mapping[str, Any], outputs: Sequence[str] | None, recorder: Recorder | None
    ) -> dict[str, Value]:
        require_mapping(self.graph, inputs)
        specs = {name: self._input_specs.get(name) or self._computed(name) for name in inputs}
        feeds = check_values(specs, inputs)
        fed = [_as_fed(specs[name], feeds[name]) for name in feeds if name not in self._input_specs]
        is_complete = feeds.keys() >= self._required
        is_partial = bool(fed) or (outputs is not None and not is_complete)
        if not is_complete and not is_partial:
            require_present(self.graph, feeds)

        # A bare string is passed on whole, to be refused with a better message.
        names = outputs if outputs is None or isinstance(outputs, str) else tuple(outputs)
        exposing = recorder.patterns if recorder and not self.backend.records_itself else ()
        prepared = self._prepare_once(_Signature(names, frozenset(fed), is_partial, exposing))
        if not is_complete:
            require_present(prepared.graph, feeds)
            feeds = {spec.name: None for spec in prepared.graph.inputs} | feeds
        if recorder is None:
            return prepared.session.run(feeds)
        return self._run_recorded(prepared, feeds, recorder)

    def _run_recorded(
        self, prepared: _Served, feeds: dict[str, Value], recorder: Recorder
    ) -> dict[str, Value]:
        session, graph, outputs = prepared
        if recorder.holds_arrays:
            # The run reads the copies, so that intermediates which are views of them are safe too.
            feeds = {name: read_only(copy_value(value)) for name, value in feeds.items()}
        scope = Scope(recorder, outputs=frozenset(outputs))
        # In the model's order, so that two dumps line up however their inputs were passed.
        ordered = [name for name in self._input_specs if name in feeds]
        ordered += sorted(feeds.keys() - self._input_specs.keys())
        scope.record(((name, feeds[name]) for name in ordered), "input")
        nodes = graph.upstream(outputs)
        used = {name for node in nodes for name in node.reads}.union(outputs).difference(feeds)
        scope.record((pair for pair in graph.weights.items() if pair[0] in used), "weight")
        if self.backend.records_itself:
            with entering(scope):
                return session.run(feeds)

        results = session.run(feeds)
        scope.record((x, results[x]) for node in nodes for x in node.writes if x in results)
        if recorder.holds_arrays:
            return {name: copy_value(results[name]) for name in outputs}
        return {name: results[name] for name in outputs}

    @cached_property
    def _computed_types(self) -> dict[str, TensorSpec]:
        return computed_types(self.graph)

    def _computed(self, name: str) -> TensorSpec:
        if name not in self._computed_types:
            raise unknown_input(name, self.graph)
        return self._computed_types[name]

    def _prepare_once(self, request: _Signature) -> _Served:
        with self._lock:
            prepared = self._prepared.get(request)
            if prepared is None:
                prepared = self._prepared[request] = self._prepare(request)
                if len(self._prepared) > _MOST_SESSIONS:
                    self._prepared.popitem(last=False)
            self._prepared.move_to_end(request)
            return prepared

    def _prepare(self, request: _Signature) -> _Served:
        graph = self.graph
        outputs = graph.select_outputs(request.outputs)
        if request.is_partial:
            graph = between(graph, sorted(request.fed, key=lambda spec: spec.name), outputs)
        exposed: list[str] = []
        if request.exposing:
            types = self._computed_types
            written = [x for node in graph.upstream(outputs) for x in node.writes if x in types]
            wanted = [types[name] for name in written if matches(name, request.exposing)]
            returned = [types.get(name, TensorSpec(name)) for name in outputs]
            exposed = self.backend.exposable(wanted, [*graph.inputs, *returned])
        return _Served(self.backend.prepare(graph, [*outputs, *exposed]), graph, outputs)


def _as_fed(spec: TensorSpec, value: Value) -> TensorSpec:
    """A runtime needs an input's type and rank. Its sizes stay open, so that one plan serves."""
    if isinstance(value, list):
        return replace(spec, dtype=value[0].dtype if value else spec.dtype, shape=None)
    return spec if value is None else replace(spec, dtype=value.dtype, shape=(None,) * value.ndim)
