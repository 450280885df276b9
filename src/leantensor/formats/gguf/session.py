"""llama.cpp in its worker, as the audit talks to it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

from leantensor.arrays.dtypes import Array
from leantensor.auditor.time_limit import end_if_abandoned
from leantensor.backends.remote import RemoteEngine
from leantensor.backends.requests import Responder, engine_of
from leantensor.backends.runtimes.llama_cpp import LlamaCpp
from leantensor.backends.specs import name_in
from leantensor.language.decoders import Decoder, Feed
from leantensor.program.values import Values

NAME = "llama.cpp"


class GgmlNode(NamedTuple):
    """Each tensor is as `_NodeRecorder` describes it."""

    operation: str
    settings: list[int]
    sources: list[dict[str, Any] | None]
    result: dict[str, Any]


class Llama:
    """One worker. It has one file loaded at a time, and one context."""

    def __init__(self, spec: object) -> None:
        spec = NAME if spec is None else spec
        if not isinstance(spec, str) or name_in(spec) != NAME:
            raise ValueError(f"backend is {spec!r}, but a GGUF file runs only on {NAME}")
        self.engine = engine_of(spec, LlamaCpp)
        self.options = self.engine.choice.options
        if not ((layers := self.options.get("gpu_layers", "0")).isdecimal() or layers == "all"):
            raise ValueError(
                f"backend option 'gpu_layers' must be a count or 'all', not {layers!r}"
            )

    def __enter__(self) -> Self:
        self.engine.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.engine.discard_worker()  # It has the file mapped.

    def open(self, path: Path, weights: Sequence[str], *, is_encoder: bool = False) -> "LlamaModel":
        return LlamaModel(self.engine, path, weights, is_encoder)


class LlamaModel(Decoder):
    """Its cache is only a count, so each call must follow the last."""

    def __init__(
        self, engine: RemoteEngine, path: Path, weights: Sequence[str], is_encoder: bool
    ) -> None:
        self._responder, self.is_encoder = Responder(engine, path, weights), is_encoder
        self.takes_batches, self.size = False, 256  # of a context that `begin` makes

    def ask(self, do: str, **arguments: Any) -> Any:
        end_if_abandoned()
        return self._responder.ask({"do": do, **arguments}, math.inf)

    def begin(self, source: Values, rows: int = 1, room: int = 0) -> None:
        self._begin(self.size, False, {})

    def feed(self, feed: Feed) -> tuple[Array, None]:
        return self.ask("feed", tokens=feed.tokens[0].tolist())[None], None

    def run(self, tokens: Sequence[int], **changes: str) -> Array:
        self._begin(len(tokens), False, changes)
        result: Array = self.ask("feed", tokens=list(tokens))
        self.ask("end")  # Its buffers are as large as the logits, several times over.
        return result

    def watched(
        self,
        tokens: Sequence[int],
        past: int,
        results: list[Array],
        *,
        with_values: bool = True,
        **changes: str,
    ) -> Iterator[GgmlNode]:
        """The nodes of the call for the tokens after `past`. Its result is added to `results`."""
        self._begin(len(tokens), True, changes)
        if past:
            self.ask("feed", tokens=list(tokens[:past]))
        message = self.ask("watch", tokens=list(tokens[past:]), with_values=with_values)
        while True:
            nodes = message.pop("nodes")[::-1]
            while nodes:
                yield GgmlNode(**nodes.pop())
            if message:
                self.ask("end")
                return results.append(message["result"])
            message = self.ask("more")

    def _begin(self, size: int, is_watched: bool, changes: Mapping[str, str]) -> None:
        self.ask(
            "begin", size=size, is_encoder=self.is_encoder, is_watched=is_watched, changes=changes
        )
