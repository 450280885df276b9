"""A graph with its original, which is all that a worker needs to audit a whole set of inputs."""

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import ExitStack
from itertools import islice
from typing import Any, NamedTuple

from leantensor.auditor.checks.original import Counterpart
from leantensor.auditor.checks.suite import Checks
from leantensor.auditor.findings import Finding
from leantensor.auditor.time_limit import Helpers
from leantensor.auditor.verdict import collect
from leantensor.formats.onnx.inputs import feeds_for
from leantensor.formats.onnx.runtimes import Runtimes
from leantensor.formats.onnx.subject import OnnxSubject
from leantensor.graph.structure import Graph
from leantensor.program.values import Values


class GraphPair(NamedTuple):
    graph: Graph
    original: Graph | None
    names: Mapping[str, str]  # the original's, for each input

    def their_feeds(self, feeds: Values) -> Values:
        assert self.original
        return feeds_for(
            self.original, {self.names[n]: x for n, x in feeds.items() if n in self.names}
        )

    def sides(self, runtimes: Runtimes, feeds: Values) -> tuple[OnnxSubject, Counterpart | None]:
        ours = runtimes.subject(self.graph, feeds_for(self.graph, feeds))
        if not self.original:
            return ours, None
        return ours, Counterpart(
            runtimes.subject(self.original, self.their_feeds(feeds)), self.names
        )

    def spread(
        self, runtimes: Runtimes, checks: Callable[[], Checks], sets: Iterable[Values]
    ) -> Iterator[list[Finding]]:
        """Each set's findings, in order.

        A set that began before an earlier one changed what the checks remember is audited again,
        so that the report is the one that a single machine gives.
        """
        cluster, sets = runtimes.cluster, iter(sets)
        assert cluster
        for graph in filter(None, self[:2]):
            cluster.share(graph)
        specs = runtimes.backend.spec, runtimes.reference

        with Helpers(cluster.width, cluster.cancel) as helpers:

            def begin(feeds: Values) -> tuple[Values, Checks, Future[Any]]:
                given = copy.deepcopy(checks())
                return (
                    feeds,
                    given,
                    helpers.start(cluster.call, _audit_set, self, specs, given, feeds),
                )

            begun = deque(map(begin, islice(sets, cluster.width + 1)))
            while begun:
                if begun[0][1] != checks():
                    for *_, stale in begun:
                        stale.cancel()
                    begun = deque(begin(x[0]) for x in begun)
                findings, after = helpers.wait(begun.popleft()[2])
                vars(checks()).update(vars(after))
                begun.extend(map(begin, islice(sets, 1)))
                yield findings


def _audit_set(
    home: Any, pair: GraphPair, specs: tuple[str, str], checks: Checks, feeds: Values
) -> tuple[list[Finding], Checks]:
    def start(stack: ExitStack) -> Runtimes:
        return Runtimes(stack, *specs)

    findings: list[Finding] = []
    with home.lent(specs, start) as runtimes:
        collect(checks.of(*pair.sides(runtimes, feeds), lambda *_: None), findings)
        return [*findings, *runtimes.remarks()], checks
