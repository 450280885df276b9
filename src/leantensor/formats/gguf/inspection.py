"""A file against its original: its weights, settings and tokens, and then its graph as a whole."""

import itertools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from leantensor.arrays.dtypes import FLOAT32, Array
from leantensor.arrays.heap import give_back_freed_memory
from leantensor.auditor.checks.original import align_with
from leantensor.auditor.findings import Fault, Finding, Progress, Remark
from leantensor.auditor.numerics.deviation import furthest
from leantensor.auditor.plain_subject import PlainSubject
from leantensor.auditor.report.data import Cause, Loss
from leantensor.auditor.walk import outputs_of
from leantensor.formats.gguf.file import GgufFile
from leantensor.formats.gguf.flaws import Flaw
from leantensor.formats.gguf.ideal import ideal_subject
from leantensor.formats.gguf.original import HubOriginal
from leantensor.formats.gguf.partners import Partner
from leantensor.formats.gguf.session import Llama, LlamaModel
from leantensor.formats.gguf.settings import flattened, lost_window, wrong_settings
from leantensor.formats.gguf.tokens import wrong_tokens
from leantensor.formats.gguf.weights import Weights
from leantensor.program.dtypes import widen
from leantensor.program.errors import BackendError, list_names

_SAME = 1e-4  # between two runs in float32, at the worst position
_ALIGNED_TOKENS = 32
_ADVICE = (
    "llama.cpp's graph differs from the original's here. Look for a setting that the converter "
    "leaves out, such as a window, or for a newer build."
)
# What is wrong, by whether the tensor ought to be in pairs, and to have 1 added.
_ORDERS = {
    True: "it is unpermuted: its rows are in the original's order, and llama.cpp needs each rotary "
    "pair side by side",
    False: "it is permuted into rotary pairs, and this architecture needs it as it was",
}
_OFFSETS = {
    True: "it is the original's as it was, and this architecture needs 1 added to it",
    False: "it is the original's plus 1, and this architecture needs it as it was",
}
# For each form of GELU that an original may have, ggml's operations of the other, and of that one.
_GELUS = {
    "erf": {"GELU": "GELU_ERF", "GEGLU": "GEGLU_ERF"},
    "tanh": {"GELU_ERF": "GELU", "GEGLU_ERF": "GEGLU"},
}
_ROTATED = re.compile(r"attn_[qk]\.")


