"""What a check can find. Checks yield these, and `verdict` alone puts them together."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from leantensor.auditor.numerics.precision import Narrowing
from leantensor.auditor.report.data import (
    Cause,
    Culprit,
    Exploration,
    Loss,
    NodeResult,
    OutputResult,
    PassageResult,
)
from leantensor.auditor.report.evidence import Evidence, FoundInputs
from leantensor.auditor.tasks import Tally
from leantensor.program.nodes import Node
from leantensor.program.values import Values

# Told what is being done, how much of it is done, and how much there is.
Progress: TypeAlias = Callable[[str, int, int], None]


@dataclass(frozen=True)
class Fault:
    culprit: Culprit
    evidence: Evidence | None
    narrowing: Narrowing | None = None
    advice: str | None = None  # how to switch that narrowing off
    input_set: str = ""
    is_provisional: bool = False  # it counts only if the audit stops before its set is done
    is_ours: bool = True  # or else its nodes are the original's


class OverNan(NamedTuple):
    """A node that treats NaN otherwise than the reference. Only an original makes that a fault."""

    fault: Fault


class Diagnosis(NamedTuple):
    cause: Cause
    text: str = ""
    node: Node | None = None  # where it starts, if that is known


class Begun(NamedTuple):
    """A further set of inputs, which the audit has made up."""

    label: str


class Listed(NamedTuple):
    """The nodes and outputs of the model. Each is unchecked until a finding says otherwise."""

    nodes: Sequence[Node]
    outputs: Sequence[str] = ()


class Ran(NamedTuple):
    """The outputs of the untouched model."""

    outputs: Values


class Beside(NamedTuple):
    """The outputs with the right ones. The driver keeps only the figures that it takes of them."""

    got: Values
    right: Values
    source: str  # one of `phrases.SOURCES`


class Metric(NamedTuple):
    """What the user's own function makes of one set's outputs."""

    value: float | bool
    input_set: str


class Predicted(NamedTuple):
    """One passage of a language model. Its arrays have an element for each position."""

    passage: PassageResult
    agreeing: Sequence[bool]
    surprises: Sequence[float]  # the model's, at each token that is known, in nats
    original_surprises: Sequence[float]


class Consistent(NamedTuple):
    """One way of feeding a language model, beside the same tokens at once."""

    way: str
    kl: float  # the largest


class Checked(NamedTuple):
    result: NodeResult
    inside: str | None = None  # the outermost control-flow node around it


class Sampled(NamedTuple):
    """In how many iterations of a body its nodes were checked."""

    container: str  # the outermost
    nodes: Sequence[str]
    checked: int
    taken: int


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
    topic: str = ""  # Of several with one topic, only the first is worded.


class Matched(NamedTuple):
    """The nodes that lie in a region that was compared with the original."""

    errors: Mapping[str, float]  # of that region
    originals: Mapping[str, list[Node]]  # the nodes that each stands for


class Compared(NamedTuple):
    """An output beside the one that was saved. The error is NaN if the output never came."""

    name: str
    error: float
    usual_limit: float = 0.0
    mismatch: str | None = None


class RanOn(NamedTuple):
    """Where the backend ran each node, if it was asked for a device."""

    providers: Mapping[str, str]
    fallen_back: Sequence[str]


class SafeLevels(NamedTuple):
    """The backend's optimisation levels at which no fusion spoils the outputs, in rising order."""

    levels: tuple[str, ...]
    is_right: bool = False  # whether no other fault spoils them there either


class Explored(NamedTuple):
    """The search for inputs so far. Each of its failing sets has an item of `inputs`."""

    result: Exploration
    inputs: Sequence[FoundInputs]


class Stopped(NamedTuple):
    """The checks ended early."""

    why: str


Finding: TypeAlias = (
    Fault
    | OverNan
    | Begun
    | Listed
    | Ran
    | Beside
    | Tally
    | Metric
    | Predicted
    | Consistent
    | Checked
    | Sampled
    | OutputResult
    | Figure
    | Remark
    | Loss
    | Matched
    | Compared
    | RanOn
    | SafeLevels
    | Explored
    | Stopped
)


def culprit_of(nodes: Sequence[Node], kind: str, cause: Cause, **fields: Any) -> Culprit:
    names, op_types = [x.name for x in nodes], [x.op_type for x in nodes]
    fields = nodes[0].place._asdict() | fields
    return Culprit(nodes=names, kind=kind, cause=cause, op_types=op_types, **fields)
