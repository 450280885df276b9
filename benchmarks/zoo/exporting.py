"""Exports from PyTorch, with either exporter."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from benchmarks.zoo.cache import File, cached

if TYPE_CHECKING:
    import torch


def export(
    network: "torch.nn.Module",
    inputs: File,
    path: Path,
    outputs: tuple[str, ...],
    *,
    dynamo: bool = False,
    call: Callable[..., Any] | None = None,
) -> None:
    """`call` gets the network and its inputs by name, and returns the outputs."""
    import torch

    feeds = {name: torch.from_numpy(x) for name, x in np.load(inputs()).items()}

    class Positional(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = network

        def forward(self, *values: torch.Tensor) -> Any:
            named = dict(zip(feeds, values, strict=True))
            if call:
                return call(self.model, **named)
            result = self.model(**named)
            return tuple(result[name] for name in outputs)

    # Token ids keep their batch and length open, as in the exports that people ship.
    axes = {
        name: {0: "batch", 1: "target" if name.startswith("decoder") else "tokens"}
        for name, x in feeds.items()
        if not x.is_floating_point()
    }
    options = {"external_data": False} if dynamo else {"opset_version": 17, "dynamic_axes": axes}
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        torch.onnx.export(
            Positional().eval(),
            tuple(feeds.values()),
            str(path),
            input_names=list(feeds),
            output_names=list(outputs),
            dynamo=dynamo,
            verbose=False,
            **options,
        )


def pretrained(
    name: str,
    class_name: str,
    repository: str,
    inputs: File,
    *outputs: str,
    dynamo: bool = False,
    part: Callable[[Any], Any] = lambda network: network,
) -> File:
    """A model of the `transformers` library, or a part of one."""

    def write(path: Path) -> None:
        import torch
        import transformers

        network = getattr(transformers, class_name).from_pretrained(
            repository, attn_implementation="eager", dtype=torch.float32
        )
        for module in network.modules():
            if hasattr(module, "config"):
                module.config.use_cache = False
        export(part(network), inputs, path, outputs, dynamo=dynamo)

    return cached(f"{name}.onnx", write)
