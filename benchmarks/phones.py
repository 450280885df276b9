"""The audit of a sound model on a phone's runtime, against converting it once."""

import time
import warnings
from collections.abc import Iterator

import litert_torch
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower

from benchmarks.harness import Row
from benchmarks.phone_models import MODELS
from leantensor.torch import audit_export


def _to_executorch(module: torch.nn.Module, args: tuple[torch.Tensor, ...]) -> object:
    exported = torch.export.export(module, args)
    return (
        to_edge_transform_and_lower(exported, partitioner=[XnnpackPartitioner()])
        .to_executorch()
        .buffer
    )


def rows() -> Iterator[Row]:
    warnings.simplefilter("ignore")
    converters = {
        "executorch": _to_executorch,
        "litert": lambda *x: litert_torch.convert(*x).model_content(),
    }
    for vendor, convert in converters.items():
        small = torch.nn.Conv2d(3, 3, 1).eval(), (torch.ones(1, 3, 4, 4),)
        audit_export(*small, backend=vendor)  # for the imports
        for name, build in MODELS.items():
            built, start = build(), time.perf_counter()
            convert(*built)
            middle = time.perf_counter()
            assert audit_export(*built, backend=vendor).verdict == "clean"
            times = time.perf_counter() - middle, middle - start
            yield Row(
                f"`audit_export`, {name} on {vendor}", "converting it once", *times, "s", 1 / 3
            )
