"""Hold the settings of a file to the original's config."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from leantensor.formats.gguf.file import GgufFile
from leantensor.formats.gguf.flaws import Flaw

# What transformers calls each key. A converter writes only those that its architecture reads.
_NAMES = {
    "attention.layer_norm_rms_epsilon": "rms_norm_eps norm_eps layer_norm_epsilon",
    "attention.layer_norm_epsilon": "layer_norm_eps layer_norm_epsilon norm_epsilon",
    "attention.sliding_window": "sliding_window",
    "attention.head_count": "num_attention_heads n_head",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.scale": "attention_multiplier",
    "block_count": "num_hidden_layers n_layer",
    "expert_used_count": "num_experts_per_tok",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logit_scale logits_scaling",
    "rope.freq_base": "rope_theta",
    "rope.dimension_count": "rotary_width",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
}
_USUAL_BASE = 10000.0
_SCALINGS = ("linear", "yarn")  # Others are tensors of the file.


def flattened(config: Mapping[str, Any]) -> dict[str, Any]:
    """With the rotary settings at its top, and the sizes that follow from others."""
    rotary = config.get("rope_parameters") or config.get("rope_scaling") or {}
    found = {**config, **rotary.get("full_attention", rotary)}
    width, heads = (
        _first(found, x) for x in ("hidden_size n_embd", _NAMES["attention.head_count"])
    )
    found["head_dim"] = found.get("head_dim") or (width // heads if width and heads else 0)
    if "rope_theta" in found and not found.keys() & {"qk_rope_head_dim", "rotary_dim"}:
        found["rotary_width"] = int(found["head_dim"] * (found.get("partial_rotary_factor") or 1))
    return found


def wrong_settings(file: GgufFile, config: Mapping[str, Any]) -> Iterator[Flaw]:
    """`config` is `flattened`."""
    for suffix, names in _NAMES.items():
        ours, theirs = file.setting(suffix), _first(config, names)
        if ours is None and suffix == "rope.freq_base" and theirs not in (None, _USUAL_BASE):
            yield _flaw(
                file,
                {suffix: float(theirs)},
                f"it is missing, which means {_USUAL_BASE:g}, and the original has {theirs:g}",
            )
        elif _are_numbers(ours, theirs) and not math.isclose(ours, theirs, rel_tol=1e-6):
            yield _flaw(
                file,
                {suffix: type(ours)(theirs)},
                f"it is {ours:g}, and the original has {theirs:g}",
            )
    yield from _wrong_scaling(file, config)


def lost_window(file: GgufFile, config: Mapping[str, Any]) -> int | None:
    """The original's, if it uses one of which the file says nothing."""
    window, layers = config.get("sliding_window"), config.get("layer_types") or ["sliding"]
    is_used = config.get("use_sliding_window", True) and any("sliding" in x for x in layers)
    is_short = isinstance(window, int) and window < (file.setting("context_length") or math.inf)
    return (
        window
        if is_used and is_short and file.setting("attention.sliding_window") is None
        else None
    )


def _wrong_scaling(file: GgufFile, config: Mapping[str, Any]) -> Iterator[Flaw]:
    kind = config.get("rope_type") or config.get("type")
    theirs = (kind, float(config.get("factor") or 1)) if kind in _SCALINGS else (None, 1.0)
    own = file.setting("rope.scaling.type")
    factor = file.setting("rope.scaling.factor") or 1.0
    ours = (own or "linear", factor) if own in (None, *_SCALINGS) and factor != 1 else (None, 1.0)
    if ours[0] == theirs[0] and math.isclose(ours[1], theirs[1], rel_tol=1e-6):
        return
    if ours[1] == theirs[1] == 1:
        return
    changes = {
        "rope.scaling.factor": theirs[1] if theirs[0] else None,
        "rope.scaling.type": theirs[0],
    }
    if ours[0] and theirs[0]:
        changes = {key: x for key, x in changes.items() if x not in ours}
    if theirs[0] == "yarn" and (trained := config.get("original_max_position_embeddings")):
        changes.setdefault("rope.scaling.original_context_length", trained)
    words = [f"{name} scaling by {x:g}" if name else "no scaling" for name, x in (ours, theirs)]
    yield _flaw(file, changes, "it has {}, and the original has {}".format(*words))


def _flaw(file: GgufFile, changes: Mapping[str, Any], text: str) -> Flaw:
    keys = {f"{file.architecture}.{suffix}": x for suffix, x in changes.items()}
    return Flaw(list(keys)[:1], "setting", text, changes=keys)


def _first(config: Mapping[str, Any], names: str) -> Any:
    return next((config[x] for x in names.split() if config.get(x) is not None), None)


def _are_numbers(*values: Any) -> bool:
    return all(isinstance(x, int | float) and not isinstance(x, bool) for x in values)
