"""Find where the graph leaves the module, and go on from there.

A wrong tensor looks like none of the module's, and neither does any after it. But if one of the
module's values in its place makes the later ones match again, the two stand for each other.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice

import numpy as np

from leantensor.arrays.dtypes import kind_of
from leantensor.auditor.findings import Progress
from leantensor.auditor.numerics.deviation import is_float
from leantensor.auditor.numerics.envelope import THOROUGH
from leantensor.auditor.walk import upstream
from leantensor.formats.onnx.places import Origins
from leantensor.program.nodes import Node
from leantensor.program.values import Value
from leantensor.torch.audits.eager.tape import Operation
from leantensor.torch.audits.exported.matching import Cursor, Swap
from leantensor.torch.audits.exported.module_run import does_work

_LOOKAHEAD = 32  # nodes that compute with the swapped tensor
_ENOUGH_GAINS = 6
_ALIKE, _UNLIKE = 4, 2  # candidates for each tensor, of its shape and of others
_MOST_TRIALS = 400  # for each fault, and as many to make it smaller
_MOST_FAULTS = 128


class Search:
    def __init__(self, start: Cursor, outputs: Mapping[str, str], progress: Progress) -> None:
        """`outputs` has the module's tensor for each of the graph's."""
        self._cursor, self._outputs, self._progress = start, outputs, progress
        self._nodes, self._run = start.graph.nodes, start.run
        self._origins = Origins(self._nodes)
        self.ahead = start  # at the end of the graph, with the swaps so far
        self.is_finished = False

    def swaps(self) -> Iterator[tuple[Cursor, Swap]]:
        """Each with the cursor at its node, before it is applied."""
        hopeless: set[str] = set()
        for _ in range(_MOST_FAULTS):
            self._progress("comparing with the module", self._cursor.position, len(self._nodes))
            self.ahead = ahead = self._cursor.fork().run_to(len(self._nodes))
            wrong = [x for x in self._outputs if not self._is_right(ahead, x)]
            claimed = set(ahead.meanings.values())
            strays = {x for x, y in ahead.near_misses.items() if y not in claimed} - hopeless
            swap = self._first_that_recovers(self._lost(wrong, strays), None)
            if not (swap or wrong):
                self.is_finished = True
                return
            hopeless |= set() if swap else strays
            swap = self._smallest(swap or self._at_output(wrong))
            yield self._cursor.run_to(swap.position), swap
            self._cursor.apply(swap)
            if swap.is_local:
                self._cursor.advance()

    def _is_right(self, cursor: Cursor, name: str) -> bool:
        if name not in cursor.live:
            return False
        theirs, got = self._outputs[name], cursor.live[name]
        is_open = name not in cursor.meanings and name not in cursor.near_misses
        return (
            cursor.meanings.get(name) == theirs
            or cursor.agrees(name, got, theirs, 0)
            or (is_open and not is_float(got) and cursor.agrees(name, got, theirs, THOROUGH))
        )

    def _at_output(self, wrong: Sequence[str]) -> Swap:
        ends = {x: at + 1 for at, node in enumerate(self._nodes) for x in node.writes}
        name = min(wrong, key=lambda x: ends.get(x, 0))
        return Swap(max(ends.get(name, 0), self._cursor.position), name, self._outputs[name])

    def _lost(self, wrong: Iterable[str], strays: set[str]) -> list[Node]:
        """The nodes that lead to these tensors, and to no match that would vouch for them."""
        ahead, later = self.ahead, self._nodes[self._cursor.position :]
        readers = [x for node in later if not strays.isdisjoint(node.reads) for x in node.writes]
        right = [
            name
            for node in later
            if ahead.is_arithmetic(node)
            for name in node.writes
            if name in ahead.meanings and ahead.is_float_match(name)
        ]
        working = [x for x in later if not ahead.graph.model_of(x).reads_shape]
        vouched = set(upstream(working, right, ahead.meanings))
        lost = upstream(later, [*wrong, *readers], ahead.meanings)
        return [x for x in lost if x not in vouched or not strays.isdisjoint(x.reads)]

    def _first_that_recovers(self, lost: Iterable[Node], pool: Sequence[str] | None) -> Swap | None:
        """At the first node where any does, the one that recovers most and then skips least.

        Where layers share weights, a swap that leaps ahead recovers a little too. So the results
        of that node get their turn as well.
        """
        best, merit = None, (0, 0)
        for cursor, swap in islice(self._trials(set(lost), pool), _MOST_TRIALS):
            if best and swap.position > best.position:
                if merit[1] == -1 or swap.position > best.position + _LOOKAHEAD:
                    break
                if swap.name not in self._nodes[best.position].writes:
                    continue
            if gains := self._gains(cursor.fork(), swap):
                skipped = self._run.behind(swap.theirs, cursor.meanings.values())
                if (found := (gains, -max(sum(map(does_work, skipped)), 1))) > merit:
                    best, merit = swap, found
            if merit == (_ENOUGH_GAINS, -1):
                break
        return best

    def _trials(self, lost: set[Node], pool: Sequence[str] | None) -> Iterator[tuple[Cursor, Swap]]:
        cursor, tried = self._cursor.fork(), set[str]()
        for at, node in enumerate(self._nodes):
            if node not in lost or at < cursor.position or cursor.graph.model_of(node).reads_shape:
                continue
            cursor.run_to(at)
            for name in node.reads:
                is_shared = any(name in x.reads for x in self._nodes[at + 1 :])
                ways = [False] * (name not in tried) + [True] * (
                    name in cursor.meanings and is_shared
                )
                ways = ways or [False] * (name in cursor.meanings)
                tried.add(name)
                for theirs in self._candidates(cursor, name, pool) if ways else ():
                    yield from ((cursor, Swap(at, name, theirs, is_local)) for is_local in ways)

    def _candidates(self, cursor: Cursor, name: str, pool: Sequence[str] | None) -> list[str]:
        original, value = self._run.original, cursor.live.get(name)
        is_constant, share = name in cursor.constants, 1 if pool is None else 4
        if is_constant and (pool is None or not getattr(value, "ndim", 0)):
            return []
        if name in cursor.live and not isinstance(value, np.ndarray):
            return []
        names = [x for x in pool or self._following(cursor, name) if x in original.shapes]
        if value is None:
            return names[: 2 * _ALIKE * share]
        alike = [x for x in names if original.shapes[x] == value.shape]
        others = [x for x in names if len(original.shapes[x]) == value.ndim and x not in alike]
        others = [] if is_constant else others
        first = [cursor.near_misses[name]] if name in cursor.near_misses else []
        first += [self._outputs[name]] if name in self._outputs and pool is None else []
        found = self._distinct(value, [*first, *alike], _ALIKE * share)
        if name not in cursor.meanings:  # The graph may do something where the module does nothing.
            entries = [
                x for x in self._anchors(cursor, name) if original.shapes.get(x) == value.shape
            ]
            found += self._distinct(value, entries, _UNLIKE) if pool is None else []
        return found + self._distinct(value, others, _UNLIKE * share)

    def _distinct(self, value: Value, names: Iterable[str], most: int) -> list[str]:
        kept: dict[str, Value] = {}
        for name in names:
            if len(kept) == most:
                break
            other = self._run.original.value(name)
            is_new = not any(np.array_equal(other, x) for x in (value, *kept.values()))
            if is_new and hasattr(other, "flat") and kind_of(other.dtype) == kind_of(value.dtype):
                kept[name] = other
        return list(kept)

    def _anchors(self, cursor: Cursor, name: str) -> list[str]:
        """The module's tensors from which the graph has computed this one, the latest first."""
        nodes = [] if name in cursor.meanings else cursor.region(name)
        reads = {name, *(x for node in nodes for x in node.reads)}
        found = {cursor.meanings[x] for x in reads if x in cursor.meanings}
        return sorted(found, key=lambda x: -self._run.positions.get(x, -1))

    def _following(self, cursor: Cursor, name: str) -> list[str]:
        """What the module goes on to compute from those, and the graph has not, nearest first."""
        claimed = set(self.ahead.meanings.values())
        anchors = self._anchors(cursor, name)
        depths = dict.fromkeys((x for y in anchors for x in self._run.twins(y)), 0)
        depths |= dict.fromkeys(anchors, 0)
        found: dict[str, int] = {}
        for operation in self._run.operations:
            before = [depths[x] for x in operation.node.reads if x in depths]
            for result in (x for x in operation.node.writes if before and x not in depths):
                if result not in claimed or not does_work(operation):
                    depths[result] = max(before) + does_work(operation)
                    found[result] = depths[result]
        return sorted(found, key=found.__getitem__)

    def _gains(self, cursor: Cursor, swap: Swap) -> int:
        """How many later tensors match again."""
        cursor.apply(swap)
        reached, left, gains = {swap.name}, _LOOKAHEAD, 0
        while left and gains < _ENOUGH_GAINS and cursor.position < len(self._nodes):
            node = cursor.advance()
            if reached.isdisjoint(node.reads) or cursor.graph.model_of(node).reads_shape:
                continue
            if node.name in cursor.failures and node.name not in self.ahead.failures:
                break
            reached.update(node.writes)
            left -= cursor.is_arithmetic(node)
            gains += any(self._is_gain(cursor, name) for name in node.writes)
        return gains

    def _is_gain(self, cursor: Cursor, name: str) -> bool:
        """Any of the module's tensors would match again after a mere change of shape."""
        if name in self._outputs:
            return self._is_right(cursor, name) and not self._is_right(self.ahead, name)
        theirs = cursor.meanings.get(name)
        if theirs is None or name in self.ahead.meanings or not cursor.is_float_match(name):
            return False
        writer = self._run.writer(theirs)
        is_telling = np.ptp(self._run.original.value(theirs).flat[:4096]) != 0
        is_new = (
            writer is not None and does_work(writer) and theirs not in self._before(cursor, name)
        )
        return bool(is_new and is_telling and any(map(cursor.is_arithmetic, cursor.region(name))))

    @staticmethod
    def _before(cursor: Cursor, name: str) -> set[str]:
        return {theirs for ours, theirs in cursor.meanings.items() if ours != name}

    def _smallest(self, swap: Swap) -> Swap:
        """The real partner of an earlier tensor would be among what the swap skips."""
        while True:
            cursor = self._cursor.fork().run_to(swap.position)
            skipped = self._run.behind(swap.theirs, cursor.meanings.values())
            nodes = [] if swap.name in cursor.meanings else cursor.region(swap.name)
            if not nodes or sum(map(does_work, skipped)) < 2:
                return swap
            pool = [x for operation in skipped for x in operation.node.writes if x != swap.theirs]
            earlier = self._first_that_recovers(nodes, pool) or self._by_module(
                cursor, nodes, skipped
            )
            if not earlier:
                return swap
            swap = earlier

    def _by_module(
        self, cursor: Cursor, nodes: list[Node], skipped: list[Operation]
    ) -> Swap | None:
        """With one fault right after another nothing recovers. The exporter's labels part them."""
        labels = {
            x: self._origins.of(x.name)[0] for x in nodes if x.writes[0] not in cursor.constants
        }
        working = [x for x in skipped if does_work(x) and self._run.varying & set(x.node.writes)]
        modules = list(dict.fromkeys(x.place.module for x in working))
        owned = {m: [x for x, y in labels.items() if _is_label_of(y, m)] for m in modules}
        if sum(map(bool, owned.values())) < 2 or not owned[modules[0]]:
            return None
        node = owned[modules[0]][-1]
        theirs = [x for x in skipped if x.place.module == modules[0]][-1].node.writes[0]
        position = self._nodes.index(node) + 1
        if not self._cursor.position < position < cursor.position:
            return None
        value = self._cursor.fork().run_to(position).live.get(node.writes[0])
        fits = getattr(value, "shape", None) == self._run.original.shapes.get(theirs)
        return Swap(position, node.writes[0], theirs) if fits else None


def _is_label_of(label: str | None, module: str | None) -> bool:
    """TorchScript leaves out the containers that are never called."""
    return bool(label and module) and f".{module}".endswith(f".{label}")
