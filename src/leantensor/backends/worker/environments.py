"""The Python that a worker runs in: ours, or the one that `python=PATH` names."""

import importlib.util
import os
import shutil
import sys
from pathlib import Path

from leantensor.program.errors import MissingBackendError

_BOOT = Path(__file__).with_name("boot.py")


def find_python(given: str | None) -> str | None:
    """The absolute path of an interpreter, given as itself or as its environment's folder."""
    if given is None:
        return None
    path = Path(given).expanduser()
    inside = [path / "bin/python", path / "Scripts/python.exe", path / "python.exe"]
    for candidate in inside if path.is_dir() else [os.path.expanduser(given)]:
        if found := shutil.which(candidate):
            return os.path.abspath(found)  # Following its link would leave the environment.
    raise MissingBackendError(
        f"python={given} is neither a Python interpreter nor the folder of an environment"
    )


def environment_of(python: str | None) -> tuple[str, str]:
    """Equal for `python` and `python3` of one environment."""
    path = python or sys.executable
    return os.path.realpath(os.path.dirname(path)), os.path.realpath(path)


def command_for(python: str | None, target: str, folder: str) -> list[str]:
    lent = ["leantensor", str(Path(__file__).parents[2])]
    package = target.partition(":")[0].partition(".")[0]
    if package != "leantensor" and (spec := importlib.util.find_spec(package)) and spec.origin:
        lent += [package, spec.origin]
    # Another Python would leave its compiled files among our sources.
    interpreter = [python, "-B"] if python else [sys.executable]
    return [*interpreter, "-c", _BOOT.read_text("utf-8"), target, folder, *lent]


def variables_for(python: str | None) -> dict[str, str]:
    variables = dict(os.environ)
    variables.pop("PYTEST_CURRENT_TEST", None)  # It changes for every test, and workers are kept.
    if environment_of(python) == environment_of(None):
        variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    else:
        variables.pop("PYTHONPATH", None)
        variables.pop("PYTHONHOME", None)
    # Huge pages make fresh memory three times as cheap, and glibc takes them only if told.
    variables.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")
    return variables
