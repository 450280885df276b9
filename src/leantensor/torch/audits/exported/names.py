"""The names of an export's inputs and outputs."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from leantensor.auditor.findings import Fault, culprit_of
from leantensor.auditor.numerics.limits import NEGLIGIBLE_ERROR
from leantensor.graph.structure import Graph
from leantensor.program.nodes import Node
from leantensor.torch.audits.eager.invocation import Recording


class InputSwap(NamedTuple):
    paths: dict[str, str]  # the argument that each input really stands for
    fault: Fault


def keyed_names(run: Recording) -> list[str] | None:
    """The keys of the module's result, if each tensor in it has one that no argument has."""
    names = [x.removeprefix("output.") for x in run.results if x.startswith("output")]
    taken = {*run.invocation.named(), *run.tape.given}
    is_keyed = all(x != "output" and not x[0].isdigit() and x not in taken for x in names)
    return names if is_keyed else None


def find_swap(
    graph: Graph,
    by_name: Mapping[str, str],
    orders: Iterable[Iterable[str]],
    error: Callable[[Mapping[str, str]], float],
) -> InputSwap | None:
    """Exporters hand out `input_names` by position, whatever the arguments are called."""
    ours = [x.name for x in graph.inputs]
    for order in orders:
        paths = dict(zip(ours, (x for x in order if x in by_name.values()), strict=False))
        wrong = [x for x in paths if paths[x] != by_name[x]]
        if len(paths) < len(ours) or not wrong:
            continue
        if (before := error(by_name)) > NEGLIGIBLE_ERROR and error(paths) < min(before / 10, 0.1):
            text = " and ".join(f"the input {x!r} is used as {paths[x]}" for x in wrong)
            nodes = [Node(x, "input", (), ()) for x in wrong]
            fields = {"shapes": "", "error": before, "message": f"the names are swapped: {text}"}
            culprit = culprit_of(nodes, "export", "swapped_inputs", **fields)
            return InputSwap(paths, Fault(culprit, None, is_ours=False))
    return None
