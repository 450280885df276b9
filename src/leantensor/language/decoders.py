"""A language model as the decoding loop sees it."""

import abc
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from leantensor.arrays.dtypes import Array
from leantensor.auditor.checks.original import Counterpart
from leantensor.auditor.findings import Finding
from leantensor.auditor.subject import Subject
from leantensor.program.values import Values


class Feed(NamedTuple):
    """The arguments of one call."""

    cache: Any  # what `begin` or the last call gave
    tokens: Array  # [rows, new]
    mask: Array  # [rows, all so far]: 0 for padding


@dataclass
class Look:
    """One call of a decoder or of its encoder, which the audit can look into."""

    subject: Subject
    output: str  # the logits, or what the encoder hands on
    # Its input for each of the arguments that a model in transformers takes.
    inputs: Mapping[str, str] = field(default_factory=dict)
    is_encoder: bool = False


class Decoder(abc.ABC):
    """A `source` is what its encoder reads, by the names that transformers has. It may be empty."""

    vocabulary: int | None = None  # its size, if that is known
    is_coarse = False  # whether it computes in half precision, or with levels
    takes_chunks = True  # whether several tokens may follow a cache
    takes_batches = True
    padding: Literal["left", "right"] | None = None  # the side that it can be told to disregard
    has_buffers = False  # whether its cache may have room to spare

    @abc.abstractmethod
    def begin(self, source: Values, rows: int = 1, room: int = 0) -> Any:
        """An empty cache."""

    @abc.abstractmethod
    def feed(self, feed: Feed) -> tuple[Array, Any]:
        """The logits of the last one or more tokens, as [rows, those, vocabulary], and the cache.

        Raises BackendError.
        """

    def counterpart(self, ours: Look, source: Values, feed: Feed) -> Counterpart | None:
        """This model as the original of another's first call."""
        return None


class OpenDecoder(Decoder):
    """One that is audited. A cache that it gives stays valid after later calls."""

    logits: str
    has_exact_cache = True  # or else it keeps levels, and the order of feeding may matter

    @abc.abstractmethod
    def look(self, feed: Feed) -> Look: ...

    @abc.abstractmethod
    def after(self, feed: Feed, outputs: Values) -> tuple[Array, Any]:
        """As `feed`, from outputs that something else has computed for `look`."""

    @abc.abstractmethod
    def known(self) -> Iterable[Finding]:
        """As for an `Audit`."""

    def encoder(self, source: Values) -> Look | None:
        return None

    def carried(self, cache: Any) -> Iterator[tuple[str, Array]]:
        """The tensors in a cache, by the outputs that they came from."""
        return iter(())