@dataclass
class Inspection:
    file: GgufFile
    model: LlamaModel
    llama: Llama
    original: HubOriginal
    folder: Path  # for copies of the file that hold no weights
    progress: Progress
    flaws: list[Flaw] = field(default_factory=list)
    is_whole: bool = False  # whether the graph, with these flaws put right, is the original's

    def __post_init__(self) -> None:
        self._config = flattened(self.original.config)
        derived = (
            {} if (factors := self._rotary_factors()) is None else {"rope_freqs.weight": factors}
        )
        self.weights = Weights(
            self.file, {**self.original.weights, **derived}, self._config["head_dim"], self.progress
        )
        self.flaws += [*self.weights.flaws, *wrong_settings(self.file, self._config)]
        self._copies, self._stand_ins = itertools.count(), _GELUS.get(self.original.gelu or "", {})

    @property
    def changes(self) -> dict[str, Any]:
        return {key: x for each in self.flaws for key, x in each.changes.items()}

    def runnable(self) -> LlamaModel:
        """The file if llama.cpp loads it, or else a copy with all but its weights right."""
        return self._opened(self.changes)

    def check_tokens(self, tokenizer: Any, stops: Collection[int], texts: Sequence[str]) -> None:
        self.progress("comparing the tokens", 0, 1)
        settings = self.changes
        self.flaws += wrong_tokens(
            self.file, lambda x: self._opened(settings | dict(x)), tokenizer, stops, texts
        )

    def check_graph(self, tokens: Sequence[int]) -> Iterator[Finding]:
        """It may add flaws, or take back one that the original's own results refute."""
        self.progress("running the graph with the original's weights", 0, 1)
        if coarse := [x.name for x in self.weights.unpaired if x.storage.name != "F32"]:
            yield Remark(
                f"The graph was not checked: the original has nothing like {list_names(coarse)}.",
                "incomplete",
            )
            return
        settings = [x for x in self.flaws if x.cause == "setting"]
        changes = {key: x for each in settings for key, x in each.changes.items()}
        subject, right = self._ideal(tokens, changes), self.original.outputs(tokens)
        unseen = (x.name for x in self.weights.unpaired if not x.name.startswith("cls"))
        if left := [x for x in unseen if x not in subject.constants]:
            yield Remark(
                f"Neither the original nor this text says if {list_names(left)} is right.",
                "incomplete",
            )
        if window := lost_window(self.file, self._config):
            yield Remark(
                f"The original attends to the last {window:,} tokens, and the file has no window. "
                "Past that length they may differ.",
                "incomplete",
            )
        tried = []
        for each in self._arrangements():
            tried.append((each, errors := self._errors(subject, each, right)))
            if errors is None or errors.max() <= _SAME:
                break
        partners, errors = min(tried, key=lambda x: 0 if x[1] is None else float(np.median(x[1])))
        if errors is None:
            yield Remark(
                "The reference cannot run llama.cpp's graph, so that was not held to the original.",
                "incomplete",
            )
            return
        self.flaws += self._rearranged(partners)
        self.is_whole = bool(errors.max() <= _SAME)
        if not self.is_whole and settings and self._fits_as_it_is(tokens, right):
            self.flaws, self.is_whole = [x for x in self.flaws if x not in settings], True
        if self.is_whole:
            yield from self._other_gelu(subject, tokens, changes, right)
        else:
            first = int((errors > _SAME).argmax())
            yield from self._breaks(
                tokens[: max(first + 4, _ALIGNED_TOKENS)] if not self.model.is_encoder else tokens,
                changes,
                first,
            )

    def _other_gelu(
        self, subject: PlainSubject, tokens: Sequence[int], changes: Mapping[str, Any], right: Array
    ) -> Iterator[Loss]:
        """llama.cpp has one form for each architecture, whatever the original has."""
        if names := [x.name for x in subject.nodes if x.op_type in self._stand_ins]:
            errors = self._errors(self._ideal(tokens, changes, as_it_runs=True), {}, right)
            error = 0.0 if errors is None else float(np.sqrt(np.square(errors).mean()))
            other = "tanh" if self.original.gelu == "erf" else "erf"
            yield Loss(nodes=[f"GELU in its {other} form", *names], error=error)

    def _rotary_factors(self) -> Array | None:
        """Llama 3's scaling is a tensor that divides each rate."""
        rates = self.original.rotary_rates
        if self._config.get("rope_type") != "llama3" or rates is None:
            return None
        plain = self._config["rope_theta"] ** -(np.arange(len(rates)) / len(rates))
        return np.asarray(plain / rates, FLOAT32)

    def _opened(self, changes: Mapping[str, Any]) -> LlamaModel:
        tensors = self.weights.tensors
        if not changes and tensors.keys() == self.file.tensors.keys():
            return self.model
        path = self.folder / f"changed-{next(self._copies)}.gguf"
        self.file.write(path, changes, list(tensors.values()), None)
        return self.llama.open(path, list(tensors), is_encoder=self.model.is_encoder)

    def _ideal(
        self, tokens: Sequence[int], changes: Mapping[str, Any], *, as_it_runs: bool = False
    ) -> PlainSubject:
        give_back_freed_memory()  # for llama.cpp's buffers
        plain = {"flash_attn": "off", "cache_type": "f16"}
        call = self._opened(changes).watched(tokens, 0, [], with_values=False, **plain)
        return ideal_subject(call, {} if as_it_runs else self._stand_ins)

    def _filled(self, subject: PlainSubject, partners: Mapping[str, Partner]) -> PlainSubject:
        weights = {x: self.weights.as_stored(x, partners.get(x)) for x in subject.constants}
        return replace(subject, given={**subject.given, **weights})

    def _errors(
        self, subject: PlainSubject, partners: Mapping[str, Partner], right: Array
    ) -> Array | None:
        """Of each position."""
        got = outputs_of(self._filled(subject, partners)).get(subject.outputs[0])
        if got is None:
            return None
        rows = got.reshape(len(right), -1)[:, : right.shape[1]]
        return np.array([furthest(*x).error for x in zip(rows, right, strict=True)])

    def _fits_as_it_is(self, tokens: Sequence[int], right: Array) -> bool:
        try:
            errors = self._errors(self._ideal(tokens, {}), {}, right)
        except BackendError:
            return False
        return errors is not None and bool(errors.max() <= _SAME)

    def _arrangements(self) -> Iterator[dict[str, Partner]]:
        """A converter treats tensors of one kind alike. Only results tell which way is right."""
        partners, head = self.weights.partners, self.weights.head
        rotated = {n: x for n, x in partners.items() if _ROTATED.search(n)}
        if head <= 2 or any(sum(len(y.rows) for y in x.runs) % head for x in rotated.values()):
            rotated = {}
        norms = {n: x for n, x in partners.items() if n.endswith("norm.weight")}
        usual = (
            sum(bool(x.head) for x in rotated.values()) > len(rotated) / 2,
            sum(bool(x.offset) for x in norms.values()) > len(norms) / 2,
        )
        for is_raised in (usual[1], not usual[1])[: 1 + bool(norms)]:
            for is_paired in (usual[0], not usual[0])[: 1 + bool(rotated)]:
                yield {n: replace(x, head=head * is_paired) for n, x in rotated.items()} | {
                    n: replace(x, offset=float(is_raised)) for n, x in norms.items()
                }

    def _rearranged(self, right: Mapping[str, Partner]) -> Iterator[Flaw]:
        weights, named = self.weights, {x for each in self.flaws for x in each.names}
        flaws: dict[str, Flaw] = {}
        for name, partner in right.items():
            held = weights.partners[name]
            if name in named or (held.head, held.offset) == (partner.head, partner.offset):
                continue
            if error := furthest(weights.right(name), weights.right(name, partner)).error:
                is_order = held.head != partner.head
                text = _ORDERS[bool(partner.head)] if is_order else _OFFSETS[bool(partner.offset)]
                cause: Cause = "weight_permuted" if is_order else "weight"
                first = Flaw([], cause, text, error, originals=partner.weights)
                flaws.setdefault(text, first).names.append(name)
        weights.partners |= right
        return iter(flaws.values())

    def _breaks(
        self, tokens: Sequence[int], changes: Mapping[str, Any], first: int
    ) -> Iterator[Finding]:
        """What llama.cpp computes otherwise. The same in several layers is one culprit."""
        subject = self._filled(self._ideal(tokens, changes), {})
        subject.given = {name: widen(x, FLOAT32) for name, x in subject.given.items()}
        theirs = self.original.counterpart(tokens, subject.outputs[0])
        faults: dict[object, Fault] = {}
        for found in theirs.findings(align_with(subject, theirs, self.progress)):
            if not isinstance(found, Fault):
                yield found
                continue
            culprit = replace(found.culprit, position=first, advice=_ADVICE)
            key = re.sub(r"\d+", "", culprit.nodes[0]), *culprit.op_types
            known = faults.setdefault(
                key, replace(found, culprit=replace(culprit, nodes=[], op_types=[]))
            )
            known.culprit.nodes.append(culprit.nodes[0])
            known.culprit.op_types.append(culprit.op_types[0])
        yield from faults.values()
        if not faults:
            yield Remark(
                f"With the original's weights, llama.cpp's graph leaves the original at position "
                f"{first}, and no node accounts for that.",
                "unexplained",
            )
