"""The audit that goes with a GGUF file."""

import os
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from leantensor.auditor.gate import Gate
from leantensor.entry.repair_call import repair_call
from leantensor.formats.gguf.audit import GgufAudit, is_encoder_file
from leantensor.formats.gguf.file import GgufFile
from leantensor.language.hub import Homes, loading, require

if TYPE_CHECKING:
    from leantensor.entry.given import Given


def gguf_audit(
    given: "Given", gate: Gate, has_expected: bool, like: GgufAudit | None = None
) -> GgufAudit:
    """`like` is that of a file with the same original, which is then not loaded again."""
    path, original, request = os.fspath(given.model), given.original, given.request
    others = {
        "inputs": given.inputs is not None,
        "expected": has_expected,
        "shapes": given.shapes,
        "reference": given.reference != "exact",
        "deep": gate.deep,
        "scheduler": given.scheduler,
    }
    for name in (x for x, is_given in others.items() if is_given):
        raise ValueError(f"{name} cannot be given with a GGUF file, which takes prompts and text")
    file = GgufFile(path)
    if gate.max_kl is not None and (original is None or is_encoder_file(file)):
        raise ValueError("max_kl needs a language model with its original")
    places = [x for x in (request.processor, original) if isinstance(x, str | os.PathLike)]
    homes = Homes(places, is_first_chosen=True) if places else None
    named = {"original": original, "backend": given.backend} | request.arguments
    audit = GgufAudit(
        path, file, given.backend, request, homes, repair_call=partial(repair_call, path, named)
    )
    if original is None:
        return audit
    if like:
        return replace(audit, original=like.original, decoder=like.decoder, label=like.label)
    if not given.has_hub_original:
        raise ValueError(
            f"original is {str(original)!r:.80}; for GGUF it must be a Hugging Face folder or id"
        )
    with loading("the original", original):
        require("torch")
    from leantensor.torch.audits.hub_weights import HubWeights

    model = HubWeights(str(original), "last_hidden_state" if is_encoder_file(file) else "logits")
    audit.original, audit.decoder, audit.label = model, model.decoder, str(original)
    return audit
