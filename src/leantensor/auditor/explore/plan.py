"""Which sets to try. That depends on the seed and on the reference, and never on the backend."""

import hashlib
import math
from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import numpy as np

from leantensor.auditor.explore.sight import Sight, look
from leantensor.auditor.explore.space import RefusedError, Sizes, Space
from leantensor.auditor.explore.variations import SIZES, VALUES, OtherSizes, OtherValues
from leantensor.auditor.time_limit import end_if_abandoned
from leantensor.program.hard_cases import HardCase
from leantensor.program.values import Values

Variation = OtherSizes | OtherValues

_ROOM_BYTES = 2**28  # Sizes grow until the nodes' results take about this, or else twofold.
_LIGHT_BYTES = 2**24  # A model that computes less has several drafts of a set compared.
_DRAFTS, _DRAFTS_OF_A_START, _DRAFTS_OF_A_CALM = 6, 400, 512
_RETRIES = 2  # of a variation whose aim is still unreached
_MOST_FRUITLESS = 40  # turns in a row
_REFUSALS_OF_AN_AXIS = 4


class Attempt(NamedTuple):
    feeds: Values
    how: str = ""  # the label of its `OtherValues`


class SetPlanner:
    def __init__(self, space: Space, seed: int) -> None:
        self.space, self._rng = space, np.random.default_rng(seed)
        self.refusals = Counter[str]()
        self._seen = {_digest(space.example)}
        self._turns, self._stiffness = Counter[Variation](), Counter[Hashable]()
        try:
            self._usual = look(space.subjects(space.example), None, is_resized=False)
        except RefusedError as error:  # The user has given these.
            raise error.__cause__ or ValueError(f"the first set of inputs: {error}") from None
        for name in self._usual.settings & space.uses.keys():
            space.uses[name] = "integers" if space.uses[name] == "integers" else "setting"
        self.start = None if self._usual.does_run or not space.is_generated else self._other_start()
        self.cases = {k: x for k, x in self._usual.cases.items() if space.free or not k[1].is_size}
        self.is_light = 0 < self._usual.result_bytes < _LIGHT_BYTES

    def attempts(self) -> Iterator[Attempt]:
        """First each variation alone, the most promising first, and then in pairs."""
        values = [x for x in VALUES if self._targets(x)]
        variations: list[Variation] = [*SIZES * bool(self.space.free), *values]
        fruitless = 0
        while variations and fruitless < _MOST_FRUITLESS:
            chosen = min(variations, key=self._rank)
            is_alone = not self._turns[chosen]
            self._turns[chosen] += 1
            if isinstance(chosen, OtherValues) and chosen.seeks_calm:
                attempt = self._best(self._calmest(chosen), chosen) if is_alone else None
            elif isinstance(chosen, OtherSizes):
                other = None if is_alone or not values else values[self._rng.integers(len(values))]
                attempt = self._best(self._drafts(chosen, other, is_alone), chosen)
            else:
                sizes = (
                    None
                    if is_alone or not self.space.free
                    else SIZES[self._rng.integers(len(SIZES))]
                )
                attempt = self._best(self._drafts(sizes, chosen, is_alone), chosen)
            fruitless = 0 if attempt else fruitless + 1
            yield from filter(None, [attempt])

    def look_at(self, feeds: Values) -> Sight:
        """Raises RefusedError."""
        end_if_abandoned()
        is_resized = self.space.sizes_of(feeds) != self.space.sizes_of(self.space.example)
        return look(self.space.subjects(feeds), self._usual, is_resized=is_resized)

    def _other_start(self) -> Attempt | None:
        """The generated values may not suit the model, as when an input is a shape."""
        self._usual.troubles.clear()
        options = [x for x in VALUES if self._targets(x) and "integers" in x.uses]
        for turn in range(_DRAFTS_OF_A_START * bool(options)):
            change = options[(0, 2, 1)[min(turn, 2)]]  # as for an index, a divisor or a shape
            attempt = Attempt(self._changed(self.space.example, change, True), change.label)
            try:
                self._usual = self.look_at(attempt.feeds)
            except RefusedError:
                continue
            self.refusals["the generated values do not suit it"] += 1
            self.space.example = dict(attempt.feeds)
            return attempt._replace(how=f"the first set, with integers {change.label}")
        return None

    def _unreached(self, variation: Variation) -> set[tuple[str, HardCase]]:
        return {key for key, x in self.cases.items() if not x and key[1] in variation.aims}

    def _rank(self, variation: Variation) -> tuple[float, int]:
        turns, count = self._turns[variation], len(self._unreached(variation))
        return turns / 2 if count and turns <= _RETRIES else turns, not count

    def _targets(self, change: OtherValues) -> list[str]:
        is_allowed = change.is_near or self.space.is_generated
        return [name for name, use in self.space.uses.items() if use in change.uses and is_allowed]

    def _changed(self, feeds: Values, change: OtherValues, is_for_all: bool) -> Values:
        names = self._targets(change)
        if not is_for_all and self._rng.random() < 0.5:
            names = [names[self._rng.integers(len(names))]]
        made = {n: change.of(feeds[n], self.space.uses[n], self._rng) for n in names}
        return {**feeds, **made}

    def _drafts(
        self, sizes: OtherSizes | None, change: OtherValues | None, is_alone: bool
    ) -> Iterator[tuple[Attempt, Sizes]]:
        space = self.space
        free = {x: n for x, n in space.free.items() if self._stiffness[x] < _REFUSALS_OF_AN_AXIS}
        options = list(sizes.drafts(free, self._rng)) if sizes and free else [{}] * _DRAFTS
        for at, wanted in enumerate(map(self._affordable, options)):
            feeds = space.resized(space.example, wanted)
            if change:
                yield Attempt(self._changed(feeds, change, is_alone and not at), change.label), {}
            else:
                yield Attempt(feeds), wanted

    def _calmest(self, change: OtherValues) -> Iterator[tuple[Attempt, Sizes]]:
        count = min(_DRAFTS_OF_A_CALM, _ROOM_BYTES // max(self._usual.result_bytes, 1) + 1)
        best: tuple[float, Values] = math.inf, self.space.example
        seen = set[bytes]()
        for feeds in (self._changed(self.space.example, change, False) for _ in range(count)):
            with suppress(RefusedError):
                if (digest := _digest(feeds)) not in seen:
                    seen.add(digest)
                    best = min(best, (self.look_at(feeds).output_size, feeds), key=lambda x: x[0])
        yield Attempt(best[1], change.label), {}

    def _affordable(self, sizes: Sizes) -> Sizes:
        """Attention costs the square of a length, so little more than the room's root is taken."""
        room = _ROOM_BYTES / self._usual.result_bytes if self._usual.result_bytes else 2**6
        most, made = max(room**0.6, 2.2), dict(sizes)
        while math.prod(x / self.space.free[dim] for dim, x in made.items()) > most or any(
            x > (self.space.longest or x) for x in made.values()
        ):
            dim = max(made, key=lambda x: made[x] / self.space.free[x])
            made[dim] = made[dim] // 2 | made[dim] % 2  # It stays on its side of a width.
        return made

    def _best(self, drafts: Iterator[tuple[Attempt, Sizes]], chosen: Variation) -> Attempt | None:
        """The first that reaches something new, or else the first that the model takes."""
        wanted, taken, refusal = self._unreached(chosen), list[tuple[Attempt, Sight]](), None
        for attempt, sizes in islice(drafts, _DRAFTS):
            if (digest := _digest(attempt.feeds)) in self._seen:
                continue
            self._seen.add(digest)
            try:
                sight = self.look_at(attempt.feeds)
            except RefusedError as error:
                refusal = refusal or str(error)
                self._stiffness.update(sizes.keys() if len(sizes) == 1 else ())
                continue
            self._stiffness.subtract(dict.fromkeys(sizes, 2**10))
            taken.insert(0 if wanted & sight.reached else len(taken), (attempt, sight))
            if wanted & sight.reached or not (wanted and self.is_light):
                break
        self.refusals.update(filter(None, [refusal]))
        for attempt, sight in taken[:1]:
            self.cases.update(dict.fromkeys(sight.reached & self.cases.keys(), True))
            return attempt
        return None


def _digest(feeds: Values) -> bytes:
    digest = hashlib.blake2b()
    for x in (x for x in feeds.values() if isinstance(x, np.ndarray)):
        digest.update(repr(x.shape).encode())
        digest.update(repr(x.tolist()).encode() if x.dtype.hasobject else x.tobytes())
    return digest.digest()
