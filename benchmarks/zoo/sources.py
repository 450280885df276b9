"""The float32 models and their inputs."""

import json
from pathlib import Path

import numpy as np
import onnx

from benchmarks.zoo import llama
from benchmarks.zoo.cache import arrays, downloaded, model
from benchmarks.zoo.exporting import export, pretrained
from benchmarks.zoo.samples import (
    PHONEMES,
    SAMPLE_RATE,
    SENTENCES,
    calibration_photographs,
    photograph,
    speech,
    tokens,
)

_DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_T5 = "google-t5/t5-small"
_SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
_WHISPER = "openai/whisper-tiny"
_KOKORO = "onnx-community/Kokoro-82M-v1.0-ONNX"
_HIDDEN = "last_hidden_state"


@arrays
def bert_tokens() -> dict[str, np.ndarray]:
    return tokens("Xenova/all-MiniLM-L6-v2", SENTENCES, "token_type_ids")


@arrays
def distilbert_tokens() -> dict[str, np.ndarray]:
    return tokens(_DISTILBERT, SENTENCES)


@arrays
def t5_encoder_tokens() -> dict[str, np.ndarray]:
    return tokens(_T5, [f"translate English to German: {x}" for x in SENTENCES])


@arrays
def t5_tokens() -> dict[str, np.ndarray]:
    begun = tokens(_T5, ["<pad> Der Ausschuss traf sich am", "<pad> Ich habe diesen Film gar"])
    return {**np.load(t5_encoder_tokens()), "decoder_input_ids": begun["input_ids"][:, :5]}


@arrays
def gpt2_tokens() -> dict[str, np.ndarray]:
    return {"input_ids": tokens("distilbert/distilgpt2", SENTENCES[:1])["input_ids"]}


@arrays
def smollm2_step() -> dict[str, np.ndarray]:
    return llama.decoding_step(smollm2(), tokens(_SMOLLM, SENTENCES[:1])["input_ids"][:, :-2])


@arrays
def cat_image() -> dict[str, np.ndarray]:
    return {"image": photograph("chelsea")}


@arrays
def cat_pixels() -> dict[str, np.ndarray]:
    return {"pixel_values": photograph("chelsea")}


@arrays
def astronaut_pixels() -> dict[str, np.ndarray]:
    return {"pixel_values": photograph("astronaut", 320)}


@arrays
def whisper_features() -> dict[str, np.ndarray]:
    from transformers import WhisperFeatureExtractor

    extract = WhisperFeatureExtractor.from_pretrained(_WHISPER)
    return dict(extract(speech(), sampling_rate=SAMPLE_RATE, return_tensors="np"))


@arrays
def waveform() -> dict[str, np.ndarray]:
    sound = speech()[None, : 2 * SAMPLE_RATE]
    return {"input_values": (sound - sound.mean()) / sound.std()}


@arrays
def kokoro_phonemes() -> dict[str, np.ndarray]:
    table = json.loads(downloaded(_KOKORO, "tokenizer.json")().read_text())["model"]["vocab"]
    ids = [0, *(table[x] for x in PHONEMES.split()[1]), 0]
    # A seeded style stands in for a voice file.
    style = np.random.default_rng(0).normal(0, 0.1, (1, 256))
    return {"input_ids": [ids], "style": np.float32(style), "speed": np.float32([2])}


@model
def smollm2(path: Path) -> None:
    onnx.save(llama.decoder(_SMOLLM), path)


@model
def mobilenetv3(path: Path) -> None:
    from benchmarks.zoo.mobilenet import untrained_mobilenet

    network = untrained_mobilenet(calibration_photographs())
    export(network, cat_image, path, ("logits",), call=lambda network, image: network(image))


@model
def detr(path: Path) -> None:
    from benchmarks.zoo.detr import load_detr

    export(load_detr(), astronaut_pixels, path, ("logits", "pred_boxes"))


distilbert = pretrained(
    "distilbert", "AutoModelForSequenceClassification", _DISTILBERT, distilbert_tokens, "logits"
)
reranker = pretrained(
    "reranker",
    "AutoModelForSequenceClassification",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    bert_tokens,
    "logits",
    dynamo=True,
)
t5 = pretrained("t5", "T5ForConditionalGeneration", _T5, t5_tokens, "logits")
flan_t5_encoder = pretrained(
    "flan_t5_encoder", "T5EncoderModel", "google/flan-t5-small", t5_encoder_tokens, _HIDDEN
)
t5_encoder = pretrained("t5_encoder", "T5EncoderModel", _T5, t5_encoder_tokens, _HIDDEN)
whisper_encoder = pretrained(
    "whisper_encoder", "WhisperModel", _WHISPER, whisper_features, _HIDDEN, part=lambda x: x.encoder
)
wav2vec2 = pretrained(
    "wav2vec2", "Wav2Vec2ForCTC", "facebook/wav2vec2-base-960h", waveform, "logits", dynamo=True
)
resnet50 = pretrained(
    "resnet50",
    "AutoModelForImageClassification",
    "microsoft/resnet-50",
    cat_pixels,
    "logits",
    dynamo=True,
)
dinov2 = pretrained(
    "dinov2", "AutoModel", "facebook/dinov2-small", cat_pixels, _HIDDEN, dynamo=True
)
kokoro = downloaded(_KOKORO, "onnx/model.onnx")
kokoro_int8 = downloaded(_KOKORO, "onnx/model_quantized.onnx")
