"""Small models around one suspect, and what the tests ask of a report."""

import inspect
import runpy
import subprocess
import sys
import warnings
from pathlib import Path

import torch
from torch import nn

CASES = Path(__file__).parents[1] / "data" / "torch-cases"


class Doing(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Around(nn.Module):
    """`block.0`, `block.1` and so on, between layers that are right."""

    def __init__(self, *suspects):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Linear(8, 8), nn.Linear(8, 3)
        self.block = nn.ModuleList(x if isinstance(x, nn.Module) else Doing(x) for x in suspects)
        self.between = nn.ModuleList(nn.Linear(8, 8) for _ in suspects)
        self.eval()

    def forward(self, x):
        x = torch.tanh(self.first(x))
        for suspect, layer in zip(self.block, self.between, strict=True):
            x = torch.tanh(layer(suspect(x)))
        return self.last(x)


def rows(*shape):
    return (torch.randn(*shape or (6,), 8, generator=torch.Generator().manual_seed(1)),)


def line_of(function, text=""):
    lines, first = inspect.getsourcelines(function)
    offset = next(at for at, line in enumerate(lines) if text in line)
    return f"{inspect.getsourcefile(function)}:{first + offset}"


def blamed(report):
    return sorted((x.kind, x.module) for x in report.culprits)


def load_case(path):
    return runpy.run_path(str(path))


def exported(module, args, path, **options):
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, args, path, **{"dynamo": False, "verbose": False, **options})
    return path


def reproduce(folder):
    """The script's result, in a process that cannot import leantensor."""
    script = "import runpy, sys; sys.modules['leantensor'] = None; runpy.run_path(sys.argv[1])"
    command = [sys.executable, "-c", script, folder / "reproduce.py"]
    return subprocess.run(command, capture_output=True, text=True, check=False)
