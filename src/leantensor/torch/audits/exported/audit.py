"""An ONNX file held to its runtime, and to the module that it was exported from."""

import inspect
import math
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch

from leantensor.auditor.align.ends import pair_inputs, pair_outputs
from leantensor.auditor.checks.original import align_with
from leantensor.auditor.checks.suite import Checks
from leantensor.auditor.driver import Audit, Heading
from leantensor.auditor.explore.space import Space, declared_axes
from leantensor.auditor.findings import Begun, Beside, Fault, Finding, Listed, Progress, Remark
from leantensor.auditor.numerics.deviation import output_error
from leantensor.auditor.numerics.limits import NEGLIGIBLE_ERROR
from leantensor.auditor.report.evidence import FoundInputs
from leantensor.auditor.report.phrases import ORIGINAL
from leantensor.backends.runner import BackendFunction
from leantensor.feeds.expected import saved_outputs
from leantensor.feeds.sets import Inputs
from leantensor.formats.onnx.audit import label_of
from leantensor.formats.onnx.inputs import feeds_for
from leantensor.formats.onnx.places import with_places
from leantensor.formats.onnx.runtimes import Runtimes
from leantensor.formats.onnx.subject import OnnxSubject
from leantensor.graph.loader import ModelSource, load_graph
from leantensor.graph.structure import Graph
from leantensor.program.errors import BackendError, list_names
from leantensor.program.nodes import Program
from leantensor.program.values import TensorSpec, Value, Values, format_shape
from leantensor.torch.audits.eager.invocation import Invocation, Modes, Recording
from leantensor.torch.audits.exported import usual_sets
from leantensor.torch.audits.exported.blame import ExportedModule
from leantensor.torch.audits.exported.exporter import break_silence, check_options, export
from leantensor.torch.audits.exported.names import find_swap, keyed_names
from leantensor.torch.audits.sets import ArgumentSets, argument_sets, space_of
from leantensor.torch.audits.values import Arguments, to_array


