"""All that the checks know of a model, whatever its format."""

import abc
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, TypeAlias

import numpy as np

from leantensor.arrays.dtypes import Array
from leantensor.auditor.numerics.deviation import cast_like
from leantensor.auditor.report.data import Strength
from leantensor.auditor.report.evidence import Evidence
from leantensor.auditor.tasks import is_cache
from leantensor.program.error_models import ROUNDS, Arithmetic, Call, ErrorModel
from leantensor.program.errors import BackendError, LimitError, one_line
from leantensor.program.nodes import Node, Program
from leantensor.program.operator import Operator
from leantensor.program.values import Value, Values, describe_value

Results: TypeAlias = list[Value]  # one for each output of a node


@dataclass
class Step:
    """One node with the reference's values around it."""

    node: Node
    operator: Operator | None  # None if the reference lacks it
    operands: list[Value]
    constants: frozenset[str]  # the operands that a runtime knows before it runs
    has_bodies: bool = False
    results: Results | None = None  # None if nothing could compute them
    undefined: Array | None = None  # the elements of the first result that may be anything
    doubt: str | None = None  # why a backend cannot be held to the results
    source: str | None = None  # whose implementation computed them
    failure: BackendError | None = None  # of the backend, when it was asked to stand in

    @property
    def model(self) -> ErrorModel:
        return self.operator.error_model if self.operator else ROUNDS

    @property
    def call(self) -> Call:
        return Call(self.operands, self.operator.attributes if self.operator else {}, self.outputs)

    @property
    def outputs(self) -> Results:
        return self.results or []

    @property
    def open_places(self) -> dict[int, Array]:
        """For each result that has some, the elements that may be anything."""
        later = self.model.unused(self.call) if self.model.unused and self.results else ()
        masks = enumerate([self.undefined, *later])
        return {at: mask for at, mask in masks if mask is not None and mask.any()}

    @property
    def is_random(self) -> bool:
        return bool(self.operator and self.operator.is_random(self.operands))

    @property
    def is_constant(self) -> bool:
        return len(self.constants) == len(self.node.reads) and not self.is_random

    @property
    def is_idle(self) -> bool:
        """Whether it only makes another view or a copy."""
        model, arrays = self.model, [x for x in self.operands if isinstance(x, np.ndarray)]
        if model.arithmetic is not Arithmetic.MOVES and not model.converts:
            return model.reads_shape
        return model.reads_shape or all(
            any(np.may_share_memory(x, y) or np.array_equal(x, y) for y in arrays)
            for x in self.written.values()
            if isinstance(x, np.ndarray)
        )

    @property
    def trains(self) -> bool:
        """Whether it is a dropout or a batch norm in training mode."""
        drops = self.is_random and "dropout" in self.node.op_type.lower()
        return drops or bool(self.call.attributes.get("training_mode"))

    @property
    def values(self) -> dict[str, Value]:
        return {n: x for n, x in zip(self.node.operands, self.operands, strict=False) if n}

    @property
    def written(self) -> dict[str, Value]:
        return {n: x for n, x in zip(self.node.outputs, self.outputs, strict=False) if n}

    @property
    def shapes(self) -> str:
        return describe_shapes(self.values, self.written)

    def settle(self, results: Sequence[Value]) -> None:
        """Take these results. Undefined elements become 0, which the next node can be held to."""
        self.results = list(results)
        mask = self.model.undefined(self.call) if self.model.undefined else None
        if mask is not None and mask.any():
            self.undefined = np.broadcast_to(mask, results[0].shape)
            self.results[0] = np.where(mask, np.zeros((), results[0].dtype), results[0])


# Fills in the results of a step whose operands are known.
Rule: TypeAlias = Callable[[Step], None]


