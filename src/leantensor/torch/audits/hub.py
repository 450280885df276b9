"""A model from transformers as the original of a converted one."""

import inspect
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from leantensor.arrays.dtypes import Array
from leantensor.auditor.checks.original import Counterpart
from leantensor.auditor.numerics.deviation import is_float
from leantensor.auditor.subject import Subject
from leantensor.language.decoders import Decoder, Feed, Look
from leantensor.language.hub import loading
from leantensor.program.errors import list_names, one_line
from leantensor.program.values import Values
from leantensor.torch.audits.eager.invocation import Invocation, Modes
from leantensor.torch.audits.values import Arguments, to_array

_BARE_OUTPUTS = {"last_hidden_state", "pooler_output", "token_embeddings", "sentence_embedding"}
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # by release and by model
_PLAIN = Modes(grad=False, inference=False, autocast={})


def load(
    source: str | os.PathLike[str],
    inputs: Sequence[str],
    outputs: Sequence[str],
    dtype: torch.dtype | str = torch.float32,
) -> Any:
    """As the part that has these inputs and outputs. It must be in safetensors."""
    with loading("the original", source) as transformers:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        own = getattr(transformers, (config.architectures or [""])[0], None)
        is_model = isinstance(own, type) and issubclass(own, transformers.PreTrainedModel)
        kind: Any = (
            own if is_model and not _BARE_OUTPUTS.issuperset(outputs) else transformers.AutoModel
        )
        model, report = kind.from_pretrained(
            source,
            config=config,
            dtype=dtype,
            attn_implementation="eager",  # Its inner tensors can be paired, and it loads no kernel.
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    needed = (x for x in report["missing_keys"] if "pooler" not in x or "pooler_output" in outputs)
    if missing := sorted(x for x in needed if "masked_spec_embed" not in x):
        raise ValueError(
            f"the original {os.fspath(source)!r} has no weights for {list_names(missing)}"
        )
    decodes = "decoder_input_ids" in inspect.signature(model.forward).parameters
    is_encoder = decodes and "decoder_input_ids" not in inputs and _BARE_OUTPUTS.issuperset(outputs)
    return (model.get_encoder() if is_encoder else model).eval()


class HubModel:
    """One that is called once, as an encoder or a classifier is."""

    def __init__(self, model: Any, inputs: Sequence[str]) -> None:
        """`inputs` are the names of the converted model's."""
        self._model, taken = model, inspect.signature(model.forward).parameters
        self._roles = {x: x for x in inputs if x in taken}
        if len(inputs) == 1 and not self._roles:
            self._roles = {model.main_input_name: inputs[0]}
        if strange := [x for x in inputs if x not in self._roles.values()]:
            raise ValueError(f"the original has no argument for the input {list_names(strange)}")

    def counterpart(self, ours: Subject) -> Counterpart:
        arguments = {role: _tensor(ours.given[name]) for role, name in self._roles.items()}
        return recorded(self._model, arguments, self._roles, ours.outputs)

    def outputs(self, feeds: Values, names: Sequence[str]) -> Values:
        with torch.no_grad():
            found = self._model(**{role: _tensor(feeds[x]) for role, x in self._roles.items()})
        arrays = {f"output.{key}": to_array(x) for key, x in found.items() if torch.is_tensor(x)}
        return {ours: arrays[x] for ours, x in _paired(names, list(arrays)).items()}


class HubDecoder(Decoder):
    def __init__(self, model: Any) -> None:
        self._model, self._has_encoder = model, bool(model.config.is_encoder_decoder)
        taken = inspect.signature(model.forward).parameters
        self._cache_name = next((x for x in _CACHE_NAMES if x in taken), "past_key_values")
        self._encoded: tuple[Values, dict[str, Any]] | None = None

    def begin(self, source: Values, rows: int = 1, room: int = 0) -> dict[str, Any]:
        if not self._has_encoder:
            return {}
        if self._encoded is None or self._encoded[0] is not source:
            given = {name: _tensor(x) for name, x in source.items()}
            with torch.no_grad():
                found = {"encoder_outputs": self._model.get_encoder()(**given)}
            self._encoded = (
                source,
                found | {n: x for n, x in given.items() if n == "attention_mask"},
            )
        return self._encoded[1]

    def feed(self, feed: Feed) -> tuple[Array, dict[str, Any]]:
        tokens = {"decoder_input_ids" if self._has_encoder else "input_ids": _tensor(feed.tokens)}
        try:
            with torch.no_grad():
                found = self._model(**tokens, **feed.cache, use_cache=True)
        except (IndexError, RuntimeError) as error:
            raise ValueError(
                f"the original does not take these tokens: {one_line(error)}"
            ) from error
        cache = next((x for name, x in found.items() if name in _CACHE_NAMES), None)
        if cache is None or getattr(found.get("logits"), "ndim", 0) != 3:
            raise ValueError(
                f"the original is a {type(self._model).__name__}, which does not generate"
            )
        return to_array(found.logits), feed.cache | {self._cache_name: cache}

    def counterpart(self, ours: Look, source: Values, feed: Feed) -> Counterpart:
        model, given, roles = self._model, ours.subject.given, dict(ours.inputs)
        if ours.is_encoder:
            arguments = {role: _tensor(given[name]) for role, name in roles.items()}
            return recorded(
                model.get_encoder(), arguments, roles, [ours.output], "last_hidden_state"
            )
        if not self._has_encoder:
            roles = {role: x for role, x in roles.items() if given[x].shape == feed.tokens.shape}
            arguments = {role: _tensor(given[name]) for role, name in roles.items()}
            return recorded(model, arguments | {"use_cache": False}, roles, [ours.output], "logits")
        renamed = {"input_ids": "decoder_input_ids", "encoder_attention_mask": "attention_mask"}
        roles = {renamed[role]: x for role, x in roles.items() if role in renamed}
        arguments = {role: _tensor(given[name]) for role, name in roles.items()}
        # Both decoders read what the model's own encoder gave.
        encoded = {"encoder_outputs": (_tensor(feed.cache.encoded["encoder_hidden_states"]),)}
        if "encoder_hidden_states" in ours.inputs:
            roles["encoder_outputs.0"] = ours.inputs["encoder_hidden_states"]
        return recorded(
            model, {**arguments, **encoded, "use_cache": False}, roles, [ours.output], "logits"
        )


def recorded(
    model: Any,
    arguments: Mapping[str, Any],
    roles: Mapping[str, str],
    outputs: Sequence[str],
    key: str | None = None,
) -> Counterpart:
    run = Invocation(model, Arguments((), dict(arguments)), _PLAIN).record()
    pairs = {outputs[0]: f"output.{key}"} if key else _paired(outputs, list(run.results))
    inputs = {
        name: run.tape.inputs[role] for role, name in roles.items() if role in run.tape.inputs
    }
    subject = run.subject(list(dict.fromkeys(pairs.values())), is_pruned=True)
    # The converted model's names tell its layers apart, and so should the original's.
    named = (replace(x, name=f"{x.place.module or ''}/{x.name}") for x in subject.nodes)
    subject.program = replace(subject.program, nodes=tuple(named))
    return Counterpart(subject, inputs, pairs, has_caches=False)


def _paired(ours: Sequence[str], theirs: Sequence[str]) -> dict[str, str]:
    """By key. A first output with a name of its own stands for the first."""
    pairs = {x: f"output.{x}" for x in ours if f"output.{x}" in theirs}
    is_first_free = ours[0] not in pairs and theirs[0] not in pairs.values()
    return pairs | (
        {ours[0]: theirs[0]} if is_first_free and ours[0] != "sentence_embedding" else {}
    )


def _tensor(array: Array) -> torch.Tensor:
    return torch.from_numpy(array.astype(np.float32 if is_float(array) else np.int64))
