"""A model's size, figures and time, to set side by side."""

from collections.abc import Callable

from leantensor.graph.structure import Graph
from leantensor.repairer.budget import Reading
from leantensor.repairer.report.data import Measures, Trade
from leantensor.repairer.trials import Trials


def measure(
    graph: Graph, size: int, trials: Trials, held_out: Trials | None, *, is_strict: bool
) -> Measures:
    """`is_strict` takes the errors in the declared types, and otherwise they are the backend's."""
    read: Callable[[Trials, Graph], Reading] = Trials.strictly if is_strict else Trials.on_backend
    seen, unseen = read(trials, graph), read(held_out, graph) if held_out else None
    return measures_of(size, seen, unseen, trials.seconds(graph))


def measures_of(
    size: int, seen: Reading, unseen: Reading | None, seconds: float | None
) -> Measures:
    return Measures(
        size=size,
        error=seen.error,
        agreement=seen.agreement,
        cosine=seen.cosine,
        metric=seen.metric,
        kl=seen.kl,
        held_out_kl=unseen.kl if unseen else None,
        held_out_error=unseen.error if unseen else None,
        held_out_agreement=unseen.agreement if unseen else None,
        held_out_cosine=unseen.cosine if unseen else None,
        seconds=seconds,
    )


def trade_of(label: str, size: int, seen: Reading, seconds: float | None) -> Trade:
    return Trade(
        label=label,
        size=size,
        error=seen.error,
        agreement=seen.agreement,
        cosine=seen.cosine,
        kl=seen.kl,
        seconds=seconds,
    )
