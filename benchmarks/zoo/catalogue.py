"""What the zoo audits."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from benchmarks import models
from benchmarks.zoo import sources
from benchmarks.zoo.cache import File
from benchmarks.zoo.converting import (
    dynamic_int8,
    float16,
    four_bit,
    fused_by_a_session,
    optimised,
    static_int8,
)
from benchmarks.zoo.samples import piper_phonemes

SCRIPT, DYNAMO, BY_HAND = "TorchScript", "dynamo", "built directly"


class Entry(NamedTuple):
    name: str
    family: str
    job: str
    exporter: str
    model: File
    inputs: File
    form: str = "float32"
    original: File | None = None
    backend: str = "onnxruntime"
    verdicts: tuple[str, ...] = ("clean",)
    fails_a_search: bool = False  # as docs/zoo.md confirms

    def copy(self, suffix: str, form: str, model: File) -> "Entry":
        """A converted model, to be held to this one."""
        return self._replace(
            name=f"{self.name}_{suffix}", form=form, model=model, original=self.model
        )

    def converted(
        self, suffix: str, form: str, convert: Callable[..., File], *arguments: object
    ) -> "Entry":
        return self.copy(suffix, form, convert(f"{self.name}_{suffix}", self.model, *arguments))

    def confirmed(self, verdict: str) -> "Entry":
        """With a verdict that docs/zoo.md confirms. Other processors may not have the fault."""
        return self._replace(verdicts=("clean", verdict))

    def on_openvino(self) -> "Entry":
        form, backend = f"{self.form}, on OpenVINO", "openvino:precision=f32"
        return self._replace(name=f"{self.name}_openvino", form=form, backend=backend)


def _text() -> Iterator[Entry]:
    minilm = Entry("minilm", "MiniLM", "text", SCRIPT, models.minilm, sources.bert_tokens)
    yield minilm
    yield minilm.converted("float16", "float16", float16)
    int8 = minilm.copy("int8", "int8, dynamic", models.quantised_minilm)
    yield int8
    yield int8.converted("fused", "int8, dynamic, fused", fused_by_a_session)
    reranker = Entry(
        "reranker", "MiniLM reranker", "text", DYNAMO, sources.reranker, sources.bert_tokens
    )
    yield reranker
    yield reranker.converted("float16", "float16", float16)
    bert = Entry(
        "distilbert", "DistilBERT", "text", SCRIPT, sources.distilbert, sources.distilbert_tokens
    )
    yield bert
    fused = bert.converted("optimised", "float32, optimised", optimised, "bert", 12, 768)
    yield fused._replace(fails_a_search=True)
    yield fused.converted("float16", "float16, optimised", float16)
    yield fused.converted("int8", "int8, dynamic, optimised", dynamic_int8)
    t5 = Entry("t5", "T5-small", "text", SCRIPT, sources.t5, sources.t5_tokens)
    yield t5
    yield t5.on_openvino()
    yield t5.converted("optimised", "float32, optimised", optimised, "t5", 8, 512)
    yield t5.converted("4bit", "4-bit", four_bit)
    flan = Entry(
        "flan_t5_encoder",
        "FLAN-T5-small encoder",
        "text",
        SCRIPT,
        sources.flan_t5_encoder,
        sources.t5_encoder_tokens,
    )
    yield flan
    yield flan.converted("float16", "float16", float16).confirmed("faulty")
    yield Entry("distilgpt2", "DistilGPT2", "text", SCRIPT, models.distilgpt2, sources.gpt2_tokens)
    smol = Entry(
        "smollm2", "SmolLM2-135M, one step", "text", BY_HAND, sources.smollm2, sources.smollm2_step
    )
    yield smol
    small = smol.converted("4bit", "4-bit, int8 activations", four_bit, 4)
    yield small._replace(fails_a_search=True)


def _vision() -> Iterator[Entry]:
    resnet = Entry("resnet18", "ResNet-18", "vision", SCRIPT, models.resnet18, sources.cat_image)
    yield resnet
    yield resnet.converted("float16", "float16", float16)
    yield resnet.converted("fused", "float32, fused", fused_by_a_session)
    yield resnet.converted(
        "qoperator", "int8, static operators", static_int8, "QOperator", True
    ).confirmed("faulty")
    mobile = Entry(
        "mobilenetv3",
        "MobileNetV3-Small, untrained",
        "vision",
        SCRIPT,
        sources.mobilenetv3,
        sources.cat_image,
    )
    yield mobile
    yield mobile.converted("qdq", "int8, static QDQ", static_int8, "QDQ").confirmed("faulty")
    resnet = Entry("resnet50", "ResNet-50", "vision", DYNAMO, sources.resnet50, sources.cat_pixels)
    yield resnet
    yield resnet.on_openvino()
    dino = Entry("dinov2", "DINOv2-small", "vision", DYNAMO, sources.dinov2, sources.cat_pixels)
    yield dino
    yield dino.converted("float16", "float16", float16)
    yield Entry("detr", "DETR", "detection", SCRIPT, sources.detr, sources.astronaut_pixels)


def _speech() -> Iterator[Entry]:
    yield Entry(
        "whisper_encoder",
        "Whisper-tiny encoder",
        "speech",
        SCRIPT,
        sources.whisper_encoder,
        sources.whisper_features,
    )
    yield Entry("wav2vec2", "wav2vec 2.0", "speech", DYNAMO, sources.wav2vec2, sources.waveform)
    yield Entry("piper", "Piper", "speech", SCRIPT, models.piper, piper_phonemes).confirmed(
        "incomplete"
    )
    kokoro = Entry("kokoro", "Kokoro", "speech", SCRIPT, sources.kokoro, sources.kokoro_phonemes)
    yield kokoro
    # Rounding alone changes its whole output, so the original's says nothing.
    yield kokoro._replace(name="kokoro_int8", form="int8, dynamic", model=sources.kokoro_int8)


ENTRIES = {entry.name: entry for entry in (*_text(), *_vision(), *_speech())}
