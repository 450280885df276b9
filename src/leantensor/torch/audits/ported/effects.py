"""What a call does besides returning tensors: the state that it changes, and plain numbers."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from leantensor.auditor.findings import Finding, Remark
from leantensor.auditor.numerics.deviation import furthest
from leantensor.auditor.report.data import OutputResult
from leantensor.program.errors import list_names
from leantensor.program.values import Value
from leantensor.torch.audits.eager.invocation import Invocation, Observed
from leantensor.torch.audits.values import to_array

_SAME_NUMBER = 1e-4


@dataclass
class Effects:
    """Of one untouched call."""

    invocation: Invocation
    observed: Observed

    @cached_property
    def outputs(self) -> dict[str, Value]:
        """Those that are tensors."""
        names = (x for x in self.observed if x.startswith("output"))
        return {x: self.observed[x] for x in names if x not in self.observed.plain}

    @cached_property
    def changed(self) -> list[str]:
        before = self.invocation.held(self.invocation.arguments)
        return [
            name
            for name, x in self.observed.items()
            if name.startswith(("input ", "buffer ")) and isinstance(x, np.ndarray)
            if name not in before or furthest(x, to_array(before[name])).error
        ]

    @cached_property
    def numbers(self) -> dict[str, Value]:
        """The items of a list are one array."""
        lists: dict[str, list[Value]] = {}
        for name in (x for x in self.observed if x in self.observed.plain):
            lists.setdefault(name.rstrip("0123456789."), []).append(self.observed[name].ravel())
        return {name: np.concatenate(x).astype(np.float64) for name, x in lists.items()}


def pair_state(ours: Effects, theirs: Effects, paths: Mapping[str, str]) -> dict[str, str]:
    """The original's name for each input and buffer that either changes: by name, then by shape."""

    def fit(a: str, b: str) -> bool:
        return np.shape(ours.observed[a]) == np.shape(theirs.observed[b])

    named = {f"input {a}": f"input {b}" for a, b in paths.items()}
    named |= {x: x for x in ours.observed if x.startswith("buffer ") and x in theirs.observed}
    changed = ((a, b) for a, b in named.items() if a in ours.changed or b in theirs.changed)
    pairs = {a: b for a, b in changed if a in ours.observed and b in theirs.observed and fit(a, b)}
    for b in (x for x in theirs.changed if x not in pairs.values()):
        pairs |= dict.fromkeys([x for x in ours.changed if x not in pairs and fit(x, b)][:1], b)
    return pairs


def compare_numbers(ours: Effects, theirs: Effects, is_coarse: bool) -> Iterator[Finding]:
    """No operation leads to them, so they are seen only as outputs."""
    if ours.numbers.keys() != theirs.numbers.keys():
        names = list_names(ours.numbers.keys() ^ theirs.numbers.keys())
        yield Remark(f"Only one of the two gives numbers or arrays in {names}.", "incomplete")
    for name in (x for x in ours.numbers if x in theirs.numbers):
        deviation = furthest(ours.numbers[name], theirs.numbers[name])
        label, error = f"numbers in {name}", deviation.error
        if error <= _SAME_NUMBER:
            yield OutputResult(name=label, status="matches", error=error)
            continue
        status, reason = "unchecked" if is_coarse else "differs", deviation.describe()
        yield OutputResult(name=label, status=status, error=error, reason=reason)
        text = f"Against the original's {label}, it {reason}."
        yield Remark(text, "incomplete" if is_coarse else "unexplained")
