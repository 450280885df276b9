import json
from pathlib import Path

import numpy as np
import pytest

from tests.torch_audit.modules import CASES, exported, load_case

CASE = CASES / "export_ts_view_mutation.py"


@pytest.fixture
def audit(command):
    exported(*load_case(CASE)["build"](), "m.onnx")
    return lambda *options: command("audit", "m.onnx", "--backend", "numpy", *options)


def test_the_module_finds_what_the_file_alone_cannot_show(audit):
    assert audit()[0] == 0
    status, out, _ = audit("--module", f"{CASE}:build", "--json", "r.json", "--reproducers", "r")
    assert status == 1
    assert "block.inner" in "\n".join(out)
    assert f"{CASE.name}:16" in "\n".join(out)
    assert json.loads(Path("r.json").read_text())["culprits"][0]["kind"] == "export"
    assert len(list(Path("r").glob("*/reproduce.py"))) == 1


@pytest.mark.parametrize(
    ("options", "text"),
    [
        (["b.py"], "it must look like build.py:make"),
        (["missing.py:make"], "missing.py: No such file"),
        (["b.py:maker"], "did you mean 'make'"),
        (["b.py:make"], "b.py:2 raised ZeroDivisionError"),
        (["b.py:number"], "number() returned a int"),
        (["b.py:make", "--shape", "x=1"], "--shape cannot be given with --module"),
        (["b.py:make", "--json", "b.py"], "--module"),
    ],
)
def test_trouble_is_one_line(audit, options, text):
    Path("b.py").write_text("def make():\n    return 1 / 0\nnumber = lambda: 3\n")
    status, out, err = audit("--module", *options)
    assert (status, out, len(err)) == (2, [], 1)
    assert text in err[0]


PORT = """
import torch

def original():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU()), (torch.randn(3, 4),)

def port():
    module, _ = original()
    module[1] = torch.nn.ReLU6()
    return module
"""


def test_a_port_takes_inputs_the_gate_and_the_time_limit(command):
    Path("b.py").write_text(PORT)
    np.savez("large.npz", input=np.float32(np.random.default_rng(0).normal(0, 50, (5, 4))))
    np.savez("zeros.npz", output=np.zeros((3, 4), np.float32))

    def audit(*options):
        return command("audit", "--module", "b.py:port", "--original", "b.py:original", *options)

    assert audit("--strict", "--time-limit", "600")[0] == 0
    assert audit("--expected", "zeros.npz")[0] == 1
    status, out, _ = audit("--inputs", "large.npz", "--json", "r.json")
    (culprit,) = json.loads(Path("r.json").read_text())["culprits"]
    assert (status, culprit["kind"], culprit["module"]) == (1, "port", "1")
    assert out[0].startswith("FAULTY")
    assert "--backend cannot be given with a port" in audit("--backend", "numpy")[2][0]
    assert "both --module" in command("audit", "--module", "b.py:port")[2][0]


def test_an_export_takes_them_too(command):
    Path("b.py").write_text(PORT)
    np.savez("large.npz", input=np.float32(np.random.default_rng(0).normal(0, 50, (3, 4))))
    built = load_case("b.py")
    exported(built["port"](), built["original"]()[1], "m.onnx", input_names=["input"])
    audit = ["audit", "m.onnx", "--backend", "numpy", "--module", "b.py:original"]
    assert command("run", "m.onnx", "--inputs", "large.npz", "--output", "saved.npz")[0] == 0
    assert command(*audit, "--time-limit", "600")[0] == 0
    assert command(*audit, "--expected", "saved.npz")[1][0].startswith("FAILED")
    status, out, _ = command(*audit, "--inputs", "large.npz", "--expected", "saved.npz")
    assert (status, out[0].split(":")[0]) == (1, "FAULTY")
