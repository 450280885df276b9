"""`audit_export` and `audit_compile`. The auditor, and ONNX with it, is imported on first use."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from leantensor.auditor.report.audit_report import AuditReport
    from leantensor.backends.runner import BackendFunction
    from leantensor.graph.loader import ModelSource


def audit_export(
    module: torch.nn.Module,
    args: Sequence[Any] | torch.Tensor,
    onnx: "ModelSource | None" = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    backend: "str | BackendFunction | None" = None,
    **export_options: Any,
) -> "AuditReport":
    """Name the operations, modules and source lines at which an ONNX export leaves its module.

    Each region of the graph is held to the eager module on the module's own values. A culprit of
    kind "export" computes something else; the runtime's own faults are found as by `audit`.

    Args:
        module: The original. It is left as it is.
        args: Its positional arguments.
        onnx: A file or `onnx.ModelProto` from either exporter. By default the module is exported.
        kwargs: Its keyword arguments.
        backend: The runtime, as for `leantensor.audit`.
        **export_options: Passed to `torch.onnx.export`, such as `dynamo` or `dynamic_shapes`.
    """
    from leantensor.torch.audits.exported.audit import run_export_audit
    from leantensor.torch.audits.values import Arguments

    arguments = Arguments.checked(args, kwargs)
    return run_export_audit(module, arguments, onnx, backend, export_options, lambda *_: None)


def audit_compile(
    module: Callable[..., Any],
    args: Sequence[Any] | torch.Tensor,
    *,
    kwargs: Mapping[str, Any] | None = None,
    backward: bool = False,
    **compile_options: Any,
) -> "AuditReport":
    """Name the operations, modules and source lines that `torch.compile` gets wrong.

    Outputs, changed buffers and changed inputs are judged against float64, so a result that is
    only rounded differently is no fault. The caller's grad mode and autocast apply.

    Args:
        module: A module or a function. It is left as it is.
        args: Its positional arguments.
        kwargs: Its keyword arguments.
        backward: Judge the gradients too. This turns grad mode on for the audit.
        **compile_options: Passed to `torch.compile`, such as `mode`, `dynamic` or `backend`.
    """
    from leantensor.torch.audits.compiled.audit import run_compile_audit
    from leantensor.torch.audits.values import Arguments

    if not callable(module):
        raise TypeError(f"module is a {type(module).__name__}; it must be a module or a function")
    arguments = Arguments.checked(args, kwargs)
    return run_compile_audit(module, arguments, bool(backward), compile_options, lambda *_: None)
