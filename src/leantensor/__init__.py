"""Tensor work without the temporaries, and proof that it is right."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

if _TYPE_CHECKING:
    from leantensor import masked, ops, optim
    from leantensor.auditor.report.audit_report import AuditReport
    from leantensor.comparison.assertions.allclose import assert_allclose
    from leantensor.comparison.assertions.api import assert_close
    from leantensor.comparison.statistics import Comparison, compare
    from leantensor.entry.api import audit
    from leantensor.graph.dumps import TensorDump, keep_tensors
    from leantensor.inference.model import GraphModel
    from leantensor.kernels.cpu.base.threads import get_num_threads, set_num_threads
    from leantensor.repairer.api import repair
    from leantensor.repairer.report.repair_report import RepairReport
    from leantensor.segment.bags import embedding_bag
    from leantensor.segment.gradients import sparse_segment_grad, sparse_segment_weights_grad
    from leantensor.segment.reductions import (
        segment_max,
        segment_mean,
        segment_min,
        segment_sqrt_n,
        segment_sum,
        sparse_segment_max,
        sparse_segment_mean,
        sparse_segment_min,
        sparse_segment_sqrt_n,
        sparse_segment_sum,
    )
    from leantensor.segment.softmax import segment_softmax
    from leantensor.sparse.slices import IndexedSlices
    from leantensor.sparse.tensor import SparseTensor

__version__ = "0.1.0"

__all__ = [
    "AuditReport",
    "Comparison",
    "GraphModel",
    "IndexedSlices",
    "RepairReport",
    "SparseTensor",
    "TensorDump",
    "assert_allclose",
    "assert_close",
    "audit",
    "compare",
    "embedding_bag",
    "get_num_threads",
    "keep_tensors",
    "masked",
    "ops",
    "optim",
    "repair",
    "segment_max",
    "segment_mean",
    "segment_min",
    "segment_softmax",
    "segment_sqrt_n",
    "segment_sum",
    "set_num_threads",
    "sparse_segment_grad",
    "sparse_segment_max",
    "sparse_segment_mean",
    "sparse_segment_min",
    "sparse_segment_sqrt_n",
    "sparse_segment_sum",
    "sparse_segment_weights_grad",
]

# A name is imported on first use, so that nobody waits for onnx or LLVM who does not need them.
_HOMES = {
    "entry.api": "audit",
    "auditor.report.audit_report": "AuditReport",
    "comparison.assertions.allclose": "assert_allclose",
    "comparison.assertions.api": "assert_close",
    "comparison.statistics": "Comparison compare",
    "graph.dumps": "TensorDump keep_tensors",
    "inference.model": "GraphModel",
    "kernels.cpu.base.threads": "get_num_threads set_num_threads",
    "repairer.api": "repair",
    "repairer.report.repair_report": "RepairReport",
    "sparse.tensor": "SparseTensor",
    "sparse.slices": "IndexedSlices",
    "segment.bags": "embedding_bag",
    "segment.gradients": "sparse_segment_grad sparse_segment_weights_grad",
    "segment.softmax": "segment_softmax",
    "segment.reductions": (
        "segment_sum segment_mean segment_sqrt_n segment_max segment_min sparse_segment_sum "
        "sparse_segment_mean sparse_segment_sqrt_n sparse_segment_max sparse_segment_min"
    ),
}
_SUBMODULES = ("masked", "ops", "optim")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if not _TYPE_CHECKING:  # or a type checker would accept any name

    def __getattr__(name: str) -> object:
        if name in _SUBMODULES:
            return _import_module(f"{__name__}.{name}")
        for home, names in _HOMES.items():
            if name in names.split():
                globals()[name] = value = getattr(_import_module(f"{__name__}.{home}"), name)
                return value
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
