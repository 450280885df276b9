"""What is wrong with a file, with what puts it right."""

import math
from dataclasses import dataclass, field
from typing import Any

from leantensor.auditor.findings import Fault
from leantensor.auditor.report.data import Cause, Culprit


@dataclass
class Flaw:
    names: list[str]  # of tensors or keys, as the file spells them
    cause: Cause
    message: str
    error: float = math.inf
    shapes: str = ""
    changes: dict[str, Any] = field(default_factory=dict)  # to the keys; None drops one
    originals: list[str] = field(default_factory=list)

    @property
    def is_weight(self) -> bool:
        return self.cause.startswith("weight")

    def fault(self) -> Fault:
        culprit = Culprit(
            nodes=self.names,
            kind="conversion",
            cause=self.cause,
            op_types=["weight" if self.is_weight else "setting"] * len(self.names),
            shapes=self.shapes,
            error=self.error,
            message=self.message,
            original_module=next((x.rpartition(".")[0] for x in self.originals), None),
        )
        return Fault(culprit, None)
