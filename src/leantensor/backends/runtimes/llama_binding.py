"""libllama through ctypes.

Its structs of settings change from build to build, so each field is found among the defaults by
the values around it. `formats/gguf/trial.py` then proves the binding on a model of our own.
"""

from __future__ import annotations

import ctypes
import importlib.util
import shutil
import struct
from ctypes import POINTER, c_bool, c_char_p, c_float, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

from leantensor.program.errors import BackendError, MissingBackendError, one_line

_PATTERNS = ("lib{}.so*", "lib{}.dylib", "{}.dll")
_LIBRARIES = ("ggml-base", "ggml", "llama")
_DEFAULT_THREADS, _F16 = 4, 1
_POINTERS = 16  # bytes, of a callback with its data


class GgmlTensor(ctypes.Structure):
    pass


GgmlTensor._fields_ = [
    ("type", c_int32),
    ("buffer", c_void_p),
    ("ne", c_int64 * 4),
    ("nb", c_size_t * 4),
    ("op", c_int32),
    ("op_params", c_int32 * 16),
    ("flags", c_int32),
    ("src", POINTER(GgmlTensor) * 10),
    ("view_src", POINTER(GgmlTensor)),
    ("view_offs", c_size_t),
    ("data", c_void_p),
    ("name", ctypes.c_char * 64),
]


class LlamaBatch(ctypes.Structure):
    _fields_ = [("n_tokens", c_int32)] + [
        (name, c_void_p) for name in ("token", "embd", "pos", "n_seq_id", "seq_id", "logits")
    ]


class LlamaSettings(ctypes.Structure):
    """Larger than any of its structs. A function reads or writes only the start."""

    _fields_ = [("words", c_int32 * 256)]

    def put(self, offset: int, code: str, *values: object) -> None:
        struct.pack_into(code, memoryview(self).cast("B"), offset, *values)


TENSOR = POINTER(GgmlTensor)
EVALUATED = ctypes.CFUNCTYPE(c_bool, TENSOR, c_bool, c_void_p)
LOGGED = ctypes.CFUNCTYPE(None, c_int32, c_char_p, c_void_p)
_ANY, _INT = c_void_p, c_int32
# The result of each, and then its arguments.
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "llama_backend_init": (None,),
    "llama_log_set": (None, LOGGED, _ANY),
    "llama_model_default_params": (LlamaSettings,),
    "llama_context_default_params": (LlamaSettings,),
    "llama_model_load_from_file": (_ANY, c_char_p, LlamaSettings),
    "llama_model_free": (None, _ANY),
    "llama_model_get_vocab": (_ANY, _ANY),
    "llama_model_n_embd": (_INT, _ANY),
    "llama_vocab_n_tokens": (_INT, _ANY),
    "llama_vocab_is_eog": (c_bool, _ANY, _INT),
    "llama_init_from_model": (_ANY, _ANY, LlamaSettings),
    "llama_free": (None, _ANY),
    "llama_set_embeddings": (None, _ANY, c_bool),
    "llama_decode": (_INT, _ANY, LlamaBatch),
    "llama_get_logits_ith": (POINTER(c_float), _ANY, _INT),
    "llama_get_embeddings_ith": (POINTER(c_float), _ANY, _INT),
    "llama_tokenize": (_INT, _ANY, c_char_p, _INT, _ANY, _INT, c_bool, c_bool),
    "llama_token_to_piece": (_INT, _ANY, _INT, _ANY, _INT, _INT, c_bool),
    "ggml_backend_load_all_from_path": (None, c_char_p),
    "ggml_backend_dev_count": (c_size_t,),
    "ggml_backend_tensor_get": (None, TENSOR, _ANY, c_size_t, c_size_t),
    "ggml_op_desc": (c_char_p, TENSOR),
    "ggml_get_name": (c_char_p, TENSOR),
    "ggml_nbytes": (c_size_t, TENSOR),
    "ggml_nelements": (c_int64, TENSOR),
    "ggml_row_size": (c_size_t, _INT, c_int64),
    "ggml_quantize_chunk": (c_size_t, _INT, _ANY, _ANY, c_int64, c_int64, c_int64, _ANY),
}


