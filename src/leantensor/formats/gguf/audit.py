"""The audit of a GGUF file on llama.cpp."""

import os
import tempfile
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from leantensor.arrays.dtypes import Array
from leantensor.arrays.heap import give_back_freed_memory
from leantensor.auditor.driver import Audit, Heading
from leantensor.auditor.explore.space import Space
from leantensor.auditor.findings import (
    Beside,
    Consistent,
    Fault,
    Figure,
    Finding,
    Listed,
    Matched,
    Progress,
    Remark,
)
from leantensor.auditor.numerics.deviation import furthest
from leantensor.auditor.report.advice import RepairCall
from leantensor.auditor.report.data import Loss, OutputResult
from leantensor.auditor.report.phrases import ORIGINAL, number
from leantensor.auditor.tasks import mean_divergence
from leantensor.formats.gguf.costs import Sensitivities
from leantensor.formats.gguf.file import GgufFile
from leantensor.formats.gguf.inspection import Inspection
from leantensor.formats.gguf.original import HubOriginal
from leantensor.formats.gguf.session import Llama
from leantensor.formats.gguf.taps import Referee
from leantensor.formats.gguf.tokens import FileTokenizer
from leantensor.formats.gguf.trial import prove_binding
from leantensor.language.decoders import Decoder
from leantensor.language.hub import Homes
from leantensor.language.passages import Material, Passage
from leantensor.language.request import Request
from leantensor.language.scores import divergence, read
from leantensor.program.errors import BackendCrashError, BackendError, ModelError
from leantensor.program.nodes import Node, Program
from leantensor.program.values import TensorSpec

SAMPLE = (
    "The ferry left at six, with forty passengers and a crate of hens. By noon the wind had "
    "turned, and the captain, who had made the crossing for 31 years, waited behind the island."
)
_WATCHED_TOKENS, _RANKED_TOKENS, _CHUNK = 256, 128, 8
_LONGEST_ENCODED = 512
_FLOATS = ("F32", "F16", "BF16")
# How far two runs of the same tokens may differ. Activations in 8 bits make a last bit count.
_SAME_RUN, _SAME_COARSE_RUN = 0.03, 0.3


