"""Mend the breaks, take the remedies that cost nothing, and then as few others as are enough."""

import math
import statistics
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Any

import onnx_ir as ir

from leantensor.graph.structure import Graph
from leantensor.program.plain_text import count_of
from leantensor.repairer.editor import Editor, InapplicableError
from leantensor.repairer.measures import trade_of
from leantensor.repairer.quantised.blocks import rounded_afresh
from leantensor.repairer.quantised.regions import (
    IN_FLOAT,
    RESTORED,
    Option,
    Stretch,
    Surveyor,
    extents_of,
)
from leantensor.repairer.quantised.remedies import (
    BLOCK_SCALES,
    FULL_SPAN,
    RECALIBRATED,
    REDUCED_SPAN,
    align_biases,
    unsigned_activations,
)
from leantensor.repairer.report.data import Log, Trade
from leantensor.repairer.storage import as_graph, size_of, without_functions
from leantensor.repairer.trials import MARGIN, Trials, shortest_prefix

Choice = Mapping[int, Option]  # by the region's position
Steps = list[tuple[int, Option]]

_WORTHWHILE = 0.9  # A remedy must leave less than this share of the error.
_MENDED = 0.15  # the most error that a region may keep from a break
_MOST_SETS = 4
_MOST_RANKED = 400
_ASSUMED = "A recalibrated scale assumes inputs like these. It clips values a quarter larger."
_UNSIGNED = "unsigned activations, which run faster"
_RESCALED = "better scales"
_REDUCED = "a reduced range, with a scale for each channel"


def mend_regions(
    model: ir.Model,
    max_error: float | None,
    trials: Trials,
    log: Log,
    blamed: Collection[str] = (),
    prefer: str = "size",
) -> ir.Model:
    """Without `max_error`, only breaks are mended, and what quantising costs is left.

    The nodes `blamed` count as broken whatever they compute, as an invalid one is.
    """
    points = _Points(trials)
    has_excess = max_error is not None and points.loss("given", model, "as given") > max_error
    start, seconds = "given", points.trades["given"].seconds if points.trades else None
    if prefer == "speed" and seconds and (names := unsigned_activations(editor := Editor(model))):
        loss = points.loss("unsigned", unsigned := editor.finish(), _UNSIGNED)
        is_faster = (points.trades["unsigned"].seconds or seconds) < _WORTHWHILE * seconds
        # A processor on which they saturate is given a reduced range below.
        if is_faster and (has_excess or loss <= MARGIN * (max_error or 0)) and loss < math.inf:
            model, start = unsigned, "unsigned"
            log.record(_UNSIGNED, *names)
    # The blocks are fitted to this very text, so that it flatters them.
    aim = (max_error or 0) * (MARGIN**2 if trials.budget.logits else MARGIN)
    if max_error is not None and has_excess and (better := rounded_afresh(model, trials)):
        if points.loss("afresh", better.model, BLOCK_SCALES) < points.losses[start]:
            model, start = better.model, "afresh"
            log.record(BLOCK_SCALES, *better.nodes)
        if points.losses[start] <= aim or trials.clock.has_used(0.4):
            log.trade += points.trade(start)
            return model
    graph = as_graph(model)
    regions = _find_regions(graph, trials, blamed, with_losses=has_excess)
    if not regions:
        log.trade += points.trade(start) * (len(points.trades) > 1 or has_excess)
        return model
    if model.functions and not _lie_in_main_graph(regions, model):
        model = without_functions(model)
        log.notes.append("The model's local functions were inlined, to mend the nodes inside them.")
    search = _AdjustmentSearch(model, regions, points, start, prefer)
    choice = {at: _cure(x) for at, x in enumerate(regions) if x.is_broken}
    if max_error is not None and has_excess:
        if not choice or search.error(choice, "breaks mended") > aim:
            choice = search.meet(choice, aim)
        log.trade += points.trade(search.key(choice))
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
        # A text has many tokens, and the audit of the result finds a break that the first hides.
        if at and ((with_losses and trials.budget.logits) or trials.clock.has_used(0.3)):
            break
        surveyor = Surveyor(graph, trials, at, extents, made)
        suspects = surveyor.suspects(blamed, with_losses=with_losses)
        for done, (target, (name, repair, error, is_broken)) in enumerate(suspects.items()):
            trials.progress("trying remedies on each layer", done, len(suspects))
            is_news = target not in regions or error > 2 * errors[target]
            if is_news and (is_broken or not trials.clock.has_used(0.6)):
                regions[target] = surveyor.region(name, repair, is_broken=is_broken)
                errors[target] = error
        _rank([x for x in regions.values() if x.effect], trials)
    return [regions[x] for x in sorted(regions, key=graph.position_of)]


