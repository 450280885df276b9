"""What onnxruntime-genai's builder writes is audited on generated inputs, with nothing left out."""

from pathlib import Path

import numpy as np
import pytest

import leantensor as lt
from tests.auditor.planting import blamed, computing

FOLDER = Path(__file__).parents[1] / "data" / "genai"


@pytest.mark.parametrize("name", ["gpt_oss", "qwen3_5_moe_int4", "llama_cache_int4", "llama_fp16"])
def test_a_sound_model_is_clean(name):
    report = lt.audit(FOLDER / f"{name}.onnx", backend="onnxruntime")
    assert (report.verdict, len(report.unchecked)) == ("clean", 0)


def test_a_model_for_another_provider_is_unchecked_only_where_the_cpu_lacks_a_feature():
    report = lt.audit(FOLDER / "qwen3_webgpu.onnx", backend="onnxruntime")
    assert report.verdict == "incomplete"
    assert {x.op_type for x in report.nodes if x.status != "ok"} == {"GroupQueryAttention"}


def test_a_window_that_drops_the_wrong_token_is_named():
    def kernel(node, operands, run):
        result, *caches = run(operands)
        if node.name == "/model/layers.0/attn/GroupQueryAttention":
            caches = [np.concatenate([operands[3][:, :, :-1], x[:, :, -1:]], 2) for x in caches]
        return [result, *caches]

    report = lt.audit(FOLDER / "gpt_oss.onnx", backend=computing(kernel))
    assert blamed(report) == [("op", "/model/layers.0/attn/GroupQueryAttention")]
