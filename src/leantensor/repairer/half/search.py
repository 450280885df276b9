"""Keep in float32 what has to stay, and then as little more as meets the bound."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cache, lru_cache

import onnx_ir as ir

from leantensor.arrays.dtypes import DType, kind_of
from leantensor.auditor.minimise import minimise
from leantensor.graph.structure import Graph
from leantensor.repairer.half.conversion import Narrower, widened
from leantensor.repairer.half.harms import harm_of_each
from leantensor.repairer.half.masks import with_masks_clamped
from leantensor.repairer.half.planner import BETWEEN, HEADROOM, Planner, mask_value
from leantensor.repairer.half.survey import Ranges, survey_of
from leantensor.repairer.measures import trade_of
from leantensor.repairer.report.data import Log, Trade
from leantensor.repairer.storage import as_graph, size_of
from leantensor.repairer.trials import MARGIN, Trials, shortest_prefix

_SENSITIVE = "its rounding moves the outputs too far"
_NODE_BYTES = 2**14  # what keeping a node counts for, beside its weights
_MOST_MINIMISED = 24


def to_half(
    model: ir.Model,
    dtype: DType,
    max_error: float,
    trials: Trials,
    log: Log,
    narrow_ends: Collection[str] = (),
    already: Collection[str] = (),
) -> ir.Model:
    """Narrow a float32 model. The nodes `already` stay as they are, without a word."""
    trials.progress("measuring ranges", 0, 1)
    model, graph, planner, least_error = _clamp_and_plan(model, dtype, max_error, trials, log)
    narrower = Narrower(model, dtype, narrow_ends, trials.sets[0].keys())
    wide_outputs = set(graph.output_names).difference(narrow_ends)
    needed = planner.needed()
    base = {*needed, *(x for x in already if x in planner.nodes)}
    measured: dict[frozenset[str], tuple[float, Trade]] = {}

    @lru_cache(1)
    def build(more: frozenset[str]) -> ir.Model:
        kept = planner.spans({*base, *more}, wide_outputs)
        return narrower({name: x for name, x in planner.slots.items() if name not in kept})

    def error(more: Collection[str]) -> float:
        if frozenset(more) not in measured:
            trials.progress(f"trying {len(base) + len(more)} nodes in float32", 0, 1)
            candidate = build(frozenset(more))
            seen = trials.strictly(runnable := as_graph(candidate))
            label = f"{len(base) + len(more)} nodes in float32"
            is_final = not more and seen.loss <= aim  # The result is timed in the end.
            seconds = None if is_final else trials.seconds(runnable)
            measured[frozenset(more)] = (
                seen.loss,
                trade_of(label, size_of(candidate), seen, seconds),
            )
        return measured[frozenset(more)][0]

    aim = least_error + MARGIN * (max_error - least_error)
    more: Sequence[str] = []
    if error(more) > aim and least_error <= max_error:
        free = [name for name in planner.slots if name not in base]
        harms = harm_of_each(
            graph, free, dtype, aim / 2, trials, _worst_set(build(frozenset()), trials)
        )
        free.sort(key=lambda x: -harms[x] / (_NODE_BYTES + planner.bytes_to_keep(x)))
        more = _fewest(free, lambda some: error(some) <= aim, trials)
    elif least_error > max_error:
        how = f"the error is {least_error:.2g}" if trials.budget.is_plain else "a limit is missed"
        log.remaining.append(f"Even with every node in float32, {how}.")

    error(more)
    log.assumptions.append(
        f"Later inputs are assumed to give no tensor values over {HEADROOM} times the largest that "
        "these did. Larger ones may overflow, or outweigh a clamped mask."
    )
    log.trade += [replace(x, is_chosen=key == set(more)) for key, (_, x) in measured.items()]
    kept = planner.spans({*base, *more}, wide_outputs)
    reasons = dict.fromkeys(more, _SENSITIVE) | needed
    for name, seen in planner.nodes.items():
        # A Cast that stays is a Cast to float32, which the edge of a span needs anyway.
        if name in kept and seen.is_plain and (name in reasons or seen.node.op_type != "Cast"):
            log.block_list.append(name)
            if name not in already:
                log.record(f"kept in float32: {reasons.get(name, BETWEEN)}", name)
    return build(frozenset(more))


def mend_half(
    model: ir.Model,
    original: ir.Model | None,
    max_error: float,
    trials: Trials,
    log: Log,
    mend_wide: Callable[[ir.Model], ir.Model],
) -> ir.Model:
    """Widen a half-precision model, mend what is still wrong with it, and narrow it again."""
    survey = Ranges()
    survey.observe(trials.subject(as_graph(model), 0), {})
    types = [x for seen in survey.nodes.values() for x in seen.outputs if _is_half(x)]
    if not types or types[0] is None:
        return model
    casts = {
        name
        for name, x in survey.nodes.items()
        if x.node.op_type == "Cast"
        and any(map(_is_half, x.inputs + x.outputs))
        and (x.reads or x.writes)
    }
    wide, ends = widened(model, original, casts)
    already = {
        n for n, x in survey.nodes.items() if n not in survey.halves and (x.reads or x.writes)
    }
    return to_half(mend_wide(wide), types[0], max_error, trials, log, ends, already)


def in_float32(model: ir.Model, dtype: DType) -> Graph:
    """What stands in for the original of a half-precision model, when there is none."""
    return as_graph(with_masks_clamped(widened(model, None, ())[0], dtype)[0])


def _is_half(dtype: DType | None) -> bool:
    return dtype is not None and kind_of(dtype) == "float" and dtype.itemsize == 2


def _clamp_and_plan(
    model: ir.Model, dtype: DType, max_error: float, trials: Trials, log: Log
) -> tuple[ir.Model, Graph, Planner, float]:
    """Clamp those constants whose size does not matter. Also gives the error in float32."""

    def attempt(skipped: Collection[str]) -> tuple[ir.Model, Graph, Planner, float, list[str]]:
        clamped, names = with_masks_clamped(model, dtype, skipped)
        survey, error = survey_of(graph := as_graph(clamped), trials)
        return clamped, graph, Planner(survey, graph.opsets, dtype), error, names

    @cache
    def unclamped_error() -> float:
        return trials.strictly(as_graph(model)).loss

    def does_harm(error: float) -> bool:
        return error > max_error / 100 and error > max_error / 100 + unclamped_error()

    def alone(name: str) -> float:
        others = [x for x in names if x != name]
        return trials.strictly(as_graph(with_masks_clamped(model, dtype, others)[0])).loss

    clamped, graph, planner, error, names = attempt(())
    everything = names
    if names and does_harm(error):
        clamped, graph, planner, error, names = attempt([x for x in names if does_harm(alone(x))])
    if names and (does_harm(error) or planner.masks_are_outweighed()):
        clamped, graph, planner, error, names = attempt(everything)
    if names:
        readers = (x.name for x in graph.nodes if not set(names).isdisjoint(x.reads))
        log.record(f"its mask clamped to ±{mask_value(dtype):.5g}", *readers)
    return clamped, graph, planner, error


def _worst_set(model: ir.Model, trials: Trials) -> int:
    if len(trials.sets) == 1:
        return 0
    graph = as_graph(model)
    return max(range(len(trials.sets)), key=lambda at: trials.only(at).strictly(graph).error)


def _fewest(
    ranked: Sequence[str], is_enough: Callable[[Sequence[str]], bool], trials: Trials
) -> Sequence[str]:
    clock = trials.clock
    chosen = ranked[: shortest_prefix(len(ranked), lambda count: is_enough(ranked[:count]), clock)]
    if len(chosen) > _MOST_MINIMISED:
        return chosen
    return minimise(chosen, lambda some: not clock.has_used(0.7) and is_enough(some))
