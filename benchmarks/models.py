"""The real models that the benchmarks run on, downloaded from the Hugging Face Hub once."""

import warnings
from collections import OrderedDict
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from huggingface_hub import hf_hub_download

if TYPE_CHECKING:
    import torch

CACHE = Path(__file__).resolve().parent.parent / ".cache"


def minilm() -> Path:
    """all-MiniLM-L6-v2: int64 `input_ids`, `attention_mask`, `token_type_ids` (batch, tokens)."""
    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))


def resnet18() -> Path:
    """timm's resnet18.a1_in1k, exported: float32 `image` (batch, 3, 224, 224) to `logits`."""
    path = CACHE / "resnet18.onnx"
    if not path.exists():
        _export_resnet18(path)
    return path


def _export_resnet18(path: Path) -> None:
    # Imported here, so that torch stays out of the memory that a benchmark measures.
    import torch

    _export(resnet18_module(), "image", torch.zeros(1, 3, 224, 224), {0: "batch"}, path)


def resnet18_module() -> "torch.nn.Module":
    from safetensors.torch import load_file

    network = _build_resnet18().eval()
    weights = hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")
    network.load_state_dict(load_file(weights))
    return network


def _export(
    network: "torch.nn.Module", name: str, example: "torch.Tensor", axes: dict[int, str], path: Path
) -> None:
    import torch

    path.parent.mkdir(exist_ok=True)
    partial = path.with_suffix(".partial")
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network.eval(),
            (example,),
            str(partial),
            input_names=[name],
            output_names=["logits"],
            dynamic_axes={name: axes, "logits": axes},
            opset_version=17,
            dynamo=False,
        )
    partial.replace(path)


def _build_resnet18() -> "torch.nn.Module":
    """ResNet-18 under timm's parameter names."""
    import torch
    from torch import nn

    class Block(nn.Module):
        def __init__(self, channels_in: int, channels: int) -> None:
            super().__init__()
            stride = channels // channels_in
            self.conv1 = nn.Conv2d(channels_in, channels, 3, stride, 1, bias=False)
            self.bn1 = nn.BatchNorm2d(channels)
            self.conv2 = nn.Conv2d(channels, channels, 3, 1, 1, bias=False)
            self.bn2 = nn.BatchNorm2d(channels)
            self.downsample = nn.Sequential()
            if stride > 1:
                self.downsample.append(nn.Conv2d(channels_in, channels, 1, stride, bias=False))
                self.downsample.append(nn.BatchNorm2d(channels))

        def forward(self, x: torch.Tensor) -> torch.Tensor:
            residual = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
            return torch.relu(residual + self.downsample(x))

    def stage(channels_in: int, channels: int) -> nn.Module:
        return nn.Sequential(Block(channels_in, channels), Block(channels, channels))

    return nn.Sequential(
        OrderedDict(
            conv1=nn.Conv2d(3, 64, 7, 2, 3, bias=False),
            bn1=nn.BatchNorm2d(64),
            act1=nn.ReLU(),
            maxpool=nn.MaxPool2d(3, 2, 1),
            layer1=stage(64, 64),
            layer2=stage(64, 128),
            layer3=stage(128, 256),
            layer4=stage(256, 512),
            pool=nn.AdaptiveAvgPool2d(1),
            flatten=nn.Flatten(),
            fc=nn.Linear(512, 1000),
        )
    )


def token_inputs(batch: int, tokens: int) -> dict[str, np.ndarray]:
    """MiniLM's inputs, with the last third of the last sentence padded."""
    ids = np.random.default_rng(0).integers(1000, 30_000, (batch, tokens))
    mask = np.ones_like(ids)
    mask[-1, tokens * 2 // 3 :] = 0
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}


def quantised_minilm() -> Path:
    return Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"))


def piper() -> Path:
    """A VITS voice, with random operators that `piper_inputs` scales to nothing."""
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    return Path(hf_hub_download("rhasspy/piper-voices", voice))


def piper_inputs() -> dict[str, np.ndarray]:
    phonemes = np.random.default_rng(0).integers(10, 60, (1, 20))
    return {"input": phonemes, "input_lengths": np.array([20]), "scales": np.float32([0, 1, 0])}


def distilgpt2() -> Path:
    """distilgpt2, exported: int64 `input_ids` (batch, tokens) to `logits`."""
    path = CACHE / "distilgpt2.onnx"
    if not path.exists():
        import torch
        from transformers import AutoModelForCausalLM

        class Logits(torch.nn.Module):
            def __init__(self) -> None:
                super().__init__()
                name = "distilbert/distilgpt2"
                self.model = AutoModelForCausalLM.from_pretrained(name, attn_implementation="eager")

            def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
                mask = torch.ones_like(input_ids)
                return self.model(input_ids, attention_mask=mask, use_cache=False).logits

        example = torch.ones(2, 16, dtype=torch.int64)
        _export(Logits(), "input_ids", example, {0: "batch", 1: "tokens"}, path)
    return path
