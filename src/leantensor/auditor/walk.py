"""Run a subject's nodes in order under a rule, and fetch tensors from such runs."""

from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator, Sequence

from leantensor.auditor.subject import Rule, Step, Subject
from leantensor.auditor.time_limit import end_if_abandoned
from leantensor.program.interpreter import Interpreter
from leantensor.program.nodes import Node
from leantensor.program.values import Value, count_bytes

_UNKNOWN = object()
_MOST_HELD_BYTES = 320 * 2**20
_ALWAYS_HELD_BYTES = 2**14


class Walk:
    """Iterates over the steps, once. By default the reference computes them."""

    def __init__(self, subject: Subject, rule: Rule | None = None) -> None:
        self._subject, self._rule = subject, rule or subject.compute
        self._live = dict(subject.given)
        self._made: list[Step] = []
        self.constants = set(subject.constants)
        # Tensors that depend on a doubtful one, with the node at which the doubt began.
        self.doubtful: dict[str, str] = {}

    def __iter__(self) -> Iterator[Step]:
        interpreter = Interpreter(self._subject.nodes, self._subject.outputs)
        return (self._made.pop() for _ in interpreter.stepping(self._live, self._take))

    def vouched_outputs(self) -> dict[str, Value]:
        """Take all steps, and give the outputs to which no doubt attaches."""
        for _ in self:
            pass
        return self.known(name for name in self._subject.outputs if name not in self.doubtful)

    def known(self, names: Iterable[str]) -> dict[str, Value]:
        """Those of these tensors that are alive now. After the last step, the outputs are."""
        return {n: self._live[n] for n in names if self._live.get(n, _UNKNOWN) is not _UNKNOWN}

    def _take(self, node: Node, operands: list[Value]) -> Sequence[Value]:
        end_if_abandoned()
        missing = [n for n, x in zip(node.operands, operands, strict=True) if x is _UNKNOWN]
        constants = frozenset(self.constants.intersection(node.reads))
        step = self._subject.start(node, [] if missing else operands, constants)
        inherited = [self.doubtful[n] for n in (*missing, *node.reads) if n in self.doubtful]
        if missing:
            step.doubt = f"it depends on {inherited[0]!r}, which nothing could compute"
        else:
            self._rule(step)
        if step.doubt or inherited:
            origin = node.name if step.doubt and not missing else inherited[0]
            self.doubtful.update(dict.fromkeys(node.writes, origin))
        elif step.is_constant:
            self.constants.update(node.writes)
        self._made.append(step)
        return [_UNKNOWN] * len(node.outputs) if step.results is None else step.results


def outputs_of(subject: Subject, rule: Rule | None = None) -> dict[str, Value]:
    """Those that can be computed."""
    walk = Walk(subject, rule)
    for _ in walk:
        pass
    return walk.known(subject.outputs)


class Recall:
    """Any tensor of a subject, in bounded memory. Asking roughly in running order is cheapest."""

    def __init__(self, subject: Subject, rule: Rule | None = None) -> None:
        self._subject, self._rule = subject, rule
        self._restart()

    def get(self, names: Collection[str]) -> dict[str, Value]:
        """Those that can be computed, all from one run."""
        found = self._at_hand(names)
        if any(name in self._passed and name not in found for name in names):
            self._restart()
            found = self._at_hand(names)
        while len(found) < len(names) and (step := next(self.steps, None)):
            found |= {name: x for name, x in step.written.items() if name in names}
        return found

    def _restart(self) -> None:
        self.walk = Walk(self._subject, self._rule)
        self.steps = map(self._holding, self.walk)
        self._passed: set[str] = set()
        self._small = dict(self._subject.given)
        self._large: OrderedDict[str, Value] = OrderedDict()
        self._bytes = 0

    def _at_hand(self, names: Collection[str]) -> dict[str, Value]:
        found = self.walk.known(names) | {n: self._small[n] for n in names if n in self._small}
        for name in filter(self._large.__contains__, names):
            self._large.move_to_end(name)
            found[name] = self._large[name]
        return found

    def _holding(self, step: Step) -> Step:
        for name, value in (step.values | step.written).items():
            self._hold(name, value)
        return step

    def _hold(self, name: str, value: Value) -> None:
        self._passed.add(name)
        if name in self._large:
            self._large.move_to_end(name)
        elif name in self._small or count_bytes(value) <= _ALWAYS_HELD_BYTES:
            self._small[name] = value
        else:
            self._large[name] = value
            self._bytes += count_bytes(value)
            while self._bytes > _MOST_HELD_BYTES:
                self._bytes -= count_bytes(self._large.popitem(last=False)[1])
