"""What a user has given, and the audit that goes with it."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from leantensor.auditor.checks.original import Counterpart
from leantensor.auditor.driver import Audit, Heading
from leantensor.auditor.explore.space import refusing
from leantensor.auditor.findings import Beside
from leantensor.auditor.gate import Gate
from leantensor.auditor.report.phrases import ORIGINAL
from leantensor.auditor.subject import Subject
from leantensor.backends.registry import PHONE_FILES
from leantensor.backends.runner import BackendFunction
from leantensor.entry.repair_call import repair_call
from leantensor.feeds.sets import Inputs
from leantensor.formats.onnx.audit import OnnxAudit, label_of
from leantensor.formats.onnx.decoder import OnnxDecoder, generates
from leantensor.formats.onnx.folders import ModelFiles, files_of
from leantensor.formats.onnx.inputs import feeds_for
from leantensor.formats.onnx.runtimes import Runtimes
from leantensor.formats.onnx.wiring import SWITCH, Wiring
from leantensor.graph.loader import ModelSource, load_graph
from leantensor.graph.structure import Graph
from leantensor.language import media
from leantensor.language.audit import LanguageAudit
from leantensor.language.decoders import Decoder
from leantensor.language.hub import Homes, loading, names_hub_model, require
from leantensor.language.passages import Material
from leantensor.language.request import Request
from leantensor.program.values import Values


@dataclass
class Given:
    model: ModelSource
    inputs: Inputs | None = None
    backend: str | BackendFunction | None = None
    original: ModelSource | None = None
    reference: str = "exact"
    shapes: Mapping[str, Sequence[int]] | None = None
    seed: int = 0
    request: Request = field(default_factory=Request)
    scheduler: Any = None

    def audit(self, gate: Gate, expected: Inputs | None = None) -> Audit:
        if (
            isinstance(self.model, str | os.PathLike)
            and Path(self.model).suffix.lower() in PHONE_FILES
        ):
            raise ValueError(
                f"{os.fspath(self.model)} is held to the module that it was converted from; give "
                "--module FILE.py:FUNCTION, or in Python call leantensor.torch.audit_export"
            )
        if self.is_gguf:
            from leantensor.entry.gguf import gguf_audit

            return gguf_audit(self, gate, expected is not None)
        self.check(gate)
        if not self.is_generation:
            return _ArraysAudit.of(self)
        if expected is not None:
            raise ValueError(
                "expected holds saved arrays, so it goes with inputs and not with prompts or text"
            )
        return _OnnxLanguageAudit(self)

    def about(
        self,
        model: ModelSource,
        inputs: Inputs | None,
        backend: str | BackendFunction,
        original: ModelSource | None,
    ) -> "Given":
        """The same for a model that was made from this one, with what has been loaded for it."""
        other = Given(model, inputs, backend, original, request=self.request)
        kept = ("homes", "is_generation", "material", "hub_model")
        vars(other).update((name, x) for name, x in vars(self).items() if name in kept)
        return other

    def check(self, gate: Gate) -> None:
        if self.request and (self.inputs is not None or self.shapes):
            raise ValueError(
                "inputs and shapes cannot be given with prompts, text, images or audio"
            )
        if not self.request and (self.files.encoder or self.files.later):
            raise ValueError(
                f"{label_of(self.model)!r} holds a model in several files; give --prompt, --text, "
                "--image or --audio, or name one file"
            )
        if not self.request and self.has_hub_original and generates(self.files, self.graph):
            raise ValueError(
                "a model with a cache is held to that original only with --prompt or --text"
            )
        if gate.max_kl is not None and (self.original is None or not self.is_generation):
            raise ValueError("max_kl needs a language model with its original, and prompts or text")

    @property
    def is_gguf(self) -> bool:
        return isinstance(self.model, str | os.PathLike) and os.fspath(self.model).lower().endswith(
            ".gguf"
        )

    @cached_property
    def files(self) -> ModelFiles:
        return files_of(self.model, with_siblings=bool(self.request))

    @cached_property
    def graph(self) -> Graph:
        return load_graph(self.files.main)

    @cached_property
    def has_hub_original(self) -> bool:
        return names_hub_model(self.original)

    @cached_property
    def original_files(self) -> ModelFiles | None:
        """If it is in ONNX."""
        if self.original is None or self.has_hub_original:
            return None
        return files_of(self.original, with_siblings=bool(self.request))

    @cached_property
    def homes(self) -> Homes:
        theirs = self.original_files.folder if self.original_files else self.original
        places: list[Any] = [theirs, self.files.folder]
        if (chosen := self.request.processor) is not None:
            places.insert(0, chosen)
            if not (os.path.isdir(chosen) or names_hub_model(chosen)):
                raise ValueError(
                    f"processor is {os.fspath(chosen)!r}; it must be a folder or an id"
                )
        return Homes(list(dict.fromkeys(filter(None, places))), is_first_chosen=chosen is not None)

    @cached_property
    def is_generation(self) -> bool:
        if not self.request or generates(self.files, self.graph):
            return bool(self.request)
        (kind,) = (self.homes.setting("architectures") or [""])[:1]
        return kind.endswith(("ForCausalLM", "LMHeadModel")) and "logits" in self.graph.output_names

    @cached_property
    def hub_model(self) -> Any:
        with loading("the original", self.original):
            require("torch")
        from leantensor.torch.audits.hub import load

        outputs = ["logits"] if self.is_generation else self.graph.output_names
        return load(self.original, [x.name for x in self.graph.inputs], outputs)  # type: ignore[arg-type]

    @cached_property
    def material(self) -> Material:
        return Material(self.request, self.homes, has_encoder=bool(self.files.encoder))

    @cached_property
    def made_inputs(self) -> dict[str, Values]:
        """By their labels, for a model that is called once."""
        wiring, found = Wiring(self.graph), dict[str, Values]()
        for label, arrays in media.encoded(self.request, self.homes):
            found[label] = wiring.checked(wiring.fed(arrays), "the model")
        return found

    def original_decoder(self, runtimes: Runtimes) -> Decoder | None:
        if files := self.original_files:
            return OnnxDecoder(files, load_graph(files.main), runtimes, is_original=True)
        if self.original is None:
            return None
        model = self.hub_model
        from leantensor.torch.audits.hub import HubDecoder

        return HubDecoder(model)

    def completed(self, heading: Heading) -> Heading:
        """With the models as they were named."""
        named = {x: getattr(self, x) for x in ("inputs", "original", "backend", "shapes")}
        is_one_graph = len(self.files.paths) < 2 and SWITCH not in Wiring(self.graph).specs
        is_mendable = is_one_graph or not self.is_generation
        call = partial(repair_call, self.model, named | self.request.arguments)
        heading.model, heading.repair_call = label_of(self.model), call if is_mendable else None
        heading.original = None if self.original is None else label_of(self.original)
        return heading


@dataclass
class _ArraysAudit(OnnxAudit):
    given: Given = field(kw_only=True)

    @classmethod
    def of(cls, given: Given) -> "_ArraysAudit":
        made = given.made_inputs if given.request else {}
        original = given.original_files.main if given.original_files else None
        inputs, settings = (
            list(made.values()) or given.inputs,
            (given.reference, given.shapes, given.seed),
        )
        return cls(
            given.files.main,
            inputs,
            given.backend,
            original,
            *settings,
            given.graph,
            list(made),
            given.scheduler,
            given=given,
        )

    def open(self, stack: ExitStack) -> Heading:
        heading, self._hub = super().open(stack), None
        if self.given.has_hub_original:
            model = self.given.hub_model
            from leantensor.torch.audits.hub import HubModel

            self._hub = HubModel(model, [x.name for x in self._graph.inputs])
            self._stays_here = True  # with the original. Only pieces go to a cluster.
        return self.given.completed(heading)

    def glance(self, at: int) -> Beside:
        if not self._hub:
            return super().glance(at)
        feeds = feeds_for(self._graph, self._sets[at][1]())
        got = self._runtimes.backend.serve(self._graph, feeds)
        return Beside(got, self._hub.outputs(feeds, self._graph.output_names), ORIGINAL)

    def _sides(self, feeds: Values) -> tuple[Subject, Counterpart | None]:
        ours, theirs = super()._sides(feeds)
        return ours, self._hub.counterpart(ours) if self._hub else theirs

    def _subjects(self, feeds: Values) -> list[Subject]:
        with refusing():
            return super()._subjects(feeds)


class _OnnxLanguageAudit(LanguageAudit):
    def __init__(self, given: Given) -> None:
        self._given = given

    def open(self, stack: ExitStack) -> Heading:
        given = self._given
        self._runtimes = runtimes = Runtimes(stack, given.backend, given.reference, given.scheduler)
        self.model = OnnxDecoder(given.files, given.graph, runtimes)
        self.original, self.material = given.original_decoder(runtimes), given.material
        heading = Heading(
            model="",
            original=None,
            backend=runtimes.backend.spec,
            backend_version=runtimes.backend.version,
            reference=runtimes.reference,
            inputs=self.material.described(),
            input_sets=[x.label for x in self.material.passages],
        )
        return given.completed(heading)

    def cancel(self) -> None:
        self._runtimes.cancel()