class Libllama:
    """Its functions are attributes."""

    def __init__(self, place: str | None) -> None:
        self.folder = _folder_of(place)
        try:
            files = filter(None, (_file(self.folder, x) for x in _LIBRARIES))
            self._libraries = [ctypes.CDLL(str(x), ctypes.RTLD_GLOBAL) for x in files]
        except OSError as error:
            raise BackendError(
                f"llama.cpp in {self.folder} does not load: {one_line(error)}"
            ) from None
        for name, (result, *arguments) in _FUNCTIONS.items():
            function = self._find(name)
            if function is None:
                raise self.unknown(f"it lacks {name}")
            function.restype, function.argtypes = result, arguments
            setattr(self, name, function)
        self._locate()

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(name)

    @property
    def version(self) -> str:
        if (function := self._find("ggml_version")) is None:
            return "of an unknown version"
        function.restype = c_char_p
        return f"with ggml {function().decode()}"

    def unknown(self, why: str) -> BackendError:
        return BackendError(
            f"the build of llama.cpp in {self.folder} is not one that can be audited: {why}"
        )

    def model_settings(self, gpu_layers: int) -> LlamaSettings:
        settings: LlamaSettings = self.llama_model_default_params()
        settings.put(_POINTERS, "i", gpu_layers)
        return settings

    def context_settings(
        self, size: int, step: int, threads: int, flash: bool | None, cache: int, callback: Any
    ) -> LlamaSettings:
        """`flash` is None for the build's own default. Nothing is pooled."""
        settings: LlamaSettings = self.llama_context_default_params()
        settings.put(0, "III", size, size, step)
        settings.put(self._threads, "ii", threads, threads)
        settings.put(self._kinds + 4, "i", 0)
        settings.put(self._cache - _POINTERS, "P", ctypes.cast(callback, c_void_p).value or 0)
        settings.put(self._cache, "ii", cache, cache)
        if flash is not None:
            settings.put(*self._flash, flash)
        return settings

    def _find(self, name: str) -> Any:
        return next((getattr(x, name) for x in self._libraries if hasattr(x, name)), None)

    def _locate(self) -> None:
        model, words = (
            list(x().words)
            for x in (self.llama_model_default_params, self.llama_context_default_params)
        )

        def find(what: str, pattern: list[int], step: int = 1) -> int:
            for at in range(0, 64, step):
                if words[at : at + len(pattern)] == pattern:
                    return 4 * at
            raise self.unknown(f"its settings do not show where {what} lie")

        if model[:4] != [0] * 4 or model[5] != 1 or words[:3] != [512, 2048, 512]:
            raise self.unknown("its settings start with other fields")
        self._threads = find("the threads", [_DEFAULT_THREADS] * 2)
        self._kinds = find("the kinds of attention", [-1] * 3)
        self._cache = find("the cache's types", [0] * 4 + [_F16] * 2, 2) + _POINTERS
        has_choice = words[self._kinds // 4 + 3] == -1  # Before that, it was the third flag.
        self._flash = (
            (self._kinds + 12, "i") if has_choice else (self._cache + 8 + _POINTERS + 2, "?")
        )


def _file(folder: Path, library: str) -> Path | None:
    found = (x for pattern in _PATTERNS for x in sorted(folder.glob(pattern.format(library))))
    return next(found, None)


def _folder_of(place: str | None) -> Path:
    if place:
        homes = [Path(place).parent if Path(place).is_file() else Path(place)]
    else:
        program, package = shutil.which("llama-cli"), importlib.util.find_spec("llama_cpp")
        homes = [Path(program).resolve().parent] if program else []
        homes += [Path(package.origin).parent] if package and package.origin else []
    for home in homes:
        for folder in (home, home / "lib", home.parent / "lib", home / "bin"):
            if _file(folder, "llama"):
                return folder.absolute()
    if place:
        raise MissingBackendError(f"lib is {place!r}, and no libllama is in it")
    raise MissingBackendError(
        "libllama was not found; put llama-cli on the path, install llama-cpp-python, or give "
        "--backend llama.cpp:lib=FOLDER"
    )
