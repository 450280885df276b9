"""The audits of a module. The auditor is imported on first use, and ONNX only for an export."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from leantensor.torch.audits.values import Arguments

if TYPE_CHECKING:
    from leantensor.auditor.driver import Audit
    from leantensor.auditor.gate import MetricFunction
    from leantensor.auditor.report.audit_report import AuditReport
    from leantensor.backends.runner import BackendFunction
    from leantensor.feeds.sets import Inputs
    from leantensor.graph.loader import ModelSource
    from leantensor.torch.audits.sets import ArgumentSets


def audit_export(
    module: torch.nn.Module,
    args: Sequence[Any] | torch.Tensor,
    onnx: "ModelSource | None" = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    backend: "str | BackendFunction | None" = None,
    inputs: "ArgumentSets | None" = None,
    expected: "Inputs | None" = None,
    max_error: float | None = None,
    strict: bool = False,
    time_limit: float | None = None,
    min_agreement: float | None = None,
    min_cosine: float | None = None,
    metric: "MetricFunction | None" = None,
    gate_on: str | Sequence[str] | None = None,
    accept: str | os.PathLike[str] | None = None,
    deep: int | None = None,
    explore: int = 0,
    **export_options: Any,
) -> "AuditReport":
    """Name the operations, modules and source lines at which an export leaves its module.

    Each region of the graph is held to the eager module on the module's own values. A culprit of
    kind "export" computes something else; the runtime's own faults are found as by `audit`.

    Args:
        module: The original. It is left as it is.
        args: Its positional arguments.
        onnx: A file or `onnx.ModelProto` from either exporter, or a `.tflite` or `.pte` file. By
            default the module is exported.
        kwargs: Its keyword arguments.
        backend: The runtime, as for `leantensor.audit`. "executorch" and "litert" convert the
            module with their own converters.
        inputs: Sets of inputs to audit in place of `args`: tuples like it, or mappings or files
            as for `leantensor.audit`.
        expected, max_error, strict, time_limit: As for `leantensor.audit`.
        min_agreement, min_cosine, metric, gate_on, accept, deep, explore: The same.
        **export_options: Passed to `torch.onnx.export`, such as `dynamo` or `dynamic_shapes`.
            With `f`, the audited file is kept there.
    """
    from leantensor.torch.audits.exported.audit import ExportAudit
    from leantensor.torch.audits.phones.choice import phone_audit

    given = module, Arguments.checked(args, kwargs), inputs, onnx, backend
    audit = phone_audit(*given, export_options) or ExportAudit(
        *given, options=export_options, expected=expected
    )
    limits = min_agreement, min_cosine, metric, gate_on, accept, deep
    return _run(audit, expected, max_error, strict, time_limit, *limits, explore=explore)


def audit_compile(
    module: Callable[..., Any],
    args: Sequence[Any] | torch.Tensor,
    *,
    kwargs: Mapping[str, Any] | None = None,
    backward: bool = False,
    calls: Sequence[tuple[Any, ...]] | None = None,
    inputs: "ArgumentSets | None" = None,
    expected: "Inputs | None" = None,
    max_error: float | None = None,
    strict: bool = False,
    time_limit: float | None = None,
    min_agreement: float | None = None,
    min_cosine: float | None = None,
    metric: "MetricFunction | None" = None,
    gate_on: str | Sequence[str] | None = None,
    accept: str | os.PathLike[str] | None = None,
    explore: int = 0,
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
        calls: The positional arguments of later calls, which are made in order after `args`, on
            the same compiled code. By default there are two, with the same shapes.
        inputs: Sets of inputs to audit in place of `args`: tuples like it, or mappings or files
            as for `leantensor.audit`.
        expected, max_error, strict, time_limit: As for `leantensor.audit`.
        min_agreement, min_cosine, metric, gate_on, accept, explore: The same.
        **compile_options: Passed to `torch.compile`, such as `mode`, `dynamic` or `backend`.
    """
    from leantensor.torch.audits.compiled.audit import CompileAudit

    if not callable(module):
        raise TypeError(f"module is a {type(module).__name__}; it must be a module or a function")
    audit = CompileAudit(
        module, Arguments.checked(args, kwargs), inputs, bool(backward), compile_options, calls
    )
    limits = min_agreement, min_cosine, metric, gate_on, accept
    return _run(audit, expected, max_error, strict, time_limit, *limits, explore=explore)


def audit_modules(
    module: Callable[..., Any],
    original: Callable[..., Any],
    args: Sequence[Any] | torch.Tensor,
    *,
    kwargs: Mapping[str, Any] | None = None,
    backward: bool = False,
    inputs: "ArgumentSets | None" = None,
    expected: "Inputs | None" = None,
    max_error: float | None = None,
    strict: bool = False,
    time_limit: float | None = None,
    min_agreement: float | None = None,
    min_cosine: float | None = None,
    metric: "MetricFunction | None" = None,
    gate_on: str | Sequence[str] | None = None,
    accept: str | os.PathLike[str] | None = None,
    deep: int | None = None,
    explore: int = 0,
) -> "AuditReport":
    """Name every place where a module stops computing what its original does.

    The two need share no names or structure. A culprit has the module and the source line on both
    sides, and says if the cause is a weight or a mode. A narrower type is a loss, and no culprit.

    Args:
        module: The port: a module or a function. It is left as it is.
        original: What it should equal. It is left as it is too.
        args: The positional arguments of both. One that refuses them gets the tensors on the
            device of its own weights, and the floats in their type.
        kwargs: Their keyword arguments.
        backward: Hold the gradients to the original's too, and name where one is cut.
        inputs: Sets of inputs to audit in place of `args`: tuples like it, or mappings or files
            as for `leantensor.audit`.
        expected, max_error, strict, time_limit: As for `leantensor.audit`.
        min_agreement, min_cosine, metric, gate_on, accept, deep, explore: The same.
    """
    from leantensor.torch.audits.ported.audit import PortAudit

    audit = PortAudit(module, original, Arguments.checked(args, kwargs), inputs, bool(backward))
    limits = min_agreement, min_cosine, metric, gate_on, accept, deep
    return _run(audit, expected, max_error, strict, time_limit, *limits, explore=explore)


def _run(audit: "Audit", expected: "Inputs | None", *gate: Any, explore: int) -> "AuditReport":
    from leantensor.auditor.driver import run_audit
    from leantensor.auditor.gate import Gate

    return run_audit(audit, replace(Gate(*gate), explore=explore), expected)
