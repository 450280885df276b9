"""Pretrained models, as their exporters write them."""

import numpy as np
import onnx
import pytest
import soundfile
import torch
import transformers
from PIL import Image

import leantensor as lt
from benchmarks import exporters
from benchmarks.language import PROMPT, UNSEEN, plain_kl
from benchmarks.models import minilm
from benchmarks.zoo.samples import speech

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def assert_clean(report):
    assert (report.verdict, report.culprits, report.unchecked) == ("clean", [], []), str(report)


@pytest.mark.parametrize("exporter", ["optimum", "genai"])
def test_smollm2_is_clean_in_float32_and_in_4_bits(exporter):
    wide, narrow = (getattr(exporters, f"smollm2_{exporter}{x}")() for x in ("", "_4bit"))
    assert_clean(report := lt.audit(wide, original=exporters.SMOLLM2, prompts=PROMPT, steps=8))
    assert report.language.kl < 1e-9
    assert report.language.text == report.language.original_text
    assert report.language.text.startswith("The sky")
    text = UNSEEN[:120]
    assert_clean(report := lt.audit(narrow, original=exporters.SMOLLM2, text=text))
    assert report.language.kl == pytest.approx(plain_kl(narrow / "model.onnx", text), rel=0.01)


def test_t5_translates_merged_and_in_two_files():
    prompt = "translate English to German: The house is wonderful."
    for model in (folder := exporters.t5_optimum(), folder / "decoder_with_past_model.onnx"):
        assert_clean(report := lt.audit(model, original=exporters.T5, prompts=prompt))
        assert report.language.text == "Das Haus ist wunderbar."


def test_whisper_transcribes_sound_at_another_rate_in_stereo(tmp_path):
    soundfile.write(tmp_path / "fox.flac", np.repeat(speech(), 2)[:, None] * [1, 0.5], 32_000)
    report = lt.audit(
        exporters.whisper_optimum(), original=exporters.WHISPER, audio=tmp_path / "fox.flac"
    )
    assert_clean(report)
    assert "quick brown" in report.language.text
    assert report.language.kl < 1e-9


def test_an_encoder_takes_prompts():
    report = lt.audit(minilm(), original=MINILM, prompts=["A cat sat.", PROMPT], min_cosine=0.9999)
    assert_clean(report)
    assert (report.ok, report.input_sets, report.language) == (True, ["prompt 1", "prompt 2"], None)


def test_a_classifier_takes_pictures_and_its_wrong_weight_is_named(tmp_path):
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 16,
    }
    config = transformers.ViTConfig(
        image_size=16, patch_size=8, num_labels=5, initializer_range=0.3, **sizes
    )
    model = transformers.ViTForImageClassification(config).eval()
    model.save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(
        '{"image_processor_type": "ViTImageProcessor", "size": 16}'
    )
    files = [tmp_path / "a.png", tmp_path / "b.jpg"]
    for file, mode in zip(files, ("RGBA", "L"), strict=True):
        Image.fromarray(
            np.random.default_rng(0).integers(256, size=(30, 20, 3), dtype=np.uint8)
        ).convert(mode).save(file)
    path, names = tmp_path / "m.onnx", {"input_names": ["image"], "output_names": ["logits"]}
    torch.onnx.export(model, torch.ones(1, 3, 16, 16), path, dynamo=False, **names)
    assert_clean(report := lt.audit(path, original=tmp_path, images=files, deep=1))
    assert (report.outputs[0].agreement, report.outputs[0].samples) == (1, 2)
    proto = onnx.load(path)
    (weight,) = (x for x in proto.graph.initializer if x.name == "classifier.weight")
    weight.CopyFrom(
        onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(weight)[::-1], weight.name)
    )
    (culprit,) = lt.audit(proto, original=tmp_path, images=files[0]).culprits
    assert (culprit.original_module, culprit.cause) == ("classifier", "weight_permuted")