def _rank(regions: Sequence[Stretch], trials: Trials) -> None:
    """Each gain costs a run of the model. One that there is no time for is taken to be typical."""
    gains = {}
    worst = sorted(regions, key=lambda x: -x.options[0].error)[:_MOST_RANKED]
    # In running order, the nodes before a region are not run again.
    chosen = set(map(id, worst))
    for done, x in enumerate(
        worst if trials.clock.limit else [x for x in regions if id(x) in chosen]
    ):
        if x.effect and not trials.clock.has_used(0.5):
            trials.progress("ranking the layers", done, len(regions))
            gains[x.target] = x.effect() / x.options[0].error
    typical = statistics.median(gains.values()) if gains else 1.0
    for x in regions:
        x.gain, x.effect = gains.get(x.target, typical), None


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


class _Points:
    """The models that have been measured on the backend."""

    def __init__(self, trials: Trials) -> None:
        self.trials = trials
        self.losses: dict[object, float] = {}
        self.trades: dict[object, Trade] = {}

    def loss(self, key: object, model: ir.Model, label: str) -> float:
        seen = self.trials.on_backend(graph := as_graph(model))
        self.trades[key] = trade_of(label, size_of(model), seen, self.trials.seconds(graph))
        return self.losses.setdefault(key, seen.loss)

    def trade(self, chosen: object) -> list[Trade]:
        return [replace(x, is_chosen=key == chosen) for key, x in self.trades.items()]


