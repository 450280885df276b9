"""Find where the copy leaves its original, and go on from there.

A wrong tensor looks like none of the original's, and neither does any after it. But if one of the
original's values in its place makes the later ones pair again, the two stand for each other.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

import numpy as np

from leantensor.arrays.dtypes import FLOAT64, kind_of
from leantensor.auditor.align.cursor import Cursor, Swap
from leantensor.auditor.align.pairs import Pair
from leantensor.auditor.align.regions import Trait
from leantensor.auditor.findings import Progress
from leantensor.auditor.numerics.deviation import cast_like, furthest, is_float, is_half
from leantensor.auditor.numerics.limits import NEGLIGIBLE_ERROR
from leantensor.auditor.walk import outputs_of
from leantensor.program.error_models import Arithmetic
from leantensor.program.nodes import Node
from leantensor.program.values import Value

_LOOKAHEAD = 32  # nodes that compute with the swapped tensor
_ENOUGH_GAINS = 6
_ALIKE, _UNLIKE = 4, 2  # candidates for each tensor, of its shape and of others
_MOST_TRIALS = 400  # for each fault, and as many to make it smaller
_MOST_FAULTS = 256
_STRIDE = 256  # nodes between two looks at whether the pairs have stopped


class SwapSearch:
    def __init__(self, start: Cursor, progress: Progress) -> None:
        self._cursor, self._progress = start, progress
        self._copy, self._original, self._nodes = start.subject, start.original, start.subject.nodes
        self._ahead = start  # further on, with the swaps so far

    def run(self) -> tuple[Cursor, bool]:
        """A cursor at the end, and whether all outputs have their partners."""
        for _ in range(_MOST_FAULTS):
            if not (swap := self._next_swap()):
                return self._ahead, True
            swap = self._smallest(swap)
            self._cursor.run_to(swap.position).apply(swap)
            if swap.is_local:
                self._cursor.advance()
        return self._cursor.run_to(len(self._nodes)), False

    def _next_swap(self) -> Swap | None:
        ahead = self._ahead = self._cursor.fork()
        has_looked = False
        while ahead.position < len(self._nodes):
            self._progress("comparing with the original", ahead.position, len(self._nodes))
            start, paired = ahead.position, len(ahead.pairs)
            ahead.run_to(min(start + _STRIDE, len(self._nodes)))
            has_stopped = not any(x.vouches and x.region.varying for x in ahead.pairs[paired:])
            if has_stopped and not has_looked and ahead.position < len(self._nodes):
                # The rest of the run would cost much, and show nothing.
                has_looked, ends = True, [x for x in ahead.live if x not in ahead.meanings]
                lost = self._lost([x for x in ends if x not in ahead.constants])
                if swap := self._stray() or self._first_that_recovers(lost, None):
                    return swap
        wrong = [x for x, theirs in ahead.outputs.items() if ahead.meanings.get(x) != theirs]
        swaps = [self._stray(), self._first_that_recovers(self._lost(wrong), None)]
        for name in wrong:
            position = max(self._copy.program.position_of(name) + 1, self._cursor.position)
            swaps.append(Swap(position, name, ahead.outputs[name]))
        return min(filter(None, swaps), key=lambda x: x.position, default=None)

    def _stray(self) -> Swap | None:
        """A tensor that is nearly one of the original's, and whose fault is diluted later on."""
        ahead, program = self._ahead, self._copy.program
        for pair in ahead.pairs:
            for name in (x for node in pair.region.varying for x in node.writes):
                theirs, position = ahead.near_misses.get(name), program.position_of(name) + 1
                is_open = theirs and self._original.base(theirs) not in ahead.claimed
                if theirs and is_open and position > self._cursor.position:
                    if self._spoils(name, theirs, pair):
                        return Swap(position, name, theirs)
                    break
        return None

    def _spoils(self, name: str, theirs: str, pair: Pair) -> bool:
        """A rewrite that makes up for the difference later on is no nearer without it."""
        if not pair.vouches:  # Nothing shows, and no rewrite comes so near by chance.
            return Trait.NARROW not in pair.region.traits and not self._original.has_halves
        if not pair.is_rounding or pair.deviation.error < NEGLIGIBLE_ERROR / 16:
            return False
        piece, right = self._ahead.piece(pair.region, pair.name), self._original.value(theirs)
        got = outputs_of(piece, piece.replacing(name, right)).get(pair.name)
        return furthest(got, self._original.value(pair.theirs)).error < pair.deviation.error / 2

    def _lost(self, wrong: Iterable[str]) -> list[Node]:
        """The nodes that lead to these tensors, and to no pair that would vouch for them."""
        ahead, program = self._ahead, self._copy.program
        vouched = set[Node]()
        for pair in (x for x in ahead.pairs if x.vouches and x.is_rounding):
            if any(map(self._computes, pair.region.nodes[-1:])):
                sizes = [x for y in pair.region.nodes if self._reads_shape(y) for x in y.reads]
                vouched.update(program.upstream([pair.name], {*pair.region.entries, *sizes}))
        lost = program.upstream(wrong, ahead.meanings)
        return [x for x in lost if x not in vouched]

    def _first_that_recovers(self, lost: Iterable[Node], pool: Sequence[str] | None) -> Swap | None:
        """At the first node where any does, the one that recovers most and then skips least.

        Where layers share weights, a swap that leaps ahead recovers a little too. So the results
        of that node get their turn as well.
        """
        best, merit = None, (0, 0)
        for cursor, swap in islice(self._trials(lost, pool), _MOST_TRIALS):
            if best and swap.position > best.position:
                is_plain = merit[1] == -1 and best.name not in self._ahead.meanings
                if is_plain or swap.position > best.position + _LOOKAHEAD:
                    break
                if swap.name not in self._nodes[best.position].writes:
                    continue
            if gains := self._gains(cursor.fork(), swap):
                skipped = self._original.behind(swap.theirs, cursor.claimed)
                if (found := (gains, -max(self._count_work(skipped), 1))) > merit:
                    best, merit = swap, found
            if merit == (_ENOUGH_GAINS, -1):
                break
        return best

    def _trials(
        self, lost: Iterable[Node], pool: Sequence[str] | None
    ) -> Iterator[tuple[Cursor, Swap]]:
        cursor, program, tried = self._cursor.fork(), self._copy.program, set[str]()
        for node in lost:
            if (at := program.positions[node]) < cursor.position or self._reads_shape(node):
                continue
            cursor.run_to(at)
            for name in node.reads:
                is_paired, is_shared = (
                    name in cursor.meanings,
                    program.readers[name][-1] is not node,
                )
                ways = [False] * (name not in tried) + [True] * (is_paired and is_shared)
                ways = ways or [False] * is_paired
                tried.add(name)
                for theirs in self._candidates(cursor, name, pool) if ways else ():
                    yield from ((cursor, Swap(at, name, theirs, is_local)) for is_local in ways)

    def _candidates(self, cursor: Cursor, name: str, pool: Sequence[str] | None) -> list[str]:
        shapes, value = self._original.shapes, cursor.live.get(name)
        is_constant, share = name in cursor.constants, 1 if pool is None else 4
        if is_constant and (pool is None or not getattr(value, "ndim", 0)):
            return []
        if name in cursor.live and not isinstance(value, np.ndarray):
            return []
        anchors = self._anchors(cursor, name)
        names = [x for x in pool or self._following(anchors) if x in shapes]
        if value is None:
            return names[: 2 * _ALIKE * share]
        first = [cursor.near_misses.get(name), *cursor.names.guesses[name]]
        first += [cursor.outputs.get(name), *self._siblings(name)] * (pool is None)
        alike = [x for x in names if shapes[x] == value.shape]
        found = self._distinct(value, [*filter(None, first), *alike], _ALIKE * share)
        if pool is None:  # It may do something where the original does nothing, or lack a branch.
            readers = (
                x
                for y in anchors
                for z in self._original.twins(y)
                for x in self._original.program.readers[z]
            )
            joins = [x for node in readers for x in node.writes if x in alike and x not in found]
            entries = [
                x for x in anchors if shapes.get(x) == value.shape and name not in cursor.meanings
            ]
            found += self._distinct(value, entries, _UNLIKE) + self._distinct(value, joins, _UNLIKE)
        if is_constant:
            return found
        others = [
            x
            for x in names
            if x not in alike and (len(shapes[x]) == value.ndim or np.prod(shapes[x]) == value.size)
        ]
        working = (x for x in names if self._count_work([self._original.program.writers[x]]))
        moved = (x for y in working for x in self._original.layouts(y, value.shape))
        found += self._distinct(value, others, _UNLIKE * share)
        return found + self._distinct(value, moved, _ALIKE * share * (name not in cursor.meanings))

    def _siblings(self, name: str) -> list[str]:
        """The partners of its like from the same tensors. The two may have changed places."""
        shapes, pairs = self._original.shapes, [x for x in self._ahead.pairs if x.region.varying]
        kinds = {x.name: (x.region.entries, shapes.get(x.theirs)) for x in pairs}
        return [x.theirs for x in pairs if x.name != name and kinds[x.name] == kinds.get(name)]

    def _distinct(self, value: Value, names: Iterable[str], most: int) -> list[str]:
        kept: dict[str, Value] = {}
        for name in names:
            if len(kept) == most:
                break
            other = self._original.value(name)
            if isinstance(other, np.ndarray) and kind_of(other.dtype) == kind_of(value.dtype):
                other = cast_like(other, value)
                if not any(np.array_equal(other, x) for x in (value, *kept.values())):
                    kept[name] = other
        return list(kept)

    def _anchors(self, cursor: Cursor, name: str) -> list[str]:
        """The original's tensors from which the copy has computed this one, the latest first."""
        found = [cursor.meanings[name]] if name in cursor.meanings else []
        found += cursor.region(name).entries.values()
        bases = set(map(self._original.base, found))
        return sorted(bases, key=lambda x: (-self._original.program.position_of(x), x))

    def _following(self, anchors: Sequence[str]) -> list[str]:
        """What the original goes on to compute from these, and the copy has not, nearest first."""
        original, program = self._original, self._original.program
        depths = dict.fromkeys((x for y in anchors for x in (y, *original.twins(y))), 0)
        found: dict[str, int] = {}
        for node in program.nodes[min(map(program.position_of, depths), default=-1) + 1 :]:
            before, work = [depths[x] for x in node.reads if x in depths], node not in original.idle
            for name in (x for x in node.writes if before and x not in depths):
                if not (work and name in self._ahead.claimed):
                    found[name] = depths[name] = max(before) + work
        return sorted(found, key=found.__getitem__)

    def _gains(self, cursor: Cursor, swap: Swap) -> int:
        """How many later tensors find a partner again."""
        cursor.apply(swap, judged=False)
        reached, left, gains = {swap.name}, _LOOKAHEAD, 0
        while left and gains < _ENOUGH_GAINS and cursor.position < len(self._nodes):
            paired, claimed = len(cursor.pairs), cursor.claimed.copy()
            node = cursor.advance()
            if reached.isdisjoint(node.reads) or self._reads_shape(node):
                continue
            has_failed = node in cursor.failures and node not in self._ahead.failures
            # After another break, it is that one's partner which makes the later ones pair.
            if has_failed or not all(x.is_rounding for x in cursor.pairs[paired:]):
                break
            reached.update(node.writes)
            left -= self._computes(node)
            gains += any(self._is_gain(x, claimed) for x in cursor.pairs[paired:])
        return gains

    def _is_gain(self, pair: Pair, claimed: set[str]) -> bool:
        """Any of the original's tensors would pair again after a mere change of shape."""
        before, outputs = self._ahead.meanings.get(pair.name), self._cursor.outputs
        if not pair.is_rounding or pair.name in outputs:
            return pair.is_rounding and pair.theirs == outputs[pair.name] != before
        is_new = before is None and self._original.base(pair.theirs) not in claimed
        has_worked = self._count_work(pair.skipped) and any(map(self._computes, pair.region.nodes))
        return bool(is_new and pair.vouches and has_worked)

    def _smallest(self, swap: Swap) -> Swap:
        """The real partner of an earlier tensor would be among what the swap skips."""
        while True:
            cursor = self._cursor.fork().run_to(swap.position)
            nodes, base = cursor.region(swap.name).nodes, self._original.base(swap.theirs)
            skipped = self._original.behind(base, cursor.claimed)
            if not nodes or self._count_work(skipped) < 2:
                return swap
            pool = [x for node in skipped for x in node.writes if x != base]
            earlier = self._first_that_recovers(nodes, pool) or self._parted(cursor, swap, skipped)
            if not earlier:
                return swap
            swap = earlier

    def _parted(self, cursor: Cursor, swap: Swap, skipped: list[Node]) -> Swap | None:
        """With two faults in a row nothing recovers. Names, modules or order part them."""
        region, names = cursor.region(swap.name), cursor.names
        ours, theirs = region.varying, self._original.working(skipped)
        guesses = [(a, b) for x in ours for a in x.writes for b in names.guesses[a][:1]]
        guesses = [x for x in guesses if x[1] not in cursor.claimed and names.is_read_alike(*x)]
        owned = {x.place.module: list[Node]() for x in theirs}
        for module, nodes in owned.items():
            nodes += [x for x in ours if _is_label_of(x.place.module, module)]
        if sum(map(bool, owned.values())) > 1 and (first := owned[theirs[0].place.module]):
            last = [x for x in skipped if x.place.module == theirs[0].place.module][-1]
            guesses.append((first[-1].writes[0], last.writes[0]))
        ours = [x for x in ours if self._computes(x) and not self._copy.model_of(x).converts]
        theirs = [
            x
            for x in theirs
            if self._original.subject.model_of(x).arithmetic is not Arithmetic.MOVES
        ]
        if len(ours) == len(theirs) > 1 and (
            self._original.subject.has_names
            or [x.op_type for x in ours] == [x.op_type for x in theirs]
        ):
            guesses.append((ours[0].writes[0], theirs[0].writes[0]))
        for name, guess in guesses:
            position = self._copy.program.position_of(name) + 1
            if name != swap.name and self._cursor.position < position <= cursor.position:
                value = self._cursor.fork().run_to(position).live.get(name)
                fits = getattr(value, "shape", None) == self._original.shapes.get(guess)
                if fits and not _may_be_rewritten(value, self._original.value(guess)):
                    return Swap(position, name, guess)
        return None

    def _count_work(self, nodes: Iterable[Node]) -> int:
        return sum(x not in self._original.idle for x in nodes)

    def _computes(self, node: Node) -> bool:
        return self._copy.model_of(node).arithmetic is not Arithmetic.MOVES

    def _reads_shape(self, node: Node) -> bool:
        return self._copy.model_of(node).reads_shape


def _may_be_rewritten(ours: Value, theirs: Value) -> bool:
    """A sound copy may reorder or rescale a tensor, and make up for it later."""
    if not (is_float(ours) and is_float(theirs)):
        return False
    with np.errstate(all="ignore"):
        a, b = (x / np.linalg.norm(x) for x in (ours.astype(FLOAT64), theirs.astype(FLOAT64)))
    return furthest(np.sort(a, axis=None), np.sort(b, axis=None)).error < (
        5e-3 if is_half(ours) else 1e-5
    )


def _is_label_of(label: str | None, module: str | None) -> bool:
    """TorchScript leaves out the containers that are never called."""
    return bool(label and module) and f".{module}".endswith(f".{label}")
