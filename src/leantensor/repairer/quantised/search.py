"""Mend the breaks, take the free remedies, and then as few of the others as meet the bound."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import onnx_ir as ir

from leantensor.graph.structure import Graph
from leantensor.repairer.editor import Editor, InapplicableError
from leantensor.repairer.quantised.regions import RESTORED, Option, Stretch, Surveyor, extents_of
from leantensor.repairer.quantised.remedies import (
    FULL_SPAN,
    RECALIBRATED,
    REDUCED_SPAN,
    align_biases,
)
from leantensor.repairer.report.data import Log, Trade
from leantensor.repairer.storage import as_graph, size_of, without_functions
from leantensor.repairer.trials import MARGIN, Trials, shortest_prefix

Choice = Mapping[int, Option]  # by the region's position

_WORTHWHILE = 0.9  # A remedy must leave less than this share of the error.
_MENDED = 0.15  # the most error that a region may keep from a break
_MOST_SETS = 4
_MOST_RANKED = 400
_ASSUMED = "A recalibrated scale assumes inputs like these. It clips values a quarter larger."
_REDUCED = "a reduced range, with a scale for each channel"


def mend_regions(
    model: ir.Model, max_error: float | None, trials: Trials, log: Log, blamed: Collection[str] = ()
) -> ir.Model:
    """Without `max_error`, only breaks are mended, and what quantising costs is left.

    The nodes `blamed` count as broken whatever they compute, as an invalid one is.
    """
    graph = as_graph(model)
    has_excess = max_error is not None and trials.backend_error(graph) > max_error
    regions = _find_regions(graph, trials, blamed, with_losses=has_excess)
    if not regions:
        return model
    if model.functions and not _lie_in_main_graph(regions, model):
        model = without_functions(model)
        log.notes.append("The model's local functions were inlined, to mend the nodes inside them.")
    search = _AdjustmentSearch(model, regions, trials)
    choice = {at: _cure(x) for at, x in enumerate(regions) if x.is_broken}
    if max_error is not None and has_excess:
        search.error({}, "as given")
        if not choice or search.error(choice, "breaks mended") > MARGIN * max_error:
            choice = search.meet(choice, MARGIN * max_error)
        log.trade += search.trade(choice)
    return search.build(choice, log)


def _find_regions(
    graph: Graph, trials: Trials, blamed: Collection[str], *, with_losses: bool
) -> list[Stretch]:
    """Each as it is on the set of inputs that suits it worst."""
    regions: dict[str, Stretch] = {}
    errors: dict[str, float] = {}
    made: dict[object, Any] = {}
    extents = extents_of(trials) if any(x.op_type == "QuantizeLinear" for x in graph.nodes) else {}
    for at in range(min(len(trials.sets), _MOST_SETS)):
        if at and trials.clock.has_used(0.3):
            break
        surveyor = Surveyor(graph, trials, at, extents, made)
        suspects = surveyor.suspects(blamed, with_losses=with_losses)
        for done, (target, (name, repair, error, is_broken)) in enumerate(suspects.items()):
            trials.progress("trying remedies on each region", done, len(suspects))
            is_news = target not in regions or error > 2 * errors[target]
            if is_news and (is_broken or not trials.clock.has_used(0.6)):
                ranked = len(suspects) <= _MOST_RANKED and not trials.clock.has_used(0.4)
                regions[target] = surveyor.region(name, repair, is_broken=is_broken, ranked=ranked)
                errors[target] = error
    return [regions[x] for x in sorted(regions, key=graph.position_of)]


def _lie_in_main_graph(regions: Sequence[Stretch], model: ir.Model) -> bool:
    editor = Editor(model)
    try:
        for region in regions:
            editor.tensor(region.target)
            for name in region.sources:
                editor.tensor(name)
    except InapplicableError:
        return False
    return True


def _cure(region: Stretch) -> Option:
    """The cheapest remedy that ends the break, and else the original's nodes."""
    enough = min(_MENDED, region.options[0].error / 3)
    cures = [x for x in region.options[1:] if x.error < enough]
    return min(cures, key=lambda x: (x.tier, x.size), default=region.options[-1])


def _tier(option: Option, region: Stretch) -> int:
    """A remedy that is free for 8-bit weights may double those of 4 bits."""
    return option.tier if option.size <= 1.25 * region.options[0].size + 2**12 else 2