@dataclass
class ExportAudit(Audit):
    module: torch.nn.Module
    arguments: Arguments
    inputs: ArgumentSets | None
    model: ModelSource | None
    backend: str | BackendFunction | None
    reference: str = "exact"
    options: Mapping[str, Any] = field(default_factory=dict)
    expected: Inputs | None = None

    def open(self, stack: ExitStack) -> Heading:
        if not isinstance(self.module, torch.nn.Module):
            raise TypeError(
                f"module is a {type(self.module).__name__}; it must be a torch.nn.Module"
            )
        check_options(self.options, is_exported=self.model is not None)
        module, self._modes = getattr(self.module, "_orig_mod", self.module), Modes.now()
        self._example = Invocation(module, self.arguments, self._modes._replace(grad=False))
        self._runtimes = runtimes = Runtimes(stack, self.backend, self.reference)
        self._folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self._known: list[Finding] = []
        self._checks, self._blamed, self._has_varied = self.new_checks(), set[object](), False
        paths = self._by_name if self.model is not None and self._graph and self.inputs else None
        self._sets = argument_sets(module, self.arguments, self.inputs, paths)
        name = type(module).__name__
        return Heading(
            model=f"{name}, exported" if self.model is None else label_of(self.model),
            original=name,
            backend=runtimes.backend.spec,
            backend_version=runtimes.backend.version,
            reference=runtimes.reference,
            inputs=self._sets[0][1]().described(module),
            input_sets=[label for label, _ in self._sets],
        )

    def check(self, at: int, progress: Progress) -> Iterator[Finding]:
        progress("running the module", 0, 1)
        if not (graph := self._graph):
            return
        run = (
            self._run
            if self.inputs is None
            else replace(self._example, arguments=self._sets[at][1]()).record()
        )
        subject = self._runtimes.subject(graph, feeds_for(graph, self._feeds(run.invocation)))
        yield from self._checks.of(subject, original := self._original(run), progress)
        if self._has_varied:
            return
        space, self._has_varied = self._space_around(run.invocation), True
        for variant in chain(
            usual_sets.other_sizes(space, run), usual_sets.other_values(space, run)
        ):
            if isinstance(variant, Remark):
                yield from [variant] * (not self._blamed)
                continue
            label, other = variant
            yield Begun(label)
            yield from self._compare(
                self._subject(other.invocation),
                replace(self._original(other), outputs=original.outputs),
                progress,
            )

    def space(self) -> Space | None:
        call = replace(self._example, arguments=self._sets[0][1]())
        return self._space_around(call) if self._graph else None

    def glance(self, at: int) -> Beside:
        graph, call = self.program(), replace(self._example, arguments=self._sets[at][1]())
        got = self._runtimes.backend.serve(graph, feeds_for(graph, self._feeds(call)))
        right = call.run()
        return Beside(got, _by_our_names(graph, got, right), ORIGINAL)

    def program(self) -> Graph:
        if not self._graph:
            why = next(x.culprit.message for x in self._known if isinstance(x, Fault))
            raise ValueError(f"expected, gate_on and deep need the exported model, but {why}")
        return self._graph

    def known(self) -> Iterable[Finding]:
        return [*self._known, *self._runtimes.remarks()]

    def cancel(self) -> None:
        break_silence()
        self._runtimes.cancel()

    def _space_around(self, call: Invocation) -> Space:
        def check(checks: Checks, arguments: Arguments, progress: Progress) -> Iterator[Finding]:
            run = replace(call, arguments=arguments).record()
            original = replace(self._original(run), blamed=set(self._blamed))
            return checks.of(self._subject(run.invocation), original, progress)

        def kept(feeds: Values) -> FoundInputs:
            """As `inputs` names them."""
            names = self._by_name if self.model is not None else {x: x for x in feeds}
            return FoundInputs({name: feeds[x] for name, x in names.items() if x in feeds})

        specs = [replace(x, name=self._paths[x.name]) for x in self.program().inputs]
        return replace(space_of(call, check, partial(declared_axes, specs)), kept=kept)

    def _subject(self, call: Invocation) -> OnnxSubject:
        """Unchecked, since axes that share a name may have had different sizes."""
        types = {x.name: x.dtype for x in self.program().inputs}
        feeds = {n: x.astype(types[n] or x.dtype) for n, x in self._feeds(call).items()}
        return self._runtimes.subject(self.program(), feeds)

    def _compare(
        self, subject: OnnxSubject, original: ExportedModule, progress: Progress
    ) -> Iterator[Finding]:
        """One run of the backend costs far less than a comparison of every tensor."""
        expected = {name: original.run.results[x] for name, x in (original.outputs or {}).items()}
        with suppress(BackendError):
            if output_error(subject.run()[0], expected) <= NEGLIGIBLE_ERROR:
                return
        yield from original.findings(align_with(subject, original, progress))

    def _original(self, run: Recording) -> ExportedModule:
        inputs = {n: run.tape.inputs[x] for n, x in self._paths.items() if x in run.tape.inputs}
        return ExportedModule(run.subject(), inputs, run=run, blamed=self._blamed)

    def _feeds(self, call: Invocation, paths: Mapping[str, str] | None = None) -> dict[str, Value]:
        arrays = _arrays_of(call)
        return {name: arrays[path] for name, path in (paths or self._paths).items()}

    def _exported(self) -> Path | None:
        options = dict(self.options)
        path = Path(options.pop("f", None) or self._folder / "model.onnx")
        keys = keyed_names(self._run) if self._may_name_outputs() else None
        with self._modes.entered():
            trouble = export(self._run, path, options | ({"output_names": keys} if keys else {}))
        if isinstance(trouble, Fault):
            self._known.append(replace(trouble, input_set=self._sets[0][0]))
            return None
        self._known += filter(None, [trouble])
        return path

    def _may_name_outputs(self) -> bool:
        """Not if the caller refers to them by the names that the exporter makes up."""
        axes = set(self.options.get("dynamic_axes") or ()).difference(
            self.options.get("input_names") or ()
        )
        keys = keyed_names(self._run) or []
        if self.options.get("output_names") or not axes <= set(keys):
            return False
        if self.expected is not None:
            inputs = tuple(
                map(TensorSpec, self.options.get("input_names") or self._example.named())
            )
            program = Program(inputs=inputs, outputs=tuple(map(TensorSpec, keys)))
            try:
                saved_outputs(program, self.expected, len(self._sets))[0]()
            except ValueError:
                return False
        return True

    @cached_property
    def _run(self) -> Recording:
        return self._example.record()

    @cached_property
    def _graph(self) -> Graph | None:
        source = self._exported() if self.model is None else self.model
        if source is None:
            return None
        graph = with_places(load_graph(source))
        self._known.append(Listed(graph.nodes, graph.output_names))
        return graph

    @cached_property
    def _paths(self) -> dict[str, str]:
        """As `_by_name`, unless the file's inputs bear each other's names."""
        graph, run = self.program(), self._run

        def error(paths: Mapping[str, str]) -> float:
            with suppress(BackendError, ValueError):
                feeds = feeds_for(graph, self._feeds(self._example, paths))
                got = self._runtimes.backend.run(graph, feeds)
                return output_error(got, _by_our_names(graph, got, run.results))
            return math.inf

        orders = self._example.named(), self.arguments.kwargs
        if not (swap := find_swap(graph, self._by_name, orders, error)):
            return self._by_name
        self._known.append(replace(swap.fault, input_set=self._sets[0][0]))
        return swap.paths

    @cached_property
    def _by_name(self) -> dict[str, str]:
        """The argument for each of the file's inputs. Exporters drop the unused ones."""
        arrays, ours, tape = _arrays_of(self._example), self.program().inputs, self._run.tape
        theirs = [TensorSpec(path, x.dtype, x.shape) for path, x in arrays.items()]
        if len(tape.inputs) > len(ours):
            read = {name for node in tape.nodes for name in node.reads}
            theirs.sort(key=lambda x: tape.inputs.get(x.name) not in read)
        paths = pair_inputs(ours, theirs)
        for spec in (x for x in ours if x.name not in paths):
            shape = "" if spec.shape is None else f" {format_shape(spec.shape)}"
            left = list_names(x for x in arrays if x not in paths.values())
            raise ValueError(
                f"the file's input {spec.name!r} ({spec.dtype}{shape}) fits none of the module's "
                f"arguments; those left are {left}"
            )
        return paths


def _by_our_names(graph: Graph, got: Values, right: Values) -> Values:
    theirs = [x for x in right if x.startswith("output")]
    pairs = pair_outputs(graph.output_names, theirs, lambda: (got, right), has_names=False)
    return {a: right[b] for a, b in pairs.items()}


def _arrays_of(call: Invocation) -> dict[str, Value]:
    """The arguments, by path. TorchScript makes inputs of numbers too, even of defaults."""
    parameters = inspect.signature(getattr(call.target, "forward")).parameters  # noqa: B009
    given = call.named()
    given |= {
        n: x.default
        for n, x in parameters.items()
        if isinstance(x.default, int | float) and n not in given
    }
    return {n: to_array(x) if torch.is_tensor(x) else np.asarray(x) for n, x in given.items()}
