"""The repair that goes with an audit, as a user would type it."""

import itertools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from leantensor.backends.shell import command_line

_FLAGS = {"shapes": "shape", "prompts": "prompt", "images": "image"}


def repair_call(model: object, given: Mapping[str, object], more: Mapping[str, object]) -> str:
    """A command if all arguments are files and words, and else a line of Python."""
    arguments = {n: x for n, x in {**given, **more}.items() if x is not None and not _is_empty(x)}
    output = _free_name(Path(model)) if isinstance(model, str | os.PathLike) else "mended.onnx"
    try:
        flags = [x for name, value in arguments.items() for x in _flags(name, value)]
        return command_line(["leantensor", "repair", _word(model), *flags, "-o", output])
    except TypeError:
        named = {**arguments, "output": output}.items()
        rest = (f"{name}={_expression(name, x)}" for name, x in named)
        return f"lt.repair({', '.join([_expression('model', model), *rest])})"


def _is_empty(value: object) -> bool:
    return isinstance(value, list | tuple | dict) and not value


def _free_name(model: Path) -> str:
    suffix = ".gguf" if model.suffix.lower() == ".gguf" else ".onnx"
    stem = model.name.removesuffix(suffix) or model.resolve().name
    names = (f"{stem}_mended{at if at > 1 else ''}{suffix}" for at in itertools.count(1))
    return os.fspath(next(x for x in map(model.parent.joinpath, names) if not x.exists()))


def _flags(name: str, value: object) -> Iterator[str]:
    if name == "shapes" and isinstance(value, Mapping):
        value = [f"{key}={'x'.join(map(str, sizes))}" for key, sizes in value.items()]
    for item in value if isinstance(value, list | tuple) else [value]:
        yield from ("--" + _FLAGS.get(name, name).replace("_", "-"), _word(item))


def _word(value: object) -> str:
    if isinstance(value, str | os.PathLike):
        return str(os.fspath(value))
    if isinstance(value, float | int):
        return repr(value)
    raise TypeError


def _expression(name: str, value: object) -> str:
    """What has no short form stands there as the variable that probably holds it."""
    if isinstance(value, str | os.PathLike):
        return repr(os.fspath(value))
    is_words = isinstance(value, list) and all(isinstance(x, str) for x in value)
    return repr(value) if is_words or isinstance(value, float | int) else name