@dataclass
class GgufAudit(Audit):
    path: str | os.PathLike[str]
    file: GgufFile
    backend: object
    request: Request
    homes: Homes | None  # of the original's tokenizer, or of one that was named
    original: HubOriginal | None = None
    decoder: Decoder | None = None  # the original, if it generates
    label: str | None = None  # of the original
    repair_call: RepairCall | None = None

    def open(self, stack: ExitStack) -> Heading:
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="leantensor-")))
        self.llama = llama = stack.enter_context(Llama(self.backend))
        prove_binding(llama, self.folder)
        is_encoder = is_encoder_file(self.file)
        self.model = llama.open(self.file.paths[0], list(self.file.tensors), is_encoder=is_encoder)
        self.output = "embeddings" if is_encoder else "logits"
        self._refusal = self._why_it_does_not_run()
        if self._refusal and not self.original:
            raise ModelError(f"{os.fspath(self.path)}: {self._refusal}")
        self.material = self._material()
        self._heading = Heading(
            model=os.fspath(self.path),
            original=self.label,
            backend=llama.engine.spec,
            backend_version=llama.engine.version,
            inputs=self.material.described(),
            input_sets=[x.label for x in self.material.passages],
            generated_inputs=not self.request,
            evidence="taps",
            repair_call=self.repair_call if self.original else None,
        )
        return self._heading

    def program(self) -> Program:
        return Program(outputs=(TensorSpec(self.output),))

    def known(self) -> Iterable[Finding]:
        return [Listed((), [self.output])]

    def cancel(self) -> None:
        self.llama.engine.discard_worker()

    def check(self, at: int, progress: Progress) -> Iterator[Finding]:
        tokens, kl = self.material.passages[at].tokens, None
        if not self._refusal:
            progress("predicting", 0, 1)
            tokens, kl = yield from (
                self._embeddings if self.model.is_encoder else self._predictions
            )(at)
        if at:
            return
        has_faults = False
        give_back_freed_memory()
        for finding in self._of_the_first(tokens, kl, progress):
            has_faults |= isinstance(finding, Fault)
            yield finding
        if self._refusal:
            yield Remark(
                f"The file was not run: {self._refusal}.",
                "incomplete" if has_faults else "unexplained",
            )

    def space(self) -> Space | None:
        """Weights and settings are what they are on any input, so only the kernels are tried."""

        def check(_: object, passage: Passage, progress: Progress) -> Iterator[Finding]:
            return self._refereed(Referee(self.file.tensors), passage.tokens, progress)

        return None if self._refusal else self.material.space(check, _WATCHED_TOKENS)

    def inspect(
        self, tokens: Sequence[int], progress: Progress
    ) -> tuple[Inspection, list[Finding]]:
        assert self.original
        assert self.homes
        found = Inspection(self.file, self.model, self.llama, self.original, self.folder, progress)
        remarks: list[Finding] = []
        texts = [
            *(self.request.prompts or ()),
            *([self.request.read_text()] if self.request.text is not None else []),
        ]
        try:
            found.check_tokens(
                self.homes.tokenizer, () if self.model.is_encoder else self.material.stops, texts
            )
            remarks += found.check_graph(tokens[:_LONGEST_ENCODED])
        except BackendError as error:
            remarks.append(
                Remark(
                    f"Its tokens and its graph were not held to the original's: {error}.",
                    "incomplete",
                )
            )
        return found, remarks

    @property
    def is_coarse(self) -> bool:
        has_levels = any(x.storage.name not in _FLOATS for x in self.file.tensors.values())
        return has_levels or self.llama.options.get("cache_type", "f")[0] == "q"

    def _why_it_does_not_run(self) -> str | None:
        try:
            self.model.ask("stops")
        except BackendError as error:
            return str(error)
        try:
            self.model.begin({})
        except BackendError as error:
            raise ValueError(f"backend is {self.llama.engine.spec!r}: {error}") from None
        return None

    def _material(self) -> Material:
        if self.request.images or self.request.audio:
            raise ValueError("a GGUF file is audited only on prompts and text")
        homes: Any = self.homes
        context = self.file.setting("context_length")
        context = (
            min(context or _LONGEST_ENCODED, _LONGEST_ENCODED) if self.model.is_encoder else context
        )
        if homes is None:
            if self.file.metadata.get("tokenizer.ggml.model", "none") in ("none", "no_vocab"):
                raise ValueError(
                    f"{os.fspath(self.path)} has no tokenizer; give one with --processor"
                )
            homes = Homes([])
            homes.tokenizer = FileTokenizer(self.file, self.model)
        homes.context = min(filter(None, (context, homes.context)), default=None)
        material = Material(self.request or Request(text=SAMPLE), homes, has_encoder=False)
        material.stops |= set() if self.homes or self._refusal else set(self.model.ask("stops"))
        words = (
            self.file.tensors["token_embd.weight"].shape[0]
            if "token_embd.weight" in self.file.tensors
            else None
        )
        if (
            words
            and (largest := max(x for each in material.passages for x in each.tokens)) >= words
        ):
            raise ValueError(
                f"the tokenizer gives the token {largest}, and the file has only {words}"
            )
        return material

    def _predictions(self, at: int) -> Generator[Finding, None, tuple[list[int], float | None]]:
        passage = self.material.passages[at]
        self.model.size = len(passage.tokens) + self.material.steps * passage.is_prompt
        seen = read(self.model, self.decoder, self.material, passage)
        yield from seen.figures(self.output)
        if seen.failure:
            yield Remark(f"On {passage.label}, {seen.failure}.", "unexplained")
        if kls := [
            divergence(x, seen.whole[at]) for at, x in seen.stepwise.items() if at in seen.whole
        ]:
            yield Consistent("one by one", max(kls))
            if not (typical := float(np.median(kls))) <= (
                _SAME_COARSE_RUN if self.is_coarse else _SAME_RUN**2
            ):
                yield Remark(
                    f"Fed one by one, it is typically a KL of {number(typical)} from itself.",
                    "unexplained",
                )
        kls = seen.predicted.passage.kls if seen.predicted else []
        return seen.tokens, float(np.mean(kls)) if kls else None

    def _embeddings(self, at: int) -> Generator[Finding, None, tuple[list[int], None]]:
        tokens = self.material.passages[at].tokens
        if self.original:
            got, right = self.model.run(tokens), self.original.outputs(tokens)
            yield Beside({self.output: got}, {self.output: right}, ORIGINAL)
            yield Figure("error_to_original", self.output, furthest(got, right).error)
        return tokens, None

    def _of_the_first(
        self, tokens: Sequence[int], kl: float | None, progress: Progress
    ) -> Iterator[Finding]:
        referee, has_faults = Referee(self.file.tensors), False
        try:
            for finding in self._refereed(referee, tokens, progress) if not self._refusal else ():
                has_faults |= isinstance(finding, Fault)
                yield finding
        except BackendCrashError as crash:
            yield Remark(f"While it was watched, {crash}.", "unexplained")
        if not self.original:
            return
        give_back_freed_memory()
        found, remarks = self.inspect(tokens, progress)
        give_back_freed_memory()
        yield from (x.fault() for x in found.flaws)
        yield from remarks
        if not found.flaws and (has_faults or not found.is_whole):
            self._heading.repair_call = None
        weights, matched = (
            found.weights,
            dict.fromkeys(referee.nodes if found.is_whole else (), 0.0),
        )
        yield Matched(
            matched,
            {
                n: [Node(x, "weight", (), ()) for x in each.weights]
                for n, each in weights.partners.items()
            },
        )
        if found.is_whole and not (found.flaws or has_faults or self._refusal):
            yield from self._costs(found, tokens, kl, progress)

    def _refereed(
        self, referee: Referee, tokens: Sequence[int], progress: Progress
    ) -> Iterator[Finding]:
        """Many tokens, a few and a single one each have kernels of their own."""
        tokens, results = tokens[:_WATCHED_TOKENS], list[Array]()
        few = tokens[: 5 * _CHUNK]  # The cache then fills by the quick kernels for many tokens.
        for count, when in ((_CHUNK, "on a few tokens"), (1, "on one token")):
            if not self.model.is_encoder and len(tokens) > 1:
                referee.keep(
                    self.model.watched(few, max(len(few) - count, 1), []),
                    f"{when} after a cache",
                )
            elif count < len(tokens):
                referee.keep(self.model.watched(tokens[:count], 0, []), when)
        for finding in referee.findings(
            self.model.watched(tokens, 0, results), f"on {len(tokens)} tokens at once"
        ):
            progress("refereeing nodes", len(referee.nodes), 0)
            yield finding
        # Watching stops a device from fusing nodes, so the run that nobody watches must agree.
        error = (
            furthest(self.model.run(tokens), results[0]).error
            if np.isfinite(results[0]).all()
            else np.inf
        )
        if error <= (_SAME_COARSE_RUN if self.is_coarse else _SAME_RUN):
            yield OutputResult(
                name=self.output, status="rounding" if error else "matches", error=error
            )
            if error > _SAME_RUN:
                text = f"The unwatched run is {number(error)} from the refereed ones."
                yield Remark(
                    f"{text} Rounding to 8 bits may explain that, or a fused kernel.", "incomplete"
                )
            return
        reason = (
            "it is not finite"
            if error == np.inf
            else "it is not what the run that was watched gives"
        )
        yield OutputResult(name=self.output, status="differs", error=error, reason=reason)
        yield Remark(f"Output {self.output!r} is wrong: {reason}.", "unexplained")

    def _costs(
        self, found: Inspection, tokens: Sequence[int], kl: float | None, progress: Progress
    ) -> Iterator[Finding]:
        weights = found.weights
        lossy = [
            n for n, x in weights.errors.items() if x and self.file.tensors[n].storage.name != "F32"
        ]
        if not self.is_coarse and kl is not None and not kl < _SAME_RUN:
            yield Remark(
                f"Its types do not explain a KL of {number(kl)}, and no culprit does.",
                "unexplained",
            )
        costs: dict[str, float] = {}
        if kl and self.original and self.is_coarse:
            progress("ranking the tensors", 0, 1)
            self.llama.engine.discard_worker()  # for its memory; it starts again if it is needed
            known = Sensitivities(weights, self.original, tokens[:_RANKED_TOKENS])
            costs = {x: known.kl(x, *weights.squares[x]) for x in lossy if x in known}
        cache = self.llama.options.get("cache_type", "f16")
        # What float16 costs there would drown in the noise of activations in 8 bits.
        if kl and cache != "f32" and (cache[0] == "q" or not self.is_coarse):
            some = tokens[:_RANKED_TOKENS]
            got, right = self.model.run(some), self.model.run(some, cache_type="f32")
            lossy.append(name := f"the cache in {cache}")
            costs[name], weights.errors[name] = (
                mean_divergence(got, right),
                furthest(got, right).error,
            )
        for name in lossy:
            share = (
                costs[name] / sum(costs.values()) if costs.get(name) and self.is_coarse else None
            )
            yield Loss(nodes=[name], error=weights.errors[name], impact=share, kl=costs.get(name))


def is_encoder_file(file: GgufFile) -> bool:
    return file.setting("attention.causal") is False
