"""SmolLM2 and MiniLM, as llama.cpp's own tools convert them."""

import pytest

import leantensor as lt
from benchmarks import llama_cpp
from benchmarks.exporters import SMOLLM2
from benchmarks.language import SEEN
from tests.gguf_audit.slow.test_tiny_models import assert_clean, edited


def audit(path, original=SMOLLM2):
    backend = f"llama.cpp:lib={llama_cpp.build()},threads=1"
    return lt.audit(path, original=original, text=SEEN[:200], backend=backend)


@pytest.mark.parametrize(
    ("kind", "least", "most"),
    [("F32", 0, 1e-4), ("F16", 0, 1e-4), ("Q8_0", 5e-4, 0.01), ("Q4_K_M", 0.02, 0.15)],
)
def test_smollm2_is_clean(kind, least, most):
    assert_clean(report := audit(llama_cpp.smollm2(kind)))
    assert least < report.language.kl < most


def test_minilm_is_clean():
    assert_clean(report := audit(llama_cpp.minilm(), llama_cpp.MINILM))
    assert report.outputs[0].cosine > 0.9999


def test_faults_that_cost_less_than_the_types_do_are_named(tmp_path):
    def zero(raw):
        raw["blk.17.ffn_down.weight"][300, :144] = 0

    epsilon = "llama.attention.layer_norm_rms_epsilon"
    path = edited(llama_cpp.smollm2("Q4_K_M"), tmp_path / "f.gguf", {epsilon: 1e-6}, zero)
    assert sorted(x.nodes for x in audit(path).culprits) == [["blk.17.ffn_down.weight"], [epsilon]]
