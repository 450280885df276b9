"""Call `torch.onnx.export` without leaving a mark on the module."""

import inspect
import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import (
    ExitStack,
    contextmanager,
    nullcontext,
    redirect_stderr,
    redirect_stdout,
    suppress,
)
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from leantensor.arrays.torch_internals import pytree
from leantensor.auditor.findings import Fault, Remark
from leantensor.files.destinations import check_writable
from leantensor.program.errors import did_you_mean
from leantensor.torch.audits.eager.invocation import Recording
from leantensor.torch.audits.failures import blame_failure, causes, explain
from leantensor.torch.audits.state import State
from leantensor.torch.audits.values import Arguments, tensors_in

_CACHE_OBJECT = re.compile(r"[a-z]Cache\b")
_WITHOUT_CACHE = (
    "No exporter takes a cache object as an input or an output. Pass use_cache=False in kwargs, or "
    "set it in the model's config. That has not been tried on this model."
)
_UNPLACED = "The error names no line of yours. Try the other exporter, which dynamo= chooses."
_silences: list[ExitStack] = []


def check_options(options: Mapping[str, Any], is_exported: bool) -> None:
    allowed = inspect.signature(torch.onnx.export).parameters.keys() - {"model", "args"}
    for name in options:
        if name not in allowed:
            hint = did_you_mean(name, allowed)
            raise TypeError(f"{name} is no option of torch.onnx.export that an audit takes{hint}")
        if is_exported:
            raise ValueError(f"{name} is an option for exporting; it cannot be given with onnx")
    if (path := options.get("f")) is not None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"f is a {type(path).__name__}; it must be a path")
        check_writable(path)


def export(run: Recording, path: Path, options: Mapping[str, Any]) -> Fault | Remark | None:
    """A fault if there is no file."""
    module, state = run.invocation.target, run.invocation.state
    given = run.invocation.arguments
    is_traced = not options.get("dynamo", True)
    error = _attempt(module, given.copied(), state, path, options)
    if isinstance(error, TypeError) and is_traced:
        wrapper = CalledAsGiven(module, given.copied())
        why = explain(error)
        if not (error := _attempt(wrapper, Arguments(wrapper.tensors, {}), state, path, options)):
            return Remark(f"TorchScript cannot call the module ({why}), so a wrapper was exported.")
    if error is None:
        return None
    fault = blame_failure(error, "export", "the export", run.tape, state.locator)
    if _CACHE_OBJECT.search(" ".join(map(str, causes(error)))):
        return replace(fault, culprit=replace(fault.culprit, advice=_WITHOUT_CACHE))
    is_placed = fault.culprit.source is not None
    return fault if is_placed else replace(fault, culprit=replace(fault.culprit, advice=_UNPLACED))


class CalledAsGiven(torch.nn.Module):
    """TorchScript passes all arguments and defaults by position, which some modules refuse."""

    def __init__(self, module: Any, arguments: Arguments) -> None:
        super().__init__()
        self.model, self.training, self._arguments = module, module.training, arguments
        self.tensors = tuple(filter(torch.is_tensor, arguments.named(module).values()))

    def forward(self, *tensors: torch.Tensor) -> Any:
        traced = {id(old): new for old, new in zip(self.tensors, tensors, strict=True)}
        args, kwargs = pytree.tree_map(lambda x: traced.get(id(x), x), tuple(self._arguments))
        return tuple(tensors_in(self.model(*args, **kwargs)))


def _attempt(
    module: Any,
    arguments: Arguments,
    state: State,
    path: Path,
    options: Mapping[str, Any],
) -> Exception | None:
    args, kwargs = arguments
    if args and isinstance(args[-1], dict) and not options.get("dynamo", True):
        args = (*args, {})  # or TorchScript would take the last for keyword arguments
    quiet = nullcontext() if options.get("verbose") else silenced()
    try:
        with state.preserved(), warnings.catch_warnings(action="ignore"), quiet:
            torch.onnx.export(module, args, path, kwargs=kwargs, **{"verbose": False, **options})
    except ImportError:  # the default exporter needs onnxscript
        raise
    except Exception as error:
        return error
    return None


@contextmanager
def silenced() -> Iterator[None]:
    """A failed export prints its whole graph: by logging, from Python, and from C++."""
    with open(os.devnull, "w", encoding="utf-8") as nowhere, ExitStack() as stack:
        _silences.append(stack)
        stack.callback(_silences.remove, stack)
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.CRITICAL)
        with suppress(OSError, ValueError, AttributeError):  # It may have no terminal.
            for descriptor, stream in ((1, sys.stdout), (2, sys.stderr)):
                stream.flush()
                stack.callback(os.close, kept := os.dup(descriptor))
                stack.callback(os.dup2, kept, descriptor)
                os.dup2(nowhere.fileno(), descriptor)
        stack.enter_context(redirect_stdout(nowhere))
        stack.enter_context(redirect_stderr(nowhere))
        yield


def break_silence() -> None:
    """An export that the time limit has abandoned must not swallow the report."""
    for stack in _silences[::-1]:
        stack.close()
