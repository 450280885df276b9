"""The one loop that runs nodes. What running a node means is up to the caller's rule."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

from leantensor.program.errors import BackendError, LimitError, one_line
from leantensor.program.nodes import Node
from leantensor.program.operator import Operator
from leantensor.program.values import Value, describe_value

# From a node and the values of its operands, to one value for each of its outputs.
Rule: TypeAlias = Callable[[Node, list[Value]], Sequence[Value]]


class Interpreter:
    """Keeps only the live tensors, and at the end the outputs. Runs share no state."""

    def __init__(self, nodes: Sequence[Node], outputs: Sequence[str]) -> None:
        self._outputs = outputs
        self._schedule = list(zip(nodes, last_uses(nodes, outputs), strict=True))

    def run(self, given: Mapping[str, Value], rule: Rule) -> list[Value]:
        live = dict(given)
        for _ in self.stepping(live, rule):
            pass
        return [live[name] for name in self._outputs]

    def stepping(self, live: dict[str, Value], rule: Rule) -> Iterator[Node]:
        """Pause after each node. `live` starts with the inputs and weights."""
        for node, dead in self._schedule:
            live[""] = None  # an operand that is left out
            live.update(
                zip(node.outputs, rule(node, [live[x] for x in node.operands]), strict=True)
            )
            del live[""]
            for name in dead:
                del live[name]
            yield node


def last_uses(nodes: Sequence[Node], keep: Iterable[str] = ()) -> list[tuple[str, ...]]:
    """For each node, the tensors that no later node reads, except those to `keep`."""
    seen = set(keep)
    dead = []
    for node in reversed(nodes):
        names = tuple(name for name in node.reads + node.writes if name not in seen)
        seen.update(names)
        dead.append(names)
    return dead[::-1]


def run_node(node: Node, operator: Operator, operands: list[Value], exact: bool) -> list[Value]:
    """The node's results, or a BackendError that names it."""
    try:
        results = operator.run_exact(operands) if exact else operator.run(operands)
        if len(results) != len(node.outputs):
            raise ValueError(f"it gives {len(results)} outputs, not {len(node.outputs)}")
    except LimitError:
        raise
    except Exception as error:
        given = ", ".join(map(describe_value, operands)) or "no inputs"
        raise BackendError(
            f"node {node.name!r} ({node.op_type}) failed on {given}: {one_line(error)}"
        ) from error
    return results
