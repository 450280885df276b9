"""Drive an ONNX language model and its cache."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from leantensor.arrays.dtypes import Array
from leantensor.auditor.checks.original import Counterpart
from leantensor.auditor.findings import Finding, Listed
from leantensor.auditor.numerics.deviation import is_float, is_half
from leantensor.auditor.tasks import is_cache
from leantensor.formats.onnx.branches import taken_branch
from leantensor.formats.onnx.folders import ModelFiles
from leantensor.formats.onnx.places import with_places
from leantensor.formats.onnx.runtimes import Runtimes
from leantensor.formats.onnx.wiring import SWITCH, Wiring, cache_key, is_of_the_source
from leantensor.graph.free_axes import attribute_of
from leantensor.graph.loader import ModelSource, load_graph
from leantensor.graph.structure import Graph
from leantensor.language.decoders import Feed, Look, OpenDecoder
from leantensor.program.error_models import Arithmetic
from leantensor.program.errors import list_names
from leantensor.program.values import TensorSpec, Values

_ROLES = (
    "input_ids",
    "attention_mask",
    "position_ids",
    "encoder_hidden_states",
    "encoder_attention_mask",
)


class _Part(NamedTuple):
    """A file, and the nodes in it that one kind of call runs."""

    file: Wiring
    graph: Graph


class _Memory(NamedTuple):
    encoded: Values  # what the encoder gave, and its mask
    tensors: dict[
        tuple[str, ...], tuple[str, Array]
    ]  # the cache, with the outputs that it came from
    room: int = 0
    earlier: Array | None = None  # the tokens so far, which a model without a cache reads again


def generates(files: ModelFiles, graph: Graph) -> bool:
    wiring = Wiring(graph)
    return bool(files.encoder or files.later or wiring.caches) and bool(wiring.name_of("input_ids"))


class OnnxDecoder(OpenDecoder):
    def __init__(
        self, files: ModelFiles, graph: Graph, runtimes: Runtimes, *, is_original: bool = False
    ) -> None:
        """`graph` is the main file's."""
        self._runtimes, is_split = runtimes, len(files.paths) > 1
        self._serve = runtimes.quickly if is_original else runtimes.backend.serve

        def part(source: ModelSource, loaded: Graph | None = None) -> _Part:
            scope = f"{Path(str(source)).stem}:" * is_split
            placed = with_places(loaded or load_graph(source), scope)
            return _Part(Wiring(placed), placed)

        self._first = self._later = part(files.main, graph)
        self._encoder = part(files.encoder) if files.encoder else None
        if files.later:
            self._later = part(files.later)
        elif SWITCH in (file := self._first.file).specs:
            self._first, self._later = (
                _Part(file, taken_branch(file.graph, SWITCH, x)) for x in (False, True)
            )
        self._encoded: list[tuple[Values, Values]] = []
        self.logits = self._first.file.logits
        self._describe()

    def begin(self, source: Values, rows: int = 1, room: int = 0) -> _Memory:
        if not self._encoder:
            return _Memory({}, {}, room)
        if not (known := [x for given, x in self._encoded if _are_equal(given, source)]):
            known = [self._serve(self._encoder.graph, self._source_feeds(source))]
            self._encoded = [*self._encoded[-1:], (source, known[0])]
        encoded = {"encoder_hidden_states": known[0][self._encoder.file.logits]}
        if "attention_mask" in source:
            encoded["encoder_attention_mask"] = source["attention_mask"]
        return _Memory(
            encoded, {cache_key(n): (n, x) for n, x in known[0].items() if is_cache(n)}, room
        )

    def feed(self, feed: Feed) -> tuple[Array, _Memory]:
        part = self._part(feed)
        return self.after(feed, self._serve(part.file.graph, self._feeds(part.file, feed)))

    def after(self, feed: Feed, outputs: Values) -> tuple[Array, _Memory]:
        memory: _Memory = feed.cache
        is_first, tensors = self._is_first(feed), dict(memory.tensors)
        for name, value in outputs.items():
            if is_cache(name) and (is_first or not is_of_the_source(name)):
                tensors[cache_key(name)] = name, value
        earlier = None if self._later.file.caches else self._tokens(feed)
        logits = outputs[self._part(feed).file.logits]
        logits = logits.reshape(len(feed.tokens), -1, logits.shape[-1])[:, -feed.tokens.shape[1] :]
        return logits, memory._replace(tensors=tensors, earlier=earlier)

    def look(self, feed: Feed) -> Look:
        file, graph = self._part(feed)
        subject = self._runtimes.subject(graph, self._feeds(file, feed))
        inputs = {role: name for role in _ROLES if (name := file.name_of(role))}
        return Look(
            replace(subject, whole=None if graph is file.graph else file.graph), file.logits, inputs
        )

    def encoder(self, source: Values) -> Look | None:
        if not self._encoder:
            return None
        file, feeds = self._encoder.file, self._source_feeds(source)
        inputs = {role: name for role in source if (name := file.name_of(role))}
        inputs = inputs or dict(zip(source, feeds, strict=False))
        return Look(self._runtimes.subject(file.graph, feeds), file.logits, inputs, is_encoder=True)

    def counterpart(self, ours: Look, source: Values, feed: Feed) -> Counterpart | None:
        if ours.is_encoder:
            theirs = self.encoder(source)
        else:  # Both decoders read what the model's own encoder gave.
            memory = self.begin(source, len(feed.tokens))
            theirs = self.look(feed._replace(cache=memory._replace(encoded=feed.cache.encoded)))
        if theirs is None:
            return None
        inputs = {
            name: theirs.inputs[role] for role, name in ours.inputs.items() if role in theirs.inputs
        }
        piece = theirs.subject
        piece = piece.piece(
            piece.program.upstream([theirs.output]), piece.given, piece.constants, [theirs.output]
        )
        inputs = {name: x for name, x in inputs.items() if x in piece.given}
        return Counterpart(piece, inputs, {ours.output: theirs.output}, has_caches=False)

    def carried(self, cache: _Memory) -> Iterator[tuple[str, Array]]:
        return iter(cache.tensors.values())

    def known(self) -> Iterable[Finding]:
        parts = {id(x.graph): x.graph for x in (self._encoder, self._first, self._later) if x}
        return [
            *(Listed(x.nodes, x.output_names) for x in parts.values()),
            *self._runtimes.remarks(),
        ]

    def _describe(self) -> None:
        file, graph = self._later
        parts = [x.graph for x in (self._encoder, self._first, self._later) if x]
        models = (self._runtimes.subject(x, {}).model_of(node) for x in parts for node in x.nodes)
        self.is_coarse = any(is_half(x) for each in parts for x in each.weights.values()) or any(
            x.levels or x.blur or x.arithmetic is Arithmetic.QUANTIZES for x in models
        )
        kinds = {x.op_type for x in graph.nodes}
        self.has_exact_cache = all(is_float(file.empty_cache(x, 1, 0)) for x in file.caches)
        self.is_coarse |= not self.has_exact_cache
        size = next((x.shape[-1] for x in graph.outputs if x.name == file.logits and x.shape), None)
        self.vocabulary = size if isinstance(size, int) else None
        self.takes_batches = not any(
            isinstance(x.shape[0], int) and len(x.shape) == 2
            for each in parts
            for x in each.inputs
            if x.shape
        )
        self.has_buffers = "GroupQueryAttention" in kinds
        # GroupQueryAttention reads the mask as a length. Without positions, padding moves them.
        is_left = file.name_of("position_ids") and not self.has_buffers
        self.padding = (
            None if not file.name_of("attention_mask") else "left" if is_left else "right"
        )
        if any(attribute_of(x, "sliding_window_cache") for x in graph.nodes):
            self.padding = None  # ONNX Runtime refuses padding with a cache of the window's size.
        shapes = [
            x.shape
            for x in (*graph.outputs, *graph.inputs)
            if x.name in (file.logits, file.name_of("input_ids"))
        ]
        is_single = self._later is not self._first and any(
            x and str(x[1:2]) in ("(1,)", "('1',)") for x in shapes
        )
        # onnxruntime-genai builds the mask of MultiHeadAttention for a prompt, or for one token.
        self.takes_chunks = not (is_single or "MultiHeadAttention" in kinds)
        written = {cache_key(x) for each in parts for x in each.output_names if is_cache(x)}
        if lost := [x for x in file.caches if cache_key(x) not in written]:
            raise ValueError(
                f"no output is named like the cache {list_names(lost)}; audit it with --inputs"
            )

    def _is_first(self, feed: Feed) -> bool:
        return bool(feed.tokens.shape == feed.mask.shape)

    def _part(self, feed: Feed) -> _Part:
        return self._first if self._is_first(feed) else self._later

    def _tokens(self, feed: Feed) -> Array:
        earlier = feed.cache.earlier
        return feed.tokens if earlier is None else np.concatenate([earlier, feed.tokens], 1)

    def _feeds(self, file: Wiring, feed: Feed) -> Values:
        memory: _Memory = feed.cache
        tokens, mask = self._tokens(feed), feed.mask
        (rows, new), total = tokens.shape, mask.shape[1]
        longest = (
            file.specs.get(file.name_of("attention_mask") or "", TensorSpec("")).shape or [None]
        )[-1]
        spare = longest - total if isinstance(longest, int) and file.caches else 0
        feeds = file.fed({
            "input_ids": tokens,
            "attention_mask": np.pad(mask, ((0, 0), (0, max(spare, 0)))),
            "position_ids": np.maximum(mask.cumsum(1) - 1, 0)[:, -new:],
            "cache_position": np.arange(total - new, total),
            "token_type_ids": np.zeros_like(tokens),
            "past_sequence_length": np.array(total - new),
            "num_logits_to_keep": np.array(0),
            SWITCH: np.array(not self._is_first(feed)),
            **memory.encoded,
        })  # fmt: skip
        for name in file.caches:
            known = memory.tensors.get(cache_key(name))
            feeds[name] = known[1] if known else file.empty_cache(name, rows, memory.room)
        return file.checked(feeds, "the decoder")

    def _source_feeds(self, source: Values) -> Values:
        assert self._encoder
        return self._encoder.file.checked(self._encoder.file.fed(source), "the encoder")


def _are_equal(a: Values, b: Values) -> bool:
    return a.keys() == b.keys() and all(np.array_equal(a[name], b[name]) for name in a)
