"""Modules for phones, each with its arguments."""

from collections import OrderedDict
from collections.abc import Callable

import torch

from benchmarks.models import resnet18_module, token_inputs
from benchmarks.zoo.mobilenet import untrained_mobilenet

Built = tuple[torch.nn.Module, tuple[torch.Tensor, ...]]


def _images(count: int = 1) -> torch.Tensor:
    return torch.randn(count, 3, 224, 224, generator=torch.Generator().manual_seed(count))


class _Encoder(torch.nn.Module):
    def __init__(self) -> None:
        from transformers import AutoModel

        super().__init__()
        self.model = AutoModel.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return self.model(ids, mask).last_hidden_state


def _mobilenet() -> Built:
    """ExecuTorch fails on a weight whose name starts with a digit, as a bare Sequential's do."""
    network = untrained_mobilenet([_images(4).numpy()])
    return torch.nn.Sequential(OrderedDict(network=network)).eval(), (_images(),)


MODELS: dict[str, Callable[[], Built]] = {
    "ResNet-18": lambda: (resnet18_module(), (_images(),)),
    "MobileNetV3": _mobilenet,
    "MiniLM": lambda: (
        _Encoder().eval(),
        tuple(map(torch.tensor, token_inputs(2, 19).values()))[:2],
    ),
}
