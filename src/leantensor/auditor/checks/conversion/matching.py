"""Choose the original's tensors that one of the copy's may stand for."""

from collections.abc import Container, Mapping

import numpy as np

from leantensor.auditor.checks.conversion.original import Original, sketch_of
from leantensor.auditor.checks.conversion.pairing import Names
from leantensor.auditor.checks.conversion.regions import Region
from leantensor.auditor.numerics.deviation import is_float
from leantensor.auditor.subject import Step
from leantensor.program.values import Value

_MOST_CANDIDATES = 3
_FEW_DISTINCT = 4


class Matches:
    """Those of one walk. `pinned` tensors are bound to a partner, and `banned` ones get none."""

    def __init__(
        self, original: Original, names: Names, pinned: Mapping[str, str], banned: Container[str]
    ) -> None:
        self._original, self._names, self.pinned, self._banned = original, names, pinned, banned
        self._by_value_alone: dict[str, str] = {}  # inexact matches, by the original's name
        self.meanings = dict(names.inputs)
        self.claimed = set(names.inputs.values())
        self.premature: set[str] = set()  # matched, though a later tensor is the real partner

    def add(self, name: str, theirs: str, is_exact: bool) -> None:
        if not (is_exact or theirs in self.claimed or self.is_named(name, theirs)):
            self._by_value_alone[theirs] = name
        self.meanings[name] = theirs
        self.claimed.add(theirs)

    def is_named(self, name: str, theirs: str) -> bool:
        return theirs in self._names.guesses[name]

    def bound(self, step: Step, region: Region, name: str) -> str | None:
        """The partner from which a difference is a break, if there is one.

        That is a namesake which one node computes from the same tensors, and the same nodes read.
        """
        if name in self.pinned:
            return self.pinned[name] if self._original.has(self.pinned[name]) else None
        if len(region.working) > 1 and not region.is_quantised:
            return None
        for theirs in self._names.guesses[name]:
            if is_float(step.written[name]) != (theirs in self._original.floats):
                continue  # a quantiser may keep a name for the levels
            writer = self._original.writers.get(theirs)
            has_inputs = writer is not None and writer.inputs == step.node.inputs
            starts = self._original.behind(theirs, self.claimed)[1] | {theirs}
            fits = self._has_shape(theirs, step.written[name]) and self._entries(region) <= starts
            is_read_alike = self._names.is_read_alike(name, theirs)
            if (has_inputs and step.is_random) or ((has_inputs or fits) and is_read_alike):
                return theirs
        return None

    def candidates(self, region: Region, name: str, got: Value, bound: str | None) -> list[str]:
        """The likeliest first."""
        first = [bound] if bound else []
        if bound and not region.only_converts:
            self.premature |= {self._by_value_alone.get(bound, "")} & region.values.keys()
        if name in region.subject.outputs or name in self._banned:
            return first
        near, named = self._original.nearest(got, region.near), self._names.guesses[name]
        if near and not bound and not region.only_converts:
            earlier = self._by_value_alone.get(next(iter(near)), "")
            self.premature |= {earlier} & region.values.keys()

        def is_free(theirs: str) -> bool:
            is_same = near[theirs] == 0 or (
                region.only_converts and theirs in self._entries(region)
            )
            return theirs not in self.claimed or (is_same and not bound)

        # Zeros and masks look alike everywhere, so their values prove nothing.
        distinct = len(np.unique(np.asarray(sketch_of(got)))) if is_float(got) else np.inf
        is_telling = distinct >= min(_FEW_DISTINCT, np.size(got) if is_float(got) else 0)
        found = [x for x in near if is_free(x) and (is_telling or x in named)]
        found.sort(key=lambda x: (x not in named, near[x]))
        if region.is_narrow and is_float(got):  # a coarse type can explain any distance
            found += [x for x in named if x not in near and self._has_shape(x, got)]
        return first + [x for x in found if x != bound][:_MOST_CANDIDATES]

    def _has_shape(self, theirs: str, value: Value) -> bool:
        return self._original.shapes.get(theirs) == getattr(value, "shape", ())

    def _entries(self, region: Region) -> set[str | None]:
        return {self.meanings.get(name) for name in region.entries}
