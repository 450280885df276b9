"""Language models as Optimum and onnxruntime-genai's builder write them, made once and kept."""

import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import onnx
from huggingface_hub import snapshot_download

from benchmarks.models import CACHE
from benchmarks.zoo.cache import File, cached

SMOLLM2, T5, WHISPER = (
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "google-t5/t5-small",
    "openai/whisper-tiny",
)
# Optimum needs an older transformers than the rest of the project, so it has a folder of its own.
_OPTIMUM = (
    "optimum==2.1.0 optimum-onnx==0.1.0 "
    "transformers==4.57.6 huggingface_hub==0.36.2 tokenizers==0.22.2"
)
_GENAI = "onnxruntime-genai==0.18.0"


def _run(packages: str, module: str, *arguments: object) -> None:
    target = CACHE / packages.partition("==")[0]
    if not target.exists():
        staged = target.with_suffix(f".{os.getpid()}")
        install = "install", "--quiet", "--no-deps", "--target", staged, *packages.split()
        subprocess.run([sys.executable, "-m", "pip", *install], check=True)
        if not target.exists():
            staged.rename(target)
    environment = {**os.environ, "PYTHONPATH": str(target)}
    subprocess.run(
        [sys.executable, "-m", module, *map(str, arguments)], env=environment, check=True
    )


def source_of(repository: str) -> str:
    wanted = ["*.json", "*.txt", "*.model", "*.jinja", "model.safetensors"]
    others = ["onnx/*", "openvino/*", "runs/*"]
    return snapshot_download(repository, allow_patterns=wanted, ignore_patterns=others)


def _folder(name: str, write: Callable[[Path], object]) -> File:
    def afresh(folder: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)
        write(folder)

    return cached(name, afresh)


def _by_optimum(name: str, repository: str, task: str) -> File:
    def write(folder: Path) -> None:
        given = "--model", source_of(repository), "--task", f"{task}-with-past", folder
        _run(_OPTIMUM, "optimum.commands.optimum_cli", "export", "onnx", *given)

    return _folder(name, write)


def _by_genai(precision: str) -> File:
    def write(folder: Path) -> None:
        given = "-i", source_of(SMOLLM2), "-o", folder, "-c", folder / "cache", "-p", precision
        options = "-e", "cpu", "--extra_options", "hf_token=false"
        _run(_GENAI, "onnxruntime_genai.models.builder", *given, *options)

    return _folder(f"smollm2_genai_{precision}", write)


def _in_four_bits(folder: Path) -> None:
    """Symmetric blocks of 32, as ONNX Runtime's quantiser makes them by default."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    shutil.copytree(smollm2_optimum(), folder, ignore=shutil.ignore_patterns("*.onnx*"))
    model = onnx.load(smollm2_optimum() / "model.onnx")
    (quantiser := MatMulNBitsQuantizer(model, block_size=32, is_symmetric=True)).process()
    quantiser.model.topological_sort()
    onnx.save(quantiser.model.model, folder / "model.onnx")


smollm2_optimum = _by_optimum("smollm2_optimum", SMOLLM2, "text-generation")
smollm2_optimum_4bit = _folder("smollm2_optimum_4bit", _in_four_bits)
smollm2_genai, smollm2_genai_4bit = _by_genai("fp32"), _by_genai("int4")
t5_optimum = _by_optimum("t5_optimum", T5, "text2text-generation")
whisper_optimum = _by_optimum("whisper_optimum", WHISPER, "automatic-speech-recognition")
