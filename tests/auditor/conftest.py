"""A backend with faults of the test's choosing."""

from dataclasses import replace

import pytest

from leantensor.backends import resolving
from leantensor.backends.builtin import BuiltinBackend
from leantensor.graph.loading import load_graph
from leantensor.graph.serializing import to_proto
from tests.backends.sabotaging import sabotage  # noqa: F401


@pytest.fixture
def faulty_backend(monkeypatch):
    """`install(edit)` gives the spec of a backend that runs `edit(model)` in place of a model."""

    def install(edit):
        class Faulty(BuiltinBackend):
            def compile(self, graph, throwaway):
                proto = to_proto(graph)
                edit(proto)
                return super().compile(replace(load_graph(proto), path=None), throwaway)

        monkeypatch.setitem(resolving._BACKENDS, "faulty", Faulty)
        return "faulty"

    return install
