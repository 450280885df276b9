"""llama.cpp as a backend. It runs GGUF files, and answers the requests of `formats/gguf`."""

from __future__ import annotations

import ctypes
import math
import os
import queue
import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from leantensor.arrays.heap import give_back_freed_memory
from leantensor.backends.protocol import Backend
from leantensor.backends.runtimes.llama_binding import EVALUATED, LOGGED, Libllama, LlamaBatch
from leantensor.program.errors import BackendError

if TYPE_CHECKING:
    from leantensor.arrays.dtypes import Array
    from leantensor.backends.model import Model
    from leantensor.backends.protocol import Run

CACHE_TYPES = {
    "f32": 0,
    "f16": 1,
    "bf16": 30,
    "q8_0": 8,
    "q5_1": 7,
    "q5_0": 6,
    "q4_1": 3,
    "q4_0": 2,
}
_VIEWS = (b"NONE", b"VIEW", b"RESHAPE", b"PERMUTE", b"TRANSPOSE")
_MESSAGE_BYTES = 2**23
_LONGEST_STEP = 512
_LEAST_ERROR_LEVEL = 4


class LlamaCpp(Backend):
    option_values: ClassVar = {
        "lib": str,
        "flash_attn": ("on", "off"),
        "cache_type": tuple(CACHE_TYPES),
        "threads": int,
        "gpu_layers": str,
    }
    is_reentrant = True  # It copies what it is given, and what it gives.

    def __init__(self, options: Mapping[str, str]) -> None:
        super().__init__(options)
        self.library = library = Libllama(options.get("lib"))
        self.version = library.version
        self.errors: list[str] = []
        self._log = LOGGED(self._note)
        library.llama_log_set(self._log, None)
        if not library.ggml_backend_dev_count():  # Its devices are libraries of their own.
            library.ggml_backend_load_all_from_path(os.fsencode(library.folder))
        library.llama_backend_init()
        self._loaded: _LoadedLlama | None = None

    def load(self, model: Model) -> Run:
        if self._loaded:
            self._loaded.close()
        self._loaded = None
        self._loaded = loaded = _LoadedLlama(self, model)
        return lambda feeds: {"answer": {"is": getattr(loaded, feeds.pop("do"))(**feeds)}}

    def computed(self, tensor: Any) -> None:
        """Called with each node that is watched, before its result is read."""

    def failure(self, what: str) -> BackendError:
        """With the first reason that llama.cpp has logged."""
        reason, self.errors = "".join(self.errors[:1]).partition(": ")[2].strip(), []
        return BackendError(f"{what}: {reason}" if reason else what)

    def _note(self, level: int, text: bytes, _: object) -> None:
        if level == _LEAST_ERROR_LEVEL:
            self.errors.append(text.decode(errors="replace"))


