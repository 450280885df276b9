"""A module held to its original, by the record of a run of each."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from leantensor.auditor.align.breaks import Break
from leantensor.auditor.align.ends import pair_outputs
from leantensor.auditor.checks.original import Counterpart
from leantensor.auditor.checks.suite import Checks
from leantensor.auditor.driver import Audit, Heading
from leantensor.auditor.explore.space import Space
from leantensor.auditor.findings import (
    Beside,
    Fault,
    Figure,
    Finding,
    Listed,
    Progress,
    Ran,
    Remark,
)
from leantensor.auditor.numerics.deviation import furthest
from leantensor.auditor.report.phrases import ORIGINAL
from leantensor.program.errors import BackendError, list_names
from leantensor.program.nodes import Node, Place, Program
from leantensor.program.values import TensorSpec, Values
from leantensor.torch.audits.eager.invocation import Gradients, Invocation, Modes, Recording
from leantensor.torch.audits.eager.tape import Tape
from leantensor.torch.audits.failures import blame_failure, explain
from leantensor.torch.audits.ported.effects import Effects, compare_numbers, pair_state
from leantensor.torch.audits.ported.gradients import Cuts, Parts, cut_at, pair_weights
from leantensor.torch.audits.ported.tape import PortTape
from leantensor.torch.audits.reproducers import Script, as_function, piece_of_original
from leantensor.torch.audits.sets import ArgumentSets, argument_sets, space_of
from leantensor.torch.audits.values import Arguments, tensors_in


@dataclass
class PortAudit(Audit):
    module: Callable[..., Any]
    original: Callable[..., Any]
    arguments: Arguments
    inputs: ArgumentSets | None
    backward: bool = False

    def open(self, stack: ExitStack) -> Heading:
        for name, x in (("module", self.module), ("original", self.original)):
            if not callable(x):
                raise TypeError(
                    f"{name} is a {type(x).__name__}; it must be a module or a function"
                )
        self._modes = Modes.now()._replace(grad=False, inference=False)
        self._sets = argument_sets(self.module, self.arguments, self.inputs)
        self._checks = self.new_checks()
        names = [getattr(x, "__name__", type(x).__name__) for x in (self.module, self.original)]
        self._heading = Heading(
            model=names[0],
            original=names[1],
            backend="torch",
            backend_version=str(torch.__version__),
            reference="torch",
            inputs=self._sets[0][1]().described(self.module),
            input_sets=[label for label, _ in self._sets],
            evidence="taps",
        )
        return self._heading

    def program(self) -> Program:
        outputs = self._called(self.module, self.arguments).outputs
        return Program(outputs=tuple(map(TensorSpec, outputs)))

    def glance(self, at: int) -> Beside:
        right = self._called(self.original, arguments := self._sets[at][1]()).outputs
        try:
            got = self._called(self.module, arguments).outputs
        except Exception as error:
            raise BackendError(explain(error)) from error
        pairs = pair_outputs(list(got), list(right), lambda: (got, right), has_names=False)
        return Beside(got, {a: right[b] for a, b in pairs.items()}, ORIGINAL)

    def check(self, at: int, progress: Progress) -> Iterator[Finding]:
        return self._on(self._checks, self._sets[at][1](), progress)

    def space(self) -> Space:
        example = self._called(self.original, self._sets[0][1]()).invocation
        return space_of(replace(example, with_state=False), self._on)

    def _on(self, checks: Checks, arguments: Arguments, progress: Progress) -> Iterator[Finding]:
        progress("running the modules", 0, 1)
        right = self._called(self.original, arguments)
        try:
            ported = self._called(self.module, arguments)
        except Exception as error:  # the original has just run on the same arguments
            state = Invocation(self.module, arguments, self._modes).state
            yield blame_failure(error, "port", "running it", Tape(state), state.locator)
            return
        got, expected = ported.outputs, right.outputs
        outputs = pair_outputs(list(got), list(expected), lambda: (got, expected), has_names=False)
        paths = _paired_paths(ported.invocation, right.invocation)
        kept = pair_state(ported, right, paths)
        sides = (ported, list(kept)), (right, [*kept.values(), *right.changed])
        try:
            ours, theirs = _recorded(
                *(replace(x.invocation, with_state=False, also=y) for x, y in sides)
            )
        except NotImplementedError as error:
            self._heading.evidence = "outputs"
            yield from _by_outputs(self._heading.model, got, expected, outputs, explain(error))
            return
        is_coarse = any(map(_needs_a_look, ours.tape.nodes + theirs.tape.nodes))
        yield from compare_numbers(ported, right, is_coarse)
        if _count_training(ours) != _count_training(theirs):  # That is the one culprit, then.
            kept = {}
        elif lost := [x for x in right.changed if x not in kept.values() and _varies(theirs, x)]:
            text = f"The module keeps nothing like the original's {list_names(lost)}."
            yield Remark(f"{text} What later calls give was not compared.", "incomplete")
        if self.backward:
            count = len(theirs.results)
            ours, theirs = _with_gradients(ours, theirs, outputs, paths)
            yield from _lost_gradients(ours, theirs)
            if len(theirs.results) == count:
                yield Remark("No output depends on anything that has a gradient.", "incomplete")
            gradients = (x for x in ours.results if x.startswith("gradient "))
            kept |= {x: x for x in gradients if x in theirs.results}
        got = {**got, **{x: ported.observed.get(x, ours.results[x]) for x in kept}}
        copy = ours.subject(list(got), is_pruned=True)
        source = theirs.subject([*expected, *kept.values()])
        copy.untouched = lambda: dict(got)
        if not is_coarse:
            copy.recorded = {name: ours.results[name] for name in got}
        inputs = {ours.tape.inputs[a]: theirs.tape.inputs[b] for a, b in paths.items()}
        original = _OriginalModule(
            source, inputs, outputs | kept, "port", ours=Cuts(ours), theirs=Cuts(theirs)
        )
        yield from checks.of(copy, original, progress)

    def _called(self, target: Callable[..., Any], arguments: Arguments) -> Effects:
        """A module that refuses its arguments gets them on its own device, and in its own type."""
        invocation = Invocation(target, arguments, self._modes, with_state=True)
        with _without_fast_path():
            try:
                return Effects(invocation, invocation.run())
            except (RuntimeError, ValueError):
                weights = (
                    x for x in invocation.state.parameters().values() if x.is_floating_point()
                )
                if (like := max(weights, key=torch.numel, default=None)) is None:
                    raise
                suited = {
                    id(x): x.to(like.device, like.dtype if x.is_floating_point() else None)
                    for x in tensors_in(tuple(arguments))
                }
                invocation = replace(invocation, arguments=arguments.copied(suited))
                return Effects(invocation, invocation.run())


@contextmanager
def _without_fast_path() -> Iterator[None]:
    """PyTorch's own transformer layers leave it while they are recorded, and then pad otherwise."""
    was_on = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(was_on)


