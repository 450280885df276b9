"""The files that `audit` reads and writes."""

import json
from pathlib import Path

import numpy as np
import pytest

from tests.graph.building import dense_layer, save


def test_several_inputs_a_page_and_reproducers(command, faulty_negation):
    Path("more").mkdir()
    for name in ("a.npz", "more/b.npz", "more/c.npz"):
        np.savez(name, x=np.ones((2, 4), np.float32))
    status, out, _ = command(
        *("audit", "changed.onnx", "--original", "m.onnx", "--backend", "numpy"),
        *("--inputs", "a.npz", "--inputs", "more"),
        *("--json", "r.json", "--html", "r.html", "--reproducers", "new/folder"),
    )
    assert (status, out[-1]) == (1, "Wrote 1 reproducer to new/folder")
    assert len(json.loads(Path("r.json").read_text())["input_sets"]) == 3
    assert "1 culprit; output" in Path("r.html").read_text(encoding="utf-8")
    assert Path("new/folder/01-conversion-relu/reproduce.py").is_file()


@pytest.fixture
def faulty_negation(command):
    changed = dense_layer()
    save(changed, Path("m.onnx"))
    changed.graph.node[-1].op_type = "Neg"
    save(changed, Path("changed.onnx"))


@pytest.mark.parametrize(
    "arguments",
    [
        ("--html", "missing/r.html"),
        ("--html", "m.onnx"),
        ("--html", "r", "--json", "r"),
        ("--html", "r", "--reproducers", "r"),
        ("--reproducers", "m.onnx"),
        ("--reproducers", "m.onnx/below"),
    ],
)
def test_destinations_are_checked_before_the_model_is_read(command, arguments):
    Path("m.onnx").write_text("not a model")
    status, _, err = command("audit", "m.onnx", *arguments)
    assert (status, "cannot write" in err[0]) == (2, True)
    assert [path.name for path in Path().iterdir()] == ["m.onnx"]