class _AdjustmentSearch:
    def __init__(
        self, model: ir.Model, regions: Sequence[Stretch], points: _Points, start: str, prefer: str
    ) -> None:
        self._model, self._regions, self._trials = model, regions, points.trials
        self._points, self._start, self._wants_speed = points, start, prefer == "speed"
        self._span = FULL_SPAN

    def meet(self, cures: Choice, aim: float) -> dict[int, Option]:
        free = self._reduce_if_it_saturates(dict(self._free()) | dict(cures))
        if self.error(free, _RESCALED) <= aim:
            return free
        steps, tried = list(self._steps(free)), [free]

        def is_enough(some: Steps, count: int) -> bool:
            self._trials.progress(f"trying {count} further remedies", 0, 1)
            tried.append(choice := self._kept_fused(free | dict(some[:count])))
            return (
                self.error(choice, f"{_RESCALED}, and {count_of(count, 'costlier change')}") <= aim
            )

        clock, trades = self._trials.clock, self._points.trades
        count = shortest_prefix(len(steps), partial(is_enough, steps), clock)
        if not is_enough(steps, count) and not self._wants_speed:
            return tried[-1]
        if self._wants_speed:
            passing = [x for x in tried if self.error(x, "") <= aim] or tried[-1:]
            return min(passing[::-1], key=lambda x: trades[self.key(x)].seconds or 0)
        best, taken = tried[-1], steps[: max(count - 1, 0)]
        others = self._in_place_of(steps, count - 1) if count else []
        if others and not clock.has_used(0.6) and is_enough(both := taken + others, len(both)):
            more = shortest_prefix(len(others), lambda n: is_enough(both, len(taken) + n), clock)
            is_enough(both, len(taken) + more)
            return min(best, tried[-1], key=lambda x: trades[self.key(x)].size)
        return best

    def _in_place_of(self, steps: Steps, last: int) -> Steps:
        """If the step that was enough is a leap, the later ones that cost less than it together."""
        costs = [x.size - self._regions[at].options[0].size for at, x in steps]
        at, option = steps[last]
        if _tier(option, self._regions[at]) < 2 or costs[last] < sum(costs[:last]) / 2:
            return []
        totals = accumulate(max(x, 0) for x in costs[last + 1 :])
        return [
            x for x, total in zip(steps[last + 1 :], totals, strict=True) if total < costs[last]
        ]

    def error(self, choice: Choice, label: str) -> float:
        if (key := self.key(choice)) not in self._points.losses:
            self._points.loss(key, self.build(choice, Log()), label)
        return self._points.losses[key]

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

    def key(self, choice: Choice) -> object:
        texts = frozenset((at, x.text) for at, x in choice.items())
        return (self._span, texts) if choice else self._start

    def _kept_fused(self, choice: dict[int, Option]) -> dict[int, Option]:
        """Without levels on both sides, a product runs in float and unpacks its weights too."""
        regions = self._regions
        bare = [
            regions[at] for at, x in choice.items() if x.text == RESTORED and regions[at].is_rounded
        ]
        ends = {x.target for x in bare}, {x for each in bare if not each.work for x in each.sources}
        for at, x in enumerate(regions if self._wants_speed else ()):
            is_cut = not ends[0].isdisjoint(x.sources) or (x.target in ends[1] and not x.is_rounded)
            if x.work and is_cut and choice.get(at) is not x.options[-1]:
                choice[at] = next((y for y in x.options if y.text == IN_FLOAT), x.options[-1])
        return choice

    def _free(self) -> Iterator[tuple[int, Option]]:
        for at, region in enumerate(self._regions):
            now = region.options[0]
            cheap = [x for x in region.options[1:] if _tier(x, region) == 0]
            best = min(cheap, key=lambda x: x.error, default=now)
            if best.error < _WORTHWHILE * now.error:
                yield at, best

    def _reduce_if_it_saturates(self, free: dict[int, Option]) -> dict[int, Option]:
        """Some processors add pairs of 8-bit products in 16 bits. Weights of 7 bits avoid that."""
        full = self.error(free, _RESCALED)
        everywhere = {
            at: x
            for at, region in enumerate(self._regions)
            for x in region.options
            if x.text.endswith("each channel")
        }
        if not everywhere or self._does_not_saturate(as_graph(self.build(free, Log()))):
            return free
        self._span = REDUCED_SPAN
        if self.error(everywhere | free, f"{_RESCALED}, in a reduced range") < _WORTHWHILE * full:
            return everywhere | free
        self._span = FULL_SPAN
        return free

    def _does_not_saturate(self, graph: Graph) -> bool:
        some = self._trials.only(*range(min(len(self._trials.sets), _MOST_SETS)))
        return some.strictly(graph).error > some.on_backend(graph).error / 1.5

    def _steps(self, start: Choice) -> Iterator[tuple[int, Option]]:
        """Cheap ones first; then by the error that each removes for the bytes or time it adds."""
        now = {at: start.get(at, x.options[0]) for at, x in enumerate(self._regions)}

        least_work = max(sum(x.work for x in self._regions) / len(self._regions) / 20, 1)

        def worth(at: int, option: Option) -> float:
            removed = min(now[at].error, 1e3) ** 2 - option.error**2
            # One that adds no bytes still costs time, in proportion to the weights.
            cost = max(option.size - now[at].size, now[at].size / 8, 2**10)
            if self._wants_speed:
                cost = max(self._work(at, option) - self._work(at, now[at]), least_work)
            return math.pow(self._regions[at].gain, 2) * removed / cost

        def tier_of(option: Option, region: Stretch) -> int:
            if not self._wants_speed:
                return _tier(option, region)
            is_read = region.target not in self._trials.model.output_names
            return 3 if option.text == RESTORED and region.is_rounded and is_read else 2

        for tier in (1, 2, 3):
            while better := [
                (at, x)
                for at, region in enumerate(self._regions)
                for x in region.options[1:]
                if tier_of(x, region) <= tier and x.error < _WORTHWHILE * now[at].error
            ]:
                at, now[at] = max(better, key=lambda pair: worth(*pair))
                yield at, now[at]

    def _work(self, at: int, option: Option) -> float:
        """Roughly what it adds to the time of a product in integers."""
        in_float = option.text == RESTORED or "float" in option.text
        return self._regions[at].work * (1 if in_float else option.tier / 8)
