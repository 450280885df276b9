"""The ways to feed a model the same tokens, and the loop that does so."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from leantensor.arrays.dtypes import Array
from leantensor.auditor.time_limit import end_if_abandoned
from leantensor.language.decoders import Decoder, Feed
from leantensor.program.values import Values

Logits = dict[int, Array]  # by position

SINGLE_STEPS = 64  # from the start of a text
_FIRST_STEPS, _LAST_STEPS = 12, 8
_PADS, _PADDED_LENGTH = 3, 32


@dataclass(frozen=True)
class Way:
    """Each call takes the tokens up to the next of `ends`.

    With `side`, it is a batch: row 0 as it is, and row 1 with padding, which `ends` count.
    """

    label: str
    ends: tuple[int, ...]
    side: Literal["left", "right", "source"] | None = None
    room: int = 0

    @property
    def pads(self) -> int:
        return _PADS if self.side else 0

    def shift(self, row: int) -> int:
        """How far a row's tokens lie behind their positions."""
        return self.pads if row and self.side == "left" else 0

    def start(self, call: int) -> int:
        return self.ends[call - 1] if call else 0

    def call_of(self, row: int, position: int) -> int:
        return next(at for at, end in enumerate(self.ends) if end > position + self.shift(row))

    def batch(self, tokens: Sequence[int]) -> tuple[Array, Array]:
        """Its tokens and its mask."""
        length = self.ends[-1]
        rows = np.array([tokens[:length]] * (2 if self.side else 1), np.int64)
        mask = np.ones_like(rows)
        if self.side == "left":
            rows[1], mask[1, :_PADS] = np.roll(rows[1], _PADS), 0
        elif self.side == "right":
            rows[1, -_PADS:], mask[1, -_PADS:] = tokens[0], 0
        return rows, mask

    def source(self, source: Values) -> Values:
        """Both rows have it. With a mask, the second's padding holds other tokens."""
        if not self.side:
            return source
        doubled = {name: np.concatenate([x, x]) for name, x in source.items()}
        if "attention_mask" not in source:
            return doubled
        padded = {n: np.pad(x, ((0, 0), (0, _PADS))) for n, x in doubled.items()}
        padded["input_ids"][1, -_PADS:] = source["input_ids"][0, 0]
        return padded


def at_once(length: int) -> Way:
    return Way("at once", (length,))


def ways_for(model: Decoder, length: int, prompt: int | None, has_source: bool) -> Iterator[Way]:
    """The first is as the model is used. `prompt` is how many of the tokens were given."""
    if prompt:
        yield Way("one by one", tuple(range(prompt, length + 1)))
        yield from [Way("one by one", tuple(range(1, min(prompt, _FIRST_STEPS) + 1)))] * (
            prompt > 1
        )
    else:
        yield Way("one by one", tuple(range(1, min(length, SINGLE_STEPS) + 1)))
        if length > SINGLE_STEPS:
            yield Way("one by one", tuple(range(length - _LAST_STEPS, length + 1)))
    third = length // 3
    if model.takes_chunks and third:
        yield Way("in chunks", tuple(sorted({third, third + 2, min(third + 5, length), length})))
    if model.has_buffers and length > 2:
        yield Way("in a shared buffer", (length - 2, length - 1, length), room=length + _LAST_STEPS)
    short = min(length, _PADDED_LENGTH) * model.takes_batches
    if has_source and short > 2:
        yield Way("in a padded batch", (short - 2, short - 1, short), "source")
    elif model.padding == "left" and short > _PADS + 2:
        yield Way("in a left-padded batch", (short - 2, short - 1, short), "left")
    elif model.padding and short > _PADS:
        yield Way("in a right-padded batch", (short,), "right")


def calls(
    model: Decoder,
    source: Values,
    tokens: Sequence[int],
    way: Way,
    run: Callable[[Feed], tuple[Array, Any]] | None = None,
) -> Iterator[tuple[Feed, list[Logits]]]:
    """Each call, with the logits that it gives for each row.

    A call is made, and its logits are filled in, only once the next is asked for.
    """
    rows, mask = way.batch(tokens)
    cache = model.begin(way.source(source), len(rows), way.room)
    for at, end in enumerate(way.ends):
        end_if_abandoned()
        found: list[Logits] = [{} for _ in rows]
        yield (feed := Feed(cache, rows[:, way.start(at) : end], mask[:, :end])), found
        logits, cache = (run or model.feed)(feed)
        for row, place in np.ndindex(logits.shape[:2]):
            if mask[row, column := end - logits.shape[1] + place]:
                found[row][column - way.shift(row)] = logits[row, place]


def logits_of(
    model: Decoder,
    source: Values,
    tokens: Sequence[int],
    way: Way,
    run: Callable[[Feed], tuple[Array, Any]] | None = None,
) -> list[Logits]:
    """For each row."""
    parts = [found for _, found in calls(model, source, tokens, way, run)]
    return [{k: x for each in row for k, x in each.items()} for row in zip(*parts, strict=True)]


def feed_of(model: Decoder, source: Values, tokens: Sequence[int], way: Way, call: int) -> Feed:
    return next(x for at, (x, _) in enumerate(calls(model, source, tokens, way)) if at == call)


def continued(
    model: Decoder, source: Values, prompt: Sequence[int], steps: int, stops: Collection[int]
) -> tuple[list[int], Logits]:
    """The top token, again and again, with the logits that each came from."""
    tokens, cache, logits = list(prompt), model.begin(source), Logits()
    for step in range(steps):
        end_if_abandoned()
        new, mask = np.array([tokens[-1:] if step else tokens]), np.ones((1, len(tokens)), np.int64)
        found, cache = model.feed(Feed(cache, new, mask))
        logits[len(tokens) - 1] = found[0, -1].copy()
        tokens.append(int(found[0, -1].argmax()))
        if tokens[-1] in stops:
            break
    return tokens[len(prompt) :], logits
