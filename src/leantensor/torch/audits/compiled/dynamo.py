"""Find where Dynamo's graphs part from the eager run."""

from dataclasses import replace
from functools import partial
from typing import Any

from torch import fx

from leantensor.auditor.checks.original import Counterpart, align_with
from leantensor.auditor.findings import Fault, Progress, culprit_of
from leantensor.auditor.numerics.deviation import Deviation
from leantensor.program.nodes import Node
from leantensor.torch.audits.compiled import graphs
from leantensor.torch.audits.compiled.compiler import DYNAMO, Captured, Compiler, compiling_afresh
from leantensor.torch.audits.eager.invocation import Recording
from leantensor.torch.audits.eager.tape import Tape


def blame_dynamo(
    eager: Recording, compiler: Compiler, wrong: dict[str, Deviation], progress: Progress
) -> Fault:
    """The graphs' own operations are recorded, and are a copy of the eager run like any other."""
    call, names = eager.invocation, dict[Node, str]()
    tape, locator = Tape(call.state), call.state.locator

    def record(graph: Captured, node: fx.Node, _: Any, run: Any) -> Any:
        start, tape.locate = (
            len(tape.nodes),
            partial(graphs.place_of, node, graph.owners[-1], locator),
        )
        with tape:
            result = run(node)
        names.update(dict.fromkeys(tape.nodes[start:], graphs.name_of(graph, node)))
        return result

    def lower(graph: Captured, _: object) -> Any:
        return graphs.Observing(graph, partial(record, graph)).run

    with compiling_afresh():
        traced = Recording(
            call, tape, call.run(compiler.compile(call.target, [], locator, lower), tape)
        )
    inputs = {name: eager.tape.inputs[path] for path, name in tape.inputs.items()}
    original = Counterpart(eager.subject(), inputs, {x: x for x in wrong if x in traced.results})
    breaks = align_with(traced.subject(), original, progress).breaks.values()
    node, text = Node("compile", "Python", (), ()), "Python's own part of the run differs"
    for found in [x.broken for x in breaks if x.broken and x.broken.nodes][:1]:
        node, text = found.nodes[0], found.culprit("compile").message
        place = found.their_place if found.theirs else node.place
        node = replace(node, name=names.get(node, node.name), place=place)
    name = max(wrong, key=lambda x: wrong[x].error)
    message = f"the fault enters in {DYNAMO}: {text}; {name} {wrong[name].describe()}"
    fields = {"shapes": "", "error": wrong[name].error, "message": message}
    return Fault(culprit_of([node], "compile", "wrong_result", **fields), None)
