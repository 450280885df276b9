"""Programs written against a release must keep working, so `public_api.txt` may only grow.

After adding a name or an optional argument, rewrite it with `python -m tests.test_public_api`.
"""

import dataclasses
import importlib
import inspect
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import typer

from leantensor.cli.main import app

MODULES = [
    "leantensor",
    "leantensor.backends",
    "leantensor.masked",
    "leantensor.ops",
    "leantensor.optim",
    "leantensor.torch",
    "leantensor.torch.distributed",
    "leantensor.torch.nn",
    "leantensor.torch.optim",
]
PINNED = Path(__file__).with_name("public_api.txt")


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([p.replace(annotation=p.empty) for p in parameters]))


def public_objects():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            yield f"{module.__name__}.{name}", getattr(module, name)


def own_members(value):
    """The public methods and properties that we define."""
    ours = [x for x in getattr(value, "__mro__", ()) if x.__module__.startswith("leantensor")]
    found = {x: getattr(value, x) for owner in ours for x in vars(owner) if x[0] != "_"}
    return sorted(name for name, x in found.items() if callable(x) or isinstance(x, property))


def describe():
    for name, value in public_objects():
        if not callable(value) or (isinstance(value, type) and issubclass(value, Exception)):
            yield name
        elif dataclasses.is_dataclass(value):
            yield from (
                f"{name}.{field.name}"
                for field in dataclasses.fields(value)
                if field.name[0] != "_"
            )
        else:
            yield name + signature(value)
        for member in own_members(value):
            found = getattr(value, member)
            yield f"{name}.{member}" + (signature(found) if callable(found) else "")
    root = typer.main.get_command(app)
    yield from (f"leantensor {option.opts[0]}" for option in root.params)
    for name, command in root.commands.items():
        yield from (f"leantensor {name} {option.opts[0]}" for option in command.params)


def test_public_names_and_signatures_are_pinned():
    assert list(describe()) == PINNED.read_text().splitlines()


def test_every_public_name_is_documented():
    assert [name for name, value in public_objects() if not value.__doc__] == []
    members = [
        (f"{name}.{x}", getattr(value, x))
        for name, value in public_objects()
        for x in own_members(value)
    ]
    assert [name for name, member in members if not inspect.getdoc(member)] == []


def test_a_private_class_name_has_one_meaning():
    sources = Path(inspect.getfile(importlib.import_module("leantensor"))).parent.rglob("*.py")
    found = (re.findall(r"^class _?(\w+)", x.read_text("utf-8"), re.MULTILINE) for x in sources)
    counts = Counter(name for names in found for name in names)
    # The front ends mirror each other's public names on purpose.
    public = {name.rpartition(".")[2] for name, _ in public_objects()} | {
        "Optimizer",
        "MaskedBatchNorm",
    }
    assert [name for name, count in counts.items() if count > 1 and name not in public] == []


def test_the_import_is_light():
    heavy = "{'torch', 'onnx', 'onnxruntime', 'openvino', 'numba'}"
    script = f"import sys, leantensor; leantensor.compare; print({heavy} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in describe()))
