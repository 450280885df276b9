import json
from pathlib import Path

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
