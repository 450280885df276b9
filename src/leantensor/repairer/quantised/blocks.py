"""Pair block-quantised weights with the original's by their values, which needs no run."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from leantensor.arrays.dtypes import FLOAT32, FLOAT64, Array
from leantensor.auditor.numerics.deviation import furthest, is_float
from leantensor.auditor.walk import Walk
from leantensor.backends.runner import Runner
from leantensor.graph.executor import bind_node
from leantensor.graph.pieces import cut
from leantensor.graph.structure import Graph
from leantensor.program.errors import BackendError
from leantensor.program.nodes import Node
from leantensor.repairer.editor import Editor, InapplicableError, operand
from leantensor.repairer.quantised.remedies import FULL_SPAN, Spot, reblock
from leantensor.repairer.storage import as_graph
from leantensor.repairer.trials import Trials

_MOST_SETS, _FEWEST_ROWS, _FLOOR = 8, 16, 0.5
_SAMPLE = 64  # of the start of each row
_MOST_ERROR = 0.5  # Unrelated rows are off by 1.4, and two bits by about 0.4.


class Rounded(NamedTuple):
    model: ir.Model
    nodes: list[str]


class Rows:
    """All rows of some matrices that have one length."""

    def __init__(self, matrices: Iterable[Array], length: int) -> None:
        self._matrices = [x for x in matrices if x.shape[1] == length]
        self._starts = np.cumsum([0, *map(len, self._matrices)])

    def like(self, heads: Array) -> Array | None:
        """The rows that start so. Exporters join matrices, and split them."""
        parts, done = list[Array](), 0
        while done < len(heads) and self._matrices:
            # The longest row stands for those after it, since a row of zeros is like any other.
            lead = done + int(np.square(heads[done : done + 8]).sum(1).argmax())
            gaps = self._squares - 2 * (self._heads @ heads[lead])
            row = max(int(gaps.argmin()) - (lead - done), 0)
            at = int(np.searchsorted(self._starts, row, "right")) - 1
            parts.append(self._matrices[at][row - self._starts[at] :][: len(heads) - done])
            ours, done = heads[done : done + len(parts[-1])], done + len(parts[-1])
            if not furthest(ours, parts[-1][:, :_SAMPLE]).error < _MOST_ERROR:
                return None
        return None if not parts else parts[0] if len(parts) == 1 else np.concatenate(parts)

    @cached_property
    def _heads(self) -> Array:
        return np.concatenate([x[:, :_SAMPLE].astype(FLOAT32) for x in self._matrices])

    @cached_property
    def _squares(self) -> Array:
        return np.asarray(np.einsum("ij,ij->i", self._heads, self._heads))


def originals_of(graph: Graph, weights: Iterable[Array]) -> Iterator[tuple[Node, Array]]:
    """Each MatMulNBits whose weight is among these, with that weight as [K, N]."""
    matrices = [y for x in weights if is_float(x) and x.ndim == 2 for y in (x, x.T)]
    tables: dict[int, Rows] = {}
    for node in (x for x in graph.nodes if x.op_type == "MatMulNBits"):
        if not all(x in graph.weights for x in node.inputs[1:5] if x):
            continue
        operator, stored = bind_node(graph, node), [graph.weights.get(x) for x in node.inputs[1:5]]
        depth, scales = operator.attributes["K"], graph.weights[node.inputs[2]]
        picks = np.eye(min(_SAMPLE, depth), depth, dtype=scales.dtype)
        heads = operator.run([picks, *stored])[0].T.astype(FLOAT32)
        if (found := tables.setdefault(depth, Rows(matrices, depth)).like(heads)) is not None:
            yield node, found.T


def rounded_afresh(model: ir.Model, trials: Trials) -> Rounded | None:
    """With the best scale and zero point for each block. None if the model has no blocks."""
    graph, editor, names = as_graph(model), Editor(model), []
    count = sum(x.op_type == "MatMulNBits" for x in graph.nodes)
    importances = _importances(graph, trials) if count else {}
    for done, (node, weight) in enumerate(originals_of(graph, trials.right.weights.values())):
        trials.progress("rounding the weights afresh", done, count)
        if trials.clock.has_used(0.6):
            break
        with suppress(InapplicableError, KeyError):  # A node of a function has another name.
            spot = Spot([node.name], node.outputs[0], None, weight, False, None)
            reblock(None, None, importances.get(node.name))(spot, editor, FULL_SPAN)
            names.append(node.name)
    return Rounded(editor.finish(), names) if names else None


def _importances(graph: Graph, trials: Trials) -> dict[str, Array]:
    """The mean square of each column that a product reads. Other inputs may use the others."""
    sums, rows = dict[str, Array](), Counter[str]()
    for at in range(min(len(trials.sets), _MOST_SETS)):
        if trials.clock.has_used(0.2):
            break
        for step in (x for x in Walk(trials.subject(graph, at)) if x.node.op_type == "MatMulNBits"):
            if step.results and step.operands[0].size:
                x = step.operands[0].reshape(-1, step.operands[0].shape[-1]).astype(FLOAT64)
                sums[step.node.name] = sums.get(step.node.name, 0) + np.einsum("ij,ij->j", x, x)
                rows[step.node.name] += len(x)
    known = {n: x for n, x in sums.items() if rows[n] >= _FEWEST_ROWS and 0 < x.mean() < np.inf}
    return {n: (x + _FLOOR * np.median(x)) / x.mean() + 1e-6 for n, x in known.items()}


def with_weights_of(model: ir.Model, weights: Sequence[Array]) -> ir.Model:
    """In float, wherever a block-quantised weight is among these."""
    graph, editor = as_graph(model), Editor(model)
    for node, weight in originals_of(graph, weights):
        old, dtype = editor.nodes[node.name], graph.weights[node.inputs[2]].dtype
        build = editor.before(old)
        matrix = editor.weight(f"{node.name}/weight", np.ascontiguousarray(weight, dtype))
        result = build("MatMul", old.inputs[0], matrix)
        bias = operand(old, 5)
        build.replace(old.outputs[0], result if bias is None else build("Add", result, bias))
    for node in (x for x in graph.nodes if x.op_type == "GatherBlockQuantized"):
        for table in _tables_like(graph, node, weights):
            old, build = editor.nodes[node.name], editor.before(editor.nodes[node.name])
            rows = build("Gather", editor.weight(f"{node.name}/table", table), old.inputs[1])
            build.replace(old.outputs[0], rows)
    return editor.finish()


def _tables_like(graph: Graph, node: Node, weights: Sequence[Array]) -> list[Array]:
    """The one whose first rows are nearest to those that it looks up, if that is near."""
    picks = {node.inputs[1]: np.arange(2)}
    piece = cut(graph, graph.upstream(node.writes, picks), picks, node.writes)
    with suppress(BackendError, ValueError):
        rows = Runner("numpy").run(piece, picks)[node.outputs[0]]
        errors = [furthest(rows, x[:2]).error for x in weights]
        if min(errors, default=1) < _MOST_ERROR:
            return [weights[int(np.argmin(errors))].astype(rows.dtype, copy=False)]
    return []