class Subject(abc.ABC):
    """A program with one set of inputs, a reference that computes it, and a runtime under test.

    The runtime must offer `run`. With "taps", the program is the record of a real run, so its
    tensors can be held to an original's. With "pieces", it runs any part on any inputs.
    The methods that have a body are optional.
    """

    offers: ClassVar[Strength] = "outputs"
    has_names = False  # whether its tensors' names may mean the same in another model
    is_exact = True  # whether the reference computes in float64
    converts_pieces = False  # If so, each piece costs seconds, and none is run for a mere figure.
    recorded: Values | None = None  # its outputs, where a walk would show nothing more than those
    program: Program
    given: Values  # the inputs and the weights
    constants: frozenset[str]  # those of `given` that the backend knows before it runs

    @abc.abstractmethod
    def start(self, node: Node, operands: list[Value], constants: frozenset[str]) -> Step:
        """A step without results."""

    @abc.abstractmethod
    def compute(self, step: Step, inside: Rule | None = None) -> None:
        """The reference's rule. If the node has bodies, their nodes follow the rule `inside`."""

    @abc.abstractmethod
    def piece(
        self,
        nodes: Sequence[Node],
        values: Values,
        constants: Collection[str],
        outputs: Sequence[str] | None = None,
    ) -> "Subject":
        """Just these nodes, reading `values`. By default all that they write is an output."""

    @abc.abstractmethod
    def run(self, watched: Collection[str] = (), seconds: float = 0.0) -> list[dict[str, Value]]:
        """The backend's outputs, then those of repeats within `seconds` that differ in `watched`.

        Raises BackendError.
        """

    def run_apart(self, steps: Sequence[Step], seconds: float = 0.0) -> list[list[Results]]:
        """Like `run`, but each step runs on its own operands. Each run has results for each."""
        raise BackendError("it runs only the whole model")

    @abc.abstractmethod
    def evidence(self, expected: Values, got: Values | None, *, strictly: bool = False) -> Evidence:
        """What shows that this piece goes wrong: on the backend, or `strictly` as it is written."""

    @property
    def nodes(self) -> Sequence[Node]:
        return self.program.nodes

    @property
    def outputs(self) -> Sequence[str]:
        return self.program.output_names

    @cached_property
    def lacks_data(self) -> bool:
        """Whether an input is empty. A cache is so before the first token, and that is no lack."""
        empty = (n for n, x in self.given.items() if getattr(x, "size", 1) == 0)
        return any(not is_cache(x) for x in empty if x not in self.constants)

    @cached_property
    def has_empty_cache(self) -> bool:
        empty = (n for n, x in self.given.items() if getattr(x, "size", 1) == 0)
        return any(map(is_cache, empty)) and not self.lacks_data

    def replacing(self, name: str, value: Value) -> Rule:
        """The reference's rule, but one tensor gets this value."""

        def rule(step: Step) -> None:
            self.compute(step)
            if name in step.written:
                step.outputs[step.node.outputs.index(name)] = cast_like(value, step.written[name])

        return rule

    def model_of(self, node: Node) -> ErrorModel:
        return self.start(node, [], frozenset()).model

    def alone(self, step: Step) -> "Subject":
        return self.piece([step.node], step.values, step.constants)

    def bodies(self, step: Step, most: int) -> Iterator[tuple[Sequence["Subject"], int]]:
        """Each body of a control-flow node in up to `most` + 1 iterations, and how many it took."""
        return iter(())

    def levels(self) -> Iterator[tuple[str, "Subject"]]:
        """The same at each of the backend's optimisation levels, in rising order."""
        return iter(())

    def as_declared(self) -> "Subject | None":
        """The same, but its pieces keep the model's declared and dynamic shapes."""
        return None

    def contradictions(self, step: Step, sizes: dict[Any, int]) -> dict[str, str]:
        """How each result differs from its declaration. `sizes` collects the named dimensions."""
        return {}

    def undeclaring(self, names: Collection[str]) -> "Subject":
        """The same, without the declarations of these tensors."""
        return self

    def objection(self, step: Step) -> str | None:
        """Why the model's format forbids this node on these operands."""
        return None

    def advice(self, format_name: str) -> str | None:
        """How to stop the backend from computing in a narrower format."""
        return None

    @property
    def is_costly(self) -> bool:
        """Whether each run of the backend is so slow that as few as possible should be made."""
        return False

    @property
    def width(self) -> int:
        """How many pieces the backend can run at once, while the reference goes on."""
        return 0

    def cancel(self) -> None:  # noqa: B027
        """End the runs that other threads are waiting for."""

    @property
    def has_hung(self) -> bool:
        return False


@contextmanager
def explaining_failure(step: Step) -> Iterator[None]:
    try:
        yield
    except (MemoryError, ChildProcessError, LimitError):
        raise
    except Exception as error:  # whatever NumPy makes of bad shapes or indices
        step.results, step.doubt = None, f"the reference cannot compute it ({one_line(error)})"


def describe_shapes(read: Values, written: Values) -> str:
    sides = (", ".join(map(describe_value, side.values())) for side in (read, written))
    return " -> ".join(sides).strip()