class _AdjustmentSearch:
    def __init__(self, model: ir.Model, regions: Sequence[Stretch], trials: Trials) -> None:
        self._model, self._regions, self._trials = model, regions, trials
        self._span = FULL_SPAN
        self._measured: dict[object, Trade] = {}

    def meet(self, cures: Choice, aim: float) -> dict[int, Option]:
        free = dict(self._free()) | dict(cures)
        free = self._reduce_if_it_saturates(free)
        if self.error(free, "free remedies") <= aim:
            return free
        steps = list(self._steps(free))

        def after(count: int) -> dict[int, Option]:
            return free | dict(steps[:count])

        def is_enough(count: int) -> bool:
            self._trials.progress(f"trying {count} further remedies", 0, 1)
            return self.error(after(count), f"free remedies and {count} more") <= aim

        count = shortest_prefix(len(steps), is_enough, self._trials.clock)
        is_enough(count)
        return after(count)

    def error(self, choice: Choice, label: str) -> float:
        key = self._key(choice)
        if key not in self._measured:
            model = self.build(choice, Log())
            error = self._trials.backend_error(as_graph(model))
            self._measured[key] = Trade(label=label, size=size_of(model), error=error)
        return self._measured[key].error

    def trade(self, chosen: Choice) -> list[Trade]:
        return [replace(x, is_chosen=key == self._key(chosen)) for key, x in self._measured.items()]

    def build(self, choice: Choice, log: Log) -> ir.Model:
        if not choice:
            return self._model
        editor = Editor(self._model)
        for at, option in sorted(choice.items()):
            region = self._regions[at]
            # An earlier edit may have taken the pattern away; the audit tells if that matters.
            with suppress(InapplicableError):
                assert option.apply
                option.apply(editor, self._span)
                is_reduced = self._span == REDUCED_SPAN and option.text.endswith("each channel")
                log.record(_REDUCED if is_reduced else option.text, region.name)
                if option.text == RECALIBRATED and _ASSUMED not in log.assumptions:
                    log.assumptions.append(_ASSUMED)
                if option.text == RESTORED or "float" in option.text:
                    log.block_list += [x for x in region.theirs if x not in log.block_list]
        align_biases(editor)
        return editor.finish()

    def _key(self, choice: Choice) -> object:
        return self._span if choice else 0, frozenset((at, x.text) for at, x in choice.items())

    def _free(self) -> Iterator[tuple[int, Option]]:
        for at, region in enumerate(self._regions):
            now = region.options[0]
            cheap = [x for x in region.options[1:] if _tier(x, region) == 0]
            best = min(cheap, key=lambda x: x.error, default=now)
            if best.error < _WORTHWHILE * now.error:
                yield at, best

    def _reduce_if_it_saturates(self, free: dict[int, Option]) -> dict[int, Option]:
        """Some processors add pairs of 8-bit products in 16 bits. Weights of 7 bits avoid that."""
        full = self.error(free, "free remedies")
        everywhere = {
            at: x
            for at, region in enumerate(self._regions)
            for x in region.options
            if x.text.endswith("each channel")
        }
        if (
            not everywhere
            or self._trials.strict_error(as_graph(self.build(free, Log()))) > full / 1.5
        ):
            return free
        self._span = REDUCED_SPAN
        if self.error(everywhere | free, "free remedies, in a reduced range") < _WORTHWHILE * full:
            return everywhere | free
        self._span = FULL_SPAN
        return free

    def _steps(self, start: Choice) -> Iterator[tuple[int, Option]]:
        """Cheap ones first; then by the error that each removes for each byte that it adds."""
        now = {at: start.get(at, x.options[0]) for at, x in enumerate(self._regions)}

        def worth(at: int, option: Option) -> float:
            removed = min(now[at].error, 1e3) ** 2 - option.error**2
            # One that adds no bytes still costs time, in proportion to the weights.
            cost = max(option.size - now[at].size, now[at].size / 8, 2**10)
            return math.pow(self._regions[at].gain, 2) * removed / cost

        for tier in (1, 2):
            while better := [
                (at, x)
                for at, region in enumerate(self._regions)
                for x in region.options[1:]
                if _tier(x, region) <= tier and x.error < _WORTHWHILE * now[at].error
            ]:
                at, now[at] = max(better, key=lambda pair: worth(*pair))
                yield at, now[at]