class _LoadedLlama:
    """Each public method is a request."""

    def __init__(self, backend: LlamaCpp, model: Model) -> None:
        self._backend, self._library, self._weights = backend, backend.library, set(model.inputs)
        layers = backend.options.get("gpu_layers", "0")
        settings = self._library.model_settings(9999 if layers == "all" else int(layers))
        backend.errors.clear()
        self._model = self._library.llama_model_load_from_file(os.fsencode(model.path), settings)
        if not self._model:
            raise backend.failure("llama.cpp refuses the file")
        self._vocabulary = self._library.llama_model_get_vocab(self._model)
        self._context, self._callback = None, EVALUATED(self._evaluated)
        self._watch: _NodeRecorder | None = None
        self._position, self._is_encoder = 0, False

    def close(self) -> None:
        self.end()
        self._library.llama_model_free(self._model)

    def begin(
        self, size: int, is_encoder: bool, is_watched: bool, changes: Mapping[str, str]
    ) -> None:
        """A context with an empty cache. `changes` go before the backend's own options."""
        self.end()
        options = {**self._backend.options, **changes}
        cache = options.get("cache_type", "f16")
        flash = {"on": True, "off": False}.get(options.get("flash_attn", "on" * (cache[0] == "q")))
        size += -size % 256
        usual = os.environ.get("OMP_NUM_THREADS", "")
        threads = int(
            options.get("threads")
            or (usual.isdecimal() and int(usual))
            or min(os.cpu_count() or 1, 8)
        )
        step = size if is_encoder else min(size, _LONGEST_STEP)
        callback = self._callback if is_watched else None
        settings = self._library.context_settings(
            size, step, threads, flash, CACHE_TYPES[cache], callback
        )
        self._backend.errors.clear()
        self._context = self._library.llama_init_from_model(self._model, settings)
        if not self._context:
            raise self._backend.failure("llama.cpp refuses these options")
        self._library.llama_set_embeddings(self._context, is_encoder)
        self._position, self._is_encoder = 0, is_encoder

    def feed(self, tokens: Sequence[int]) -> Array:
        """The logits, or an encoder's embedding, of each token."""
        library, count = self._library, len(tokens)
        ids, sequence = np.array(tokens, np.int32), np.zeros(1, np.int32)
        places = np.arange(self._position, self._position + count, dtype=np.int32)
        ones, sequences = np.ones(count, np.int32), np.full(count, sequence.ctypes.data, np.uintp)
        fields = ids, None, places, ones, sequences, np.ones(count, np.int8)
        batch = LlamaBatch(count, *(None if x is None else x.ctypes.data for x in fields))
        self._backend.errors.clear()
        if library.llama_decode(self._context, batch):
            raise self._backend.failure("llama.cpp does not take these tokens")
        self._position += count
        if self._is_encoder:
            row, width = library.llama_get_embeddings_ith, library.llama_model_n_embd(self._model)
        else:
            row, width = (
                library.llama_get_logits_ith,
                library.llama_vocab_n_tokens(self._vocabulary),
            )
        return np.stack(
            [np.ctypeslib.as_array(row(self._context, at), (width,)) for at in range(count)]
        )

    def watch(self, tokens: Sequence[int], with_values: bool) -> dict[str, Any]:
        """Start to feed them. The run waits in its callback whenever a message is full."""
        self._watch = watch = _NodeRecorder(self._backend, self._weights, with_values)
        watch.start(lambda: self.feed(tokens))
        return self.more()

    def more(self) -> dict[str, Any]:
        """Further `nodes`, and with the last of them the `result`."""
        assert self._watch
        message = self._watch.take()
        self._watch = None if "result" in message else self._watch
        return message

    def tokenise(self, text: str, adds_special: bool) -> list[int]:
        data = text.encode(errors="replace")
        ids = np.empty(4 * len(data) + 16, np.int32)
        count = self._library.llama_tokenize(
            self._vocabulary, data, len(data), ids.ctypes.data, ids.size, adds_special, True
        )
        return list(ids[: max(count, 0)].tolist())

    def spell(self, tokens: Sequence[int], with_special: bool) -> str:
        piece, parts = ctypes.create_string_buffer(1024), []
        for token in tokens:
            size = self._library.llama_token_to_piece(
                self._vocabulary, token, piece, 1024, 0, with_special
            )
            parts.append(piece.raw[: max(size, 0)])
        return b"".join(parts).decode(errors="replace")

    def stops(self) -> list[int]:
        tokens = range(self._library.llama_vocab_n_tokens(self._vocabulary))
        return [x for x in tokens if self._library.llama_vocab_is_eog(self._vocabulary, x)]

    def quantise(self, rows: Array, code: int, importance: Array | None) -> Array:
        """`importance` is of each column."""
        rows, weights = np.ascontiguousarray(rows, np.float32), importance
        weights = None if weights is None else np.ascontiguousarray(weights, np.float32)
        stored = np.empty((len(rows), self._library.ggml_row_size(code, rows.shape[1])), np.uint8)
        given = None if weights is None else weights.ctypes.data
        self._library.ggml_quantize_chunk(
            code, rows.ctypes.data, stored.ctypes.data, 0, *rows.shape, given
        )
        return stored

    def end(self) -> None:
        while self._watch:
            self.more()
        if self._context:
            self._library.llama_free(self._context)
            give_back_freed_memory()
        self._context = None

    def _evaluated(self, tensor: Any, is_asking: bool, _: object) -> bool:
        return self._watch.see(tensor, is_asking) if self._watch else not is_asking


