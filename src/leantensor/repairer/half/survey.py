"""What a float32 model's nodes read and write on the user's inputs: types and magnitudes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from leantensor.arrays.dtypes import FLOAT32, DType
from leantensor.auditor.numerics.deviation import is_float
from leantensor.auditor.subject import Step, Subject
from leantensor.auditor.walk import outputs_of
from leantensor.graph.structure import Graph
from leantensor.program.error_models import ErrorModel
from leantensor.program.nodes import Node
from leantensor.program.values import Value, Values
from leantensor.repairer.trials import Trials

_LARGER_INPUTS = 1.5


@dataclass(frozen=True)
class Seen:
    """A node that ran. A type is None where there is no tensor."""

    node: Node
    model: ErrorModel
    inputs: tuple[DType | None, ...]
    outputs: tuple[DType | None, ...]
    is_plain: bool  # It has no bodies, and reads and writes only tensors.

    @property
    def reads(self) -> list[str]:
        """Its float32 inputs, unless it looks only at their shapes."""
        pairs = zip(self.node.inputs, self.inputs, strict=False)
        return [] if self.model.reads_shape else [n for n, x in pairs if _is_single(x)]

    @property
    def writes(self) -> list[str]:
        return [n for n, x in zip(self.node.outputs, self.outputs, strict=False) if _is_single(x)]


def _is_single(dtype: DType | None) -> bool:
    return dtype is not None and dtype == FLOAT32


@dataclass
class Ranges:
    nodes: dict[str, Seen] = field(default_factory=dict)  # in running order, inside bodies too
    peaks: dict[str, float] = field(default_factory=dict)  # the largest finite magnitudes
    stretched: dict[str, float] = field(default_factory=dict)  # the same on larger inputs
    constants: dict[str, int] = field(default_factory=dict)  # each with its size in bytes
    halves: set[str] = field(default_factory=set)  # the nodes that touch a 16-bit float

    def observe(self, subject: Subject, peaks: dict[str, float]) -> Values:
        def rule(step: Step) -> None:
            subject.compute(step, inside=rule)
            if step.results is None:
                return
            values = step.values | step.written
            is_plain = not step.has_bodies and all(
                isinstance(x, np.ndarray) for x in values.values()
            )
            types = (
                tuple(getattr(x, "dtype", None) for x in xs) for xs in (step.operands, step.outputs)
            )
            inputs, outputs = types
            self.nodes[step.node.name] = Seen(step.node, step.model, inputs, outputs, is_plain)
            if any(is_float(x) and x.itemsize == 2 for x in values.values()):
                self.halves.add(step.node.name)
            for name, value in values.items():
                if is_float(value) and value.dtype == FLOAT32 and name not in self.constants:
                    peaks[name] = max(peaks.get(name, 0.0), _peak(value))
                    if name in step.constants or step.is_constant:
                        self.constants[name] = value.nbytes

        return outputs_of(subject, rule)


def survey_of(graph: Graph, trials: Trials) -> tuple[Ranges, float]:
    """With the model's error."""
    survey = Ranges()
    error = trials.read(lambda at: survey.observe(trials.subject(graph, at), survey.peaks)).loss
    for at in range(len(trials.sets)):
        subject = trials.subject(graph, at)
        if larger := dict(_larger(subject.feeds)):
            stretched = replace(subject, feeds={**subject.feeds, **larger})
            Ranges(constants=dict(survey.constants)).observe(stretched, survey.stretched)
    return survey, error


def _larger(feeds: Mapping[str, Value]) -> Iterator[tuple[str, Value]]:
    """Headroom alone does not foresee an Exp. Masks, counts and settings stay as they are."""
    for name, x in feeds.items():
        if is_float(x) and x.size > 4 and not np.isin(x, (0, 1)).all():
            with np.errstate(all="ignore"):
                yield name, np.asarray(x * _LARGER_INPUTS, x.dtype)


def _peak(array: Value) -> float:
    if not array.size:
        return 0.0
    peak = max(float(array.max()), -float(array.min()))
    return peak if np.isfinite(peak) else float(np.abs(array[np.isfinite(array)]).max(initial=0))
