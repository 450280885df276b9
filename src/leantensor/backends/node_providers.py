"""Which provider ran each node, from the kernels that a runtime says it has made of a graph."""

from collections.abc import Sequence

from leantensor.program.nodes import Node

FALLBACK = "CPU"


class NodeProviders:
    """Over all runs. A node that fell back in any of them says nothing about the device."""

    def __init__(self) -> None:
        self._seen: dict[str, str] = {}
        self._inferred: dict[str, str] = {}
        self._unclear: dict[str, str] = {}

    def add(
        self, nodes: Sequence[Node], kernels: Sequence[Sequence[str]], fallen_back: Sequence[str]
    ) -> None:
        """Each kernel has a provider, and is named after a node or an output unless it is fused."""
        if not (kernels or fallen_back):
            return
        owners = {name: node.name for node in nodes for name in (*node.writes, node.name)}
        for name, provider in [*kernels, *((x, FALLBACK) for x in fallen_back)]:
            if name in owners:
                _note(self._seen, owners[name], provider)
        named = {owners.get(name) for name, _ in kernels}
        of_fused = {provider for name, provider in kernels if name not in owners}
        are_all_alike = len({provider for _, provider in kernels}) == 1
        for node in (x for x in nodes if of_fused and x.name not in named):
            if len(of_fused) == 1:
                _note(self._seen if are_all_alike else self._inferred, node.name, *of_fused)
            elif FALLBACK in of_fused:
                self._unclear[node.name] = FALLBACK

    def by_node(self) -> dict[str, str]:
        """Without the nodes that the runtime removed, and so never ran."""
        return self._unclear | self._inferred | self._seen


def _note(providers: dict[str, str], node: str, provider: str) -> None:
    if providers.get(node) != FALLBACK:
        providers[node] = provider