class _NodeRecorder:
    """Records the nodes of one call. Without values, it keeps only those of the graph's inputs."""

    def __init__(self, backend: LlamaCpp, weights: set[str], with_values: bool) -> None:
        self._backend, self._library = backend, backend.library
        self._weights, self._with_values = weights, with_values
        self._nodes: list[dict[str, Any]] = []
        self._bytes = 0
        self._known: set[int] = set()
        self._messages: queue.Queue[Any] = queue.Queue(1)
        self._failure: Exception | None = None

    def start(self, run: Any) -> None:
        def work() -> None:
            try:
                result = run()
                self._messages.put(self._failure or {"nodes": self._nodes, "result": result})
            except Exception as error:
                self._messages.put(error)

        threading.Thread(target=work, daemon=True).start()

    def take(self) -> dict[str, Any]:
        message = self._messages.get()
        if isinstance(message, Exception):
            self._messages.put({"nodes": [], "result": None})
            raise message
        return dict(message)

    def see(self, tensor: Any, is_asking: bool) -> bool:
        try:
            return self._before(tensor) if is_asking else self._after(tensor)
        except Exception as error:  # ctypes would only print it
            self._failure = self._failure or error
            return not is_asking

    def _before(self, tensor: Any) -> bool:
        """Its sources are read now, since it may write over them."""
        operation, fields = self._library.ggml_op_desc(tensor), tensor.contents
        if operation in _VIEWS or self._failure:
            return False
        if fields.name != self._library.ggml_get_name(tensor) or math.prod(
            fields.ne[:]
        ) != self._library.ggml_nelements(tensor):
            raise self._library.unknown("its tensors have other fields")
        sources = [self._described(x, self._with_values) if x else None for x in fields.src]
        node = {
            "operation": operation.decode(),
            "settings": fields.op_params[:],
            "sources": sources,
        }
        self._nodes.append({**node, "result": self._described(tensor, False)})
        return self._with_values

    def _after(self, tensor: Any) -> bool:
        self._backend.computed(tensor)
        self._nodes[-1]["result"] = self._described(tensor, True)
        if self._bytes > _MESSAGE_BYTES:
            self._messages.put({"nodes": self._nodes})
            self._nodes, self._bytes = [], 0
        return True

    def _described(self, tensor: Any, with_value: bool) -> dict[str, Any]:
        fields = tensor.contents
        root = fields.view_src or tensor
        address, owner = ctypes.addressof(root.contents), root.contents
        found = {
            "name": fields.name.decode(errors="replace"),
            "code": fields.type,
            "shape": fields.ne[::-1],
            "strides": fields.nb[::-1],
            "offset": fields.view_offs if fields.view_src else 0,
            "root": address,
            "root_shape": owner.ne[::-1],
        }
        is_leaf, name = (
            self._library.ggml_op_desc(root) == b"NONE",
            owner.name.decode(errors="replace"),
        )
        if is_leaf and name in self._weights:
            found["weight"] = name
        elif with_value:
            found["data"] = self._read(tensor)
        elif is_leaf and not self._with_values and address not in self._known:
            found["root_data"] = self._read(root)
        self._known.add(address)
        return found

    def _read(self, tensor: Any) -> Array:
        data = np.empty(self._library.ggml_nbytes(tensor), np.uint8)
        if data.size:
            self._library.ggml_backend_tensor_get(tensor, data.ctypes.data, 0, data.size)
        self._bytes += data.size
        return data