def _count_training(run: Recording) -> int:
    return sum(bool(x.payload.operator.attributes) for x in run.tape.nodes)


def _varies(run: Recording, name: str) -> bool:
    """Whether a result depends on the inputs, as a table that is only cached does not."""
    reads = (x.reads for x in Program(tuple(run.tape.nodes)).upstream([name]))
    return not set(run.tape.inputs.values()).isdisjoint(name for x in reads for name in x)


def _needs_a_look(node: Node) -> bool:
    """Whether it may be random, may not run again, or may overflow."""
    operator = node.payload.operator
    has_halves = any(x is None or x.itemsize == 2 for x in operator.dtypes)
    return bool(operator.random or has_halves or node.payload.seen is not None)


def _recorded(ported: Invocation, right: Invocation) -> tuple[Recording, Recording]:
    theirs = right.record(tape := PortTape(right.state))
    return ported.record(PortTape(ported.state, tape.coarse)), theirs


def _paired_paths(ours: Invocation, theirs: Invocation) -> dict[str, str]:
    """Each names the same arguments by its own parameters."""
    sides = []
    for each in (ours, theirs):
        paths = {id(x): path for path, x in each.named().items()}
        sides.append([paths[id(x)] for x in tensors_in(tuple(each.arguments))])
    return dict(zip(*sides, strict=True))


