"""Backends with faults of the test's choosing, as plain functions."""

import numpy as np
import onnx

import leantensor as lt
from leantensor.graph.executor import bind_node
from leantensor.graph.loader import load_graph


def editing(edit):
    """It runs the model that `edit(proto)` leaves, in place of the one that it is given."""

    def backend(path, feeds):
        proto = onnx.load(path)
        edit(proto)
        return lt.GraphModel(proto).execute(feeds)

    return backend


def computing(compute):
    """Each node gives `compute(node, operands, run)`, where `run(operands)` is a right kernel."""

    def backend(path, feeds):
        graph = load_graph(path)
        live = {**graph.weights, **feeds}
        for each in graph.nodes:
            operands = [live[name] if name else None for name in each.operands]
            results = compute(each, operands, bind_node(graph, each).run)
            live.update(zip(each.outputs, results, strict=True))
        return {name: live[name] for name in graph.output_names}

    return backend


def replacing(op_type, compute):
    """Nodes of this operator give `compute(operands, right results)`."""

    def kernel(node, operands, run):
        results = run(operands)
        return compute(operands, results) if node.op_type == op_type else results

    return computing(kernel)


def wrapping(before, after, only=None):
    """It passes the float32 inputs and outputs of each node, or `only` some, through edits."""

    def edited(edit, node, values):
        if only and node.op_type not in only:
            return values
        return [np.asarray(edit(x)) if getattr(x, "dtype", 0) == np.float32 else x for x in values]

    return computing(lambda node, xs, run: edited(after, node, run(edited(before, node, xs))))


def change(op_type, into):
    def edit(proto):
        for each in proto.graph.node:
            each.op_type = into if each.op_type == op_type else each.op_type

    return edit


def fuses(first, second, into, only=""):
    """An edit that miscomputes `second` after `first`, unless the tensor between is exposed."""

    def edit(proto):
        exposed = {output.name for output in proto.graph.output}
        hidden = {x.output[0] for x in proto.graph.node if x.op_type == first} - exposed
        for each in proto.graph.node:
            if each.op_type == second and each.input[0] in hidden and only in each.output[0]:
                each.op_type = into

    return edit


def blamed(report):
    """The culprits, once the verdict is known to go with them."""
    assert (report.verdict == "faulty") == bool(report.culprits)
    return sorted((culprit.kind, *culprit.nodes) for culprit in report.culprits)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(np.float32)
