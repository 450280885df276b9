"""Where in the user's code an operation comes from."""

import functools
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import torch

from leantensor.program.nodes import Place

_TORCH = os.path.dirname(torch.__file__) + os.sep
_OURS = str(Path(__file__).parents[2]) + os.sep
_LAYERS = os.path.join(_TORCH, "nn", "modules")
_AUDIT = os.path.dirname(__file__) + os.sep
_LIBRARY = os.path.dirname(os.__file__) + os.sep
_FRAME = re.compile(r'File "([^"]+)", line (\d+)')


def reachable(target: Callable[..., Any]) -> dict[str, Any]:
    """A module under the name "", or the objects that a function refers to."""
    if isinstance(target, torch.nn.Module):
        return {"": getattr(target, "_orig_mod", target)}
    if isinstance(target, partial):
        return reachable(target.func) | {f"{n}": x for n, x in enumerate(target.args)}
    if isinstance(owner := getattr(target, "__self__", None), torch.nn.Module):
        return {"": owner}
    found = dict(getattr(target if owner is None else owner, "__dict__", {}))
    with suppress(TypeError, ValueError):
        variables = inspect.getclosurevars(inspect.unwrap(target))
        found |= {**variables.globals, **variables.nonlocals}
    return found


def modules_in(objects: dict[str, Any]) -> dict[str, torch.nn.Module]:
    found: dict[str, torch.nn.Module] = {}
    for name, value in objects.items():
        if isinstance(value, torch.nn.Module):
            found.update(value.named_modules(prefix=name))
        elif isinstance(value, list | tuple):
            parts = enumerate(value)
            found |= modules_in({f"{name}.{n}": x for n, x in parts if hasattr(x, "forward")})
    return found


class Locator:
    def __init__(self, modules: dict[str, torch.nn.Module]) -> None:
        self.modules = modules
        self._paths = {id(module): path for path, module in modules.items()}

    def here(self) -> Place:
        """Of the operation that is being run, when called from a hook of the audit."""
        return self.among(_callers())

    def among(self, frames: Iterable[tuple[FrameType, int]]) -> Place:
        """From frames and their lines, the innermost first."""
        module, lines, has_users = None, [], False
        for frame, line in frames:
            code = frame.f_code
            lines.append((code.co_filename, line))
            has_users = has_users or is_users(code.co_filename)
            if module is None and _may_be_in_a_module(code):
                module = self._paths.get(id(frame.f_locals.get("self")))
            if module is not None and has_users:
                break
        return Place(module, best_source(lines))


@functools.lru_cache(4096)
def _may_be_in_a_module(code: CodeType) -> bool:
    """Reading a frame's variables is slow."""
    return "self" in code.co_varnames + code.co_freevars and not code.co_filename.startswith(_AUDIT)


def _callers() -> Iterator[tuple[FrameType, int]]:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code.co_name != run_users_code.__name__:
        yield frame, frame.f_lineno
        frame = frame.f_back


def run_users_code(function: Callable[..., Any], args: Iterable[Any], kwargs: Any) -> Any:
    """Frames above this one are not searched for a source line."""
    return function(*args, **kwargs)


@functools.lru_cache(4096)
def is_users(file: str) -> bool:
    is_standard = file.startswith(_LIBRARY) and "-packages" not in file
    is_generated = file.startswith(("<eval_with_key", "<frozen"))
    return not (file.startswith((_TORCH, _OURS)) or is_standard or is_generated)


def best_source(lines: list[tuple[str, int]]) -> str | None:
    """The user's innermost line. A model made of PyTorch's layers alone has one of theirs."""
    layers = [x for x in lines if x[0].startswith((_LAYERS, _OURS)) and not x[0].startswith(_AUDIT)]
    found = [x for x in lines if is_users(x[0])] or layers
    return f"{found[0][0]}:{found[0][1]}" if found else None


def lines_in(trace: str) -> list[tuple[str, int]]:
    """Those of a printed traceback, the innermost first."""
    return [(file, int(line)) for file, line in _FRAME.findall(trace)][::-1]
