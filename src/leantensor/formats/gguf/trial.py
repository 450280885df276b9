"""Prove the binding to a build of llama.cpp on a tiny model, before anything is believed of it."""

from pathlib import Path
from typing import Any

import numpy as np

from leantensor.arrays.dtypes import FLOAT32, Array
from leantensor.auditor.numerics.deviation import furthest
from leantensor.formats.gguf.file import GgmlType, GgufTensor, write_gguf
from leantensor.formats.gguf.session import Llama
from leantensor.program.errors import BackendError

_WIDTH, _WORDS, _TOKENS = 64, 32, [3, 1, 4]
_SETTINGS = {
    "context_length": 256,
    "embedding_length": _WIDTH,
    "feed_forward_length": _WIDTH,
    "block_count": 1,
    "attention.head_count": 1,
    "attention.layer_norm_rms_epsilon": 1e-6,
    "vocab_size": _WORDS,
}


def prove_binding(llama: Llama, folder: Path) -> None:
    """Its layer adds nothing to the embedding, so its logits are plain to see."""
    table = np.random.default_rng(0).standard_normal((_WORDS, _WIDTH), FLOAT32)
    products = "attn_q attn_k attn_v attn_output ffn_gate ffn_up ffn_down".split()  # noqa: SIM905
    weights: dict[str, Any] = {f"blk.0.{x}": np.zeros((_WIDTH, _WIDTH), FLOAT32) for x in products}
    weights |= dict.fromkeys(
        ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"), np.ones(_WIDTH, FLOAT32)
    )
    weights = {f"{name}.weight": x for name, x in (weights | {"token_embd": table}).items()}
    metadata = {"general.architecture": "llama", "tokenizer.ggml.model": "none"}
    metadata |= {f"llama.{key}": x for key, x in _SETTINGS.items()}  # type: ignore[misc]
    tensors = [GgufTensor(name, x.shape, GgmlType.of("F32")) for name, x in weights.items()]
    write_gguf(path := folder / "trial.gguf", metadata, tensors, lambda x: weights[x.name])
    rows = table[_TOKENS]
    right = rows / np.sqrt(np.square(rows).mean(-1, keepdims=True)) @ table.T
    model, version = llama.open(path, list(weights)), llama.engine.version
    try:
        for flash, cache in (("on", "f16"), ("off", "f32")):
            results: list[Array] = []
            nodes = list(model.watched(_TOKENS, 0, results, flash_attn=flash, cache_type=cache))
            lookups = [x.result for x in nodes if x.operation == "GET_ROWS"][:1]
            caches = {x.result["code"] for x in nodes if "cache" in x.result["name"]}
            if not (lookups and np.array_equal(lookups[0]["data"].view(FLOAT32), rows.ravel())):
                raise BackendError("its callback does not show the right tensors")
            has_flash = any(x.operation == "FLASH_ATTN_EXT" for x in nodes)
            if has_flash != (flash == "on") or caches != {GgmlType.of(cache.upper()).code}:
                raise BackendError("it does not obey the settings for attention and the cache")
            if not furthest(results[0], right).error < 0.02:
                raise BackendError("it gives wrong logits")
    except BackendError as error:
        why = str(error).rpartition("can be audited: ")[2]
        raise BackendError(
            f"this build of llama.cpp ({version}) fails a trial on a tiny model: {why}"
        ) from None