def _with_gradients(
    ours: Recording, theirs: Recording, outputs: dict[str, str], paths: dict[str, str]
) -> tuple[Recording, Recording]:
    parts, invocations = pair_weights(ours, theirs), []
    for side, run in enumerate((ours, theirs)):
        parts[side].update((f"gradient of {x[0]}", (x[side], lambda x: x)) for x in paths.items())
        seeds = {x[side]: at for at, x in enumerate(outputs.items())}
        modes = run.invocation.modes._replace(grad=True)
        invocations.append(
            replace(run.invocation, modes=modes, backward=Gradients(seeds, parts[side]))
        )
    return _recorded(*invocations)


def _lost_gradients(ours: Recording, theirs: Recording) -> Iterator[Finding]:
    """Those that only one of the two gives at all."""
    for run, other, is_ours in ((ours, theirs, True), (theirs, ours, False)):
        lost, cuts = dict[Node | None, list[str]](), Cuts(run)
        for leaf, _ in (
            x for n, x in _parts(run).items() if n in other.results and n not in run.results
        ):
            lost.setdefault(cuts.behind(leaf), []).append(leaf)
        for node, leaves in lost.items():
            whose = "it" if is_ours else "the original"
            text = f"no gradient reaches {list_names(dict.fromkeys(leaves))}, as {whose} "
            text += "cuts the gradient here" if node else "does not train them"
            readers = (
                x
                for x in run.tape.nodes
                if {leaves[0], f"self.{leaves[0]}"} & {*x.reads} and x.op_type
            )
            node = node or next(readers, Node(leaves[0], "weight", (), (), place=Place("")))
            yield cut_at(node, text, is_ours=is_ours)
    paired = {leaf for leaf, _ in _parts(ours).values()}
    if left := [
        n
        for n, x in ours.invocation.state.parameters().items()
        if x.requires_grad and n not in paired and n in ours.tape.given
    ]:
        yield Remark(
            f"The original trains no weight like {list_names(left)}, "
            "so those gradients were not compared."
        )


def _parts(run: Recording) -> Parts:
    chosen = run.invocation.backward
    return dict(chosen.parts) if isinstance(chosen, Gradients) else {}


def _by_outputs(
    name: str, got: Values, expected: Values, pairs: dict[str, str], why: str
) -> Iterator[Finding]:
    yield Listed([Node(name, "module", (), ())], list(got))
    yield Ran(got)
    yield Beside(got, {a: expected[b] for a, b in pairs.items()}, ORIGINAL)
    yield from (
        Figure("error_to_original", a, furthest(got[a], expected[b]).error)
        for a, b in pairs.items()
    )
    yield Remark(f"Only the outputs were compared ({why}).", "incomplete")


@dataclass
class _OriginalModule(Counterpart):
    ours: Cuts = field(kw_only=True)
    theirs: Cuts = field(kw_only=True)
    _broken: set[Node] = field(default_factory=set)  # in the forward pass, on either side

    def fault(self, found: Break) -> Fault | None:
        nodes = [*found.pair.region.varying, *found.theirs]
        if not (forward := {x.payload.forward for x in (*nodes, *found.nodes)} - {None}):
            self._broken.update(nodes)
        elif not self._broken.isdisjoint([*nodes, *forward]):
            return None  # What computes something else has another gradient too.
        if node := self.ours.explaining(found, self.theirs):
            return cut_at(node, "it cuts the gradient here, and the original does not")
        culprit, seen = found.culprit(self.kind), found.evidence()
        if forward:
            culprit = replace(culprit, message=f"in the backward pass, {culprit.message}")
        if not found.pair.region.nodes:
            return Fault(culprit, seen)
        pieces = {"port": found.piece, "inputs": piece_of_original(found)}

        def functions() -> dict[str, Any]:
            if found.pair.theirs != found.cursor.original.base(found.pair.theirs):
                raise LookupError("the two lay their results out differently")
            return {name: as_function(x) for name, x in pieces.items()}

        return Fault(culprit, Script(seen.expected, seen.got, "port.py.jinja", functions))
