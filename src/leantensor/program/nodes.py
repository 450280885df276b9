"""A model of any format, as plain nodes that read and write named tensors."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from leantensor.arrays.dtypes import Array
from leantensor.program.errors import did_you_mean
from leantensor.program.values import TensorSpec


class Place(NamedTuple):
    """Where in the user's code a node comes from, as far as that is known."""

    module: str | None = None  # "" is the model itself
    source: str | None = None  # "file:line"


@dataclass(frozen=True, slots=True, eq=False)
class Node:
    """One operator call. `inputs` and `outputs` hold "" where an optional one is omitted.

    `captured` are the outer tensors that its bodies use, in order of first use. Its operator
    takes one value for each of `operands`: `inputs`, then `captured`. `reads` is the same
    without blanks and repeats. Only the node's own format looks at `payload`. A node without
    an `op_type` is bookkeeping, which no report shows.
    """

    name: str
    op_type: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    captured: tuple[str, ...] = ()
    domain: str = ""
    place: Place = Place()  # noqa: RUF009  immutable
    payload: Any = field(default=None, repr=False)
    reads: tuple[str, ...] = field(init=False)
    writes: tuple[str, ...] = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "reads", distinct(self.operands))
        object.__setattr__(self, "writes", tuple(filter(None, self.outputs)))

    @property
    def operands(self) -> tuple[str, ...]:
        return self.inputs + self.captured


@dataclass(frozen=True, eq=False)
class Program:
    """Nodes in an order in which they can run.

    `inputs` are required. `optional_inputs` have a default in `weights`.
    """

    nodes: tuple[Node, ...] = field(default=(), repr=False)
    inputs: tuple[TensorSpec, ...] = ()
    outputs: tuple[TensorSpec, ...] = ()
    weights: Mapping[str, Array] = field(default_factory=dict, repr=False)
    optional_inputs: tuple[TensorSpec, ...] = field(default=(), repr=False)

    @staticmethod
    def of_piece(nodes: Sequence[Node], outputs: Sequence[str] | None) -> "Program":
        """What they read from outside is an input. By default all that they write is an output."""
        written = distinct(name for node in nodes for name in node.writes)
        read = dict.fromkeys(name for node in nodes for name in node.reads).keys() - written
        ends = sorted(read), written if outputs is None else outputs
        return Program(tuple(nodes), *(tuple(map(TensorSpec, x)) for x in ends))  # type: ignore[arg-type]

    @cached_property
    def output_names(self) -> tuple[str, ...]:
        return tuple(spec.name for spec in self.outputs)

    @cached_property
    def positions(self) -> Mapping[Node, int]:
        return {node: at for at, node in enumerate(self.nodes)}

    @cached_property
    def writers(self) -> Mapping[str, Node]:
        return {name: node for node in self.nodes for name in node.writes}

    @cached_property
    def readers(self) -> Mapping[str, Sequence[Node]]:
        """Any name may be looked up."""
        found = defaultdict[str, list[Node]](list)
        for node in self.nodes:
            for name in node.reads:
                found[name].append(node)
        return found

    def position_of(self, name: str) -> int:
        """That of the node which writes a tensor; -1 for an input or a weight."""
        return self.positions[self.writers[name]] if name in self.writers else -1

    def upstream(self, names: Iterable[str], given: Container[str] = ()) -> list[Node]:
        """The nodes that it takes to compute these tensors from those `given`, in running order."""
        found, pending = set[Node](), list(names)
        while pending:
            node = self.writers.get(pending.pop())
            if node and node not in found:
                found.add(node)
                pending += [name for name in node.reads if name not in given]
        return sorted(found, key=self.positions.__getitem__)

    def downstream(self, starts: Container[str]) -> set[str]:
        """The tensors that depend on the nodes of these names."""
        reached: set[str] = set()
        for node in self.nodes:
            if node.name in starts or not reached.isdisjoint(node.reads):
                reached.update(node.writes)
        return reached

    def select_outputs(self, outputs: Sequence[str] | None) -> tuple[str, ...]:
        """The requested tensor names, checked and without repeats; by default the graph's own."""
        if outputs is None:
            return distinct(self.output_names)
        if isinstance(outputs, str):
            raise TypeError(f"outputs must be a list of names, such as [{outputs!r}]")
        known = {spec.name for spec in self.inputs}
        known.update(self.weights, self.output_names, self.writers)
        for name in outputs:
            if name not in known:
                raise ValueError(f"the model has no tensor {name!r}{did_you_mean(name, known)}")
        if len(outputs) == 0:
            raise ValueError("outputs must name at least one tensor")
        return distinct(outputs)


def distinct(names: Iterable[str]) -> tuple[str, ...]:
    """Without blanks and repeats."""
    return tuple(dict.fromkeys(filter(None, names)))
