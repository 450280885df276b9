"""DETR with the ResNet of `transformers` as its backbone, so that timm is not needed."""

import re

from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

_REPOSITORY = "facebook/detr-resnet-50"
_FROM_TIMM = {
    r"model\.conv1": "model.embedder.embedder.convolution",
    r"model\.bn1": "model.embedder.embedder.normalization",
    r"layer(\d)\.": lambda found: f"encoder.stages.{int(found[1]) - 1}.layers.",
    r"conv(\d)": lambda found: f"layer.{int(found[1]) - 1}.convolution",
    r"bn(\d)": lambda found: f"layer.{int(found[1]) - 1}.normalization",
    r"downsample\.0": "shortcut.convolution",
    r"downsample\.1": "shortcut.normalization",
}


def _renamed(name: str) -> str:
    for pattern, replacement in _FROM_TIMM.items() if "backbone" in name else ():
        name = re.sub(pattern, replacement, name)
    return name


def load_detr() -> DetrForObjectDetection:
    stored = load_file(hf_hub_download(_REPOSITORY, "model.safetensors"))
    network, report = DetrForObjectDetection.from_pretrained(
        None,
        config=DetrConfig(backbone_config=ResNetConfig(out_features=["stage4"]), num_labels=91),
        state_dict={_renamed(name): weight for name, weight in stored.items()},
        attn_implementation="eager",
        output_loading_info=True,
    )
    if report["missing_keys"]:
        raise ValueError(f"{_REPOSITORY} has no weight for {min(report['missing_keys'])}")
    return network
