"""What a check can find. Checks yield these, and `verdict` alone puts them together."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Literal, NamedTuple, TypeAlias

from leantensor.auditor.numerics.precision import Narrowing
from leantensor.auditor.report.data import Culprit, Loss, NodeResult, OutputResult
from leantensor.auditor.report.evidence import Evidence
from leantensor.program.nodes import Node

# Told what is being done, how much of it is done, and how much there is.
Progress: TypeAlias = Callable[[str, int, int], None]


@dataclass(frozen=True)
class Fault:
    culprit: Culprit
    evidence: Evidence | None
    narrowing: Narrowing | None = None
    advice: str | None = None  # how to switch that narrowing off
    input_set: str = ""


class Checked(NamedTuple):
    result: NodeResult
    inside: str | None = None  # the outermost control-flow node around it


class Figure(NamedTuple):
    """A measurement that blames nobody."""

    field: Literal["accumulated_error", "impact", "error_to_original"]
    name: str  # of a node, or for the last of an output
    value: float


class Remark(NamedTuple):
    """A note for the reader, and the best verdict that it leaves possible.

    "vacuous" is `incomplete` with nothing checked that matters.
    """

    text: str
    allows: Literal["clean", "incomplete", "vacuous", "unexplained"] = "clean"


class Matched(NamedTuple):
    """The nodes that lie in a region that was compared with the original."""

    names: frozenset[str]
    originals: Mapping[str, list[str]] = MappingProxyType({})  # the nodes that each stands for


class Compared(NamedTuple):
    """An output beside the one that was saved. The error is NaN if the output never came."""

    name: str
    error: float
    usual_limit: float = 0.0
    mismatch: str | None = None


class SafeLevels(NamedTuple):
    """The backend's optimisation levels at which no fusion spoils the outputs, in rising order."""

    levels: tuple[str, ...]


class Stopped(NamedTuple):
    """The checks ended early."""

    why: str


Finding: TypeAlias = (
    Fault
    | Checked
    | OutputResult
    | Figure
    | Remark
    | Loss
    | Matched
    | Compared
    | SafeLevels
    | Stopped
)


def culprit_of(nodes: Sequence[Node], kind: str, **fields: Any) -> Culprit:
    names, op_types = [x.name for x in nodes], [x.op_type for x in nodes]
    return Culprit(nodes=names, kind=kind, op_types=op_types, **fields)
