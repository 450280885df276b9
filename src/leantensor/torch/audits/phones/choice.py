"""Which audit goes with a backend or a file, if one of these does."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from leantensor.backends.registry import PHONE_FILES
from leantensor.backends.specs import name_in
from leantensor.files.destinations import check_writable

if TYPE_CHECKING:
    from leantensor.auditor.driver import Audit


def phone_audit(
    module: Any,
    arguments: Any,
    inputs: Any,
    model: object,
    backend: object,
    options: Mapping[str, Any],
) -> "Audit | None":
    file = Path(model) if isinstance(model, str | os.PathLike) else None
    of_file = PHONE_FILES.get(file.suffix.lower()) if file else None
    named = name_in(backend) if isinstance(backend, str) else backend
    if not of_file and named not in PHONE_FILES.values():
        return None
    if model is not None and (not of_file or named not in (None, of_file)):
        raise ValueError(f"the backend {named!r} does not run {str(model)!r:.80}")
    for name in options.keys() - ({"f"} if model is None else set()):
        raise TypeError(
            f"{name} is no option for {of_file or named}; only f is, and only without a file"
        )
    if options.get("f") is not None:
        check_writable(options["f"])
    given = module, arguments, inputs, str(backend or of_file), file
    if of_file == "litert":
        from leantensor.torch.audits.phones.tflite import TfliteAudit

        return TfliteAudit(*given)
    from leantensor.torch.audits.phones.audit import ConvertedAudit

    return ConvertedAudit(*given, options.get("f"))
