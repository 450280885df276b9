"""`--accept`, `--junit`, `--markdown`, the next step, and the example workflow."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
import yaml
from markdown_it import MarkdownIt

import leantensor as lt
from leantensor.auditor.report.advice import for_culprit
from leantensor.auditor.report.data import Culprit
from tests.auditor.test_tasks import COPY, ORIGINAL, SETS
from tests.graph.building import model, node, save, tensor

ROOT = Path(__file__).parents[2]
HOSTILE = "<img src=x>|`a`*b*[c](d)\x1b]]>&"


def chain(operators, name="n{}", path=None):
    nodes = [
        node(
            x.rpartition(".")[2],
            [f"t{at}"],
            [f"t{at + 1}"],
            name=name.format(at),
            domain=x.rpartition(".")[0],
        )
        for at, x in enumerate(operators.split())
    ]
    built = model(nodes, [tensor("t0", [8])], [f"t{len(nodes)}"])
    return save(built, Path(path)) if path else built


def test_accept_passes_the_old_under_new_names_and_fails_the_new(command):
    right = "Tanh Sin Neg Sin Exp"
    chain(right, path="right.onnx")
    chain("Tanh Cos Neg Sin Exp", path="old.onnx")
    audit = ("--original", "right.onnx", "--backend", "numpy")
    assert command("audit", "old.onnx", *audit, "--json", "known.json")[0] == 1
    for operators, status, first in (
        ("Tanh Cos Neg Sin Exp", 0, "ACCEPTED: 1 culprit, none of them new"),
        ("Identity Tanh Cos Neg Sin Exp", 0, "ACCEPTED"),
        ("Tanh Cos Neg Cos Exp", 1, "FAULTY: 2 culprits, 1 of them new"),
        ("Tanh Sin Abs Sin Exp", 1, "FAULTY: 1 culprit, 1 of them new"),
        ("Tanh Sin Neg Cos Exp", 1, "FAULTY: 1 culprit, 1 of them new"),
        (right, 0, "CLEAN"),
    ):
        chain(operators, "node_{}7", "new.onnx")
        found, out, _ = command("audit", "new.onnx", *audit, "--accept", "known.json", "--strict")
        assert (found, out[0][: len(first)]) == (status, first), operators


def test_accept_knows_unchecked_nodes(tmp_path):
    def audit(operators, name, **options):
        return lt.audit(chain(operators, name), backend="numpy", **options)

    audit("Neg RandomNormalLike", "a{}").to_json(known := tmp_path / "known.json")
    assert not audit("Neg RandomNormalLike", "b{}", strict=True).ok
    assert audit("Neg RandomNormalLike", "b{}", accept=known, strict=True).ok
    (failure,) = audit("Neg RandomNormalLike RandomUniformLike", "b{}", accept=known).failures
    assert "'b2'" in failure
    assert "'b1'" not in failure


def test_accept_reads_the_first_format_and_refuses_other_files(command):
    chain("Neg", path="m.onnx")
    audit = ("audit", "m.onnx", "--backend", "numpy", "--accept")
    assert command(*audit, ROOT / "tests/data/formats/audit-1.json")[0] == 0
    Path("list.json").write_text("[1]")
    for path in ("m.onnx", "list.json", "absent.json", ROOT / "tests/data/formats/diff-1.json"):
        status, out, (line,) = command(*audit, path)
        assert (status, out, Path(path).name in line) == (2, [], True)
    assert "--accept" in command(*audit, "list.json", "--json", "list.json")[2][0]


def test_junit_and_markdown_keep_names_as_text(command):
    chain("Sin Neg", path="right.onnx")
    chain("Cos Neg", HOSTILE + "{}", "wrong.onnx")
    files = ("--junit", "r.xml", "--markdown", "r.md", "--backend", "numpy")
    assert command("audit", "wrong.onnx", "--original", "right.onnx", *files)[0] == 1
    suite = ElementTree.parse("r.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("2", "2")
    assert HOSTILE.replace("\x1b", r"\x1b") in suite.findall("testcase")[1].get("name")
    html = MarkdownIt("commonmark").enable("table").render(Path("r.md").read_text())
    assert not any(tag in html for tag in ("<img", "<em>", "<a ", "\x1b"))
    assert "<td>&lt;img src=x&gt;|`a`*b*[c](d)" in html
    assert command("audit", "right.onnx", *files)[0] == 0
    assert ElementTree.parse("r.xml").find("testsuite").get("failures") == "0"


def test_the_command_that_is_printed_runs_and_helps(command):
    onnx.save(COPY, "int8 copy.onnx")
    onnx.save(ORIGINAL, "m.onnx")
    np.savez("x.npz", x=np.concatenate([x["x"] for x in SETS]))
    given = ("--original", "m.onnx", "--inputs", "x.npz", "--backend", "numpy")
    _, out, _ = command("audit", "int8 copy.onnx", *given)
    report = lt.audit("int8 copy.onnx", "x.npz", original="m.onnx", backend="numpy")
    assert out == str(report).splitlines()
    assert len(repr(report)) < 200
    words = shlex.split(out[-1])
    assert words[:2] == ["leantensor", "repair"]
    assert command(*words[1:], "--json", "r.json")[0] == 0
    after = json.loads(Path("r.json").read_text())["after"]["agreement"]
    assert after >= float(words[words.index("--min-agreement") + 1]) > report.outputs[0].agreement
    in_memory = lt.audit(COPY, SETS[0], original=ORIGINAL, backend="numpy", max_error=0.01)
    names = {"lt": lt, "model": COPY, "inputs": SETS[0], "original": ORIGINAL}
    assert eval(in_memory.command, names).ok


@pytest.mark.parametrize(
    ("operators", "is_named"),
    [("MatMulInteger", True), ("DequantizeLinear Conv QuantizeLinear", True), ("MatMul", False)],
)
def test_a_wrong_integer_product_names_the_usual_cause(operators, is_named):
    fields = {"nodes": ["n"], "shapes": "", "error": 0.1, "message": ""}
    advice = for_culprit(Culprit(kind="op", op_types=operators.split(), **fields), False)
    assert ("VNNI" in advice and "reduce_range" in advice) is is_named


def test_the_example_workflow_passes_and_fails(tmp_path):
    workflow = yaml.safe_load((ROOT / "examples/github-actions/audit.yml").read_text())
    steps = {x.get("name"): x for x in workflow["jobs"]["audit"]["steps"]}
    (tmp_path / "samples").mkdir()
    for at, feeds in enumerate(SETS[:4]):
        np.savez(tmp_path / f"samples/{at}.npz", **feeds)
    onnx.save(ORIGINAL, tmp_path / "model.onnx")
    lt.audit(ORIGINAL, SETS[0], backend="numpy").to_json(tmp_path / "accepted.json")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    env = {**os.environ, "PATH": path, "GITHUB_STEP_SUMMARY": str(tmp_path / "summary")}
    for candidate, status, word in ((ORIGINAL, 0, "### CLEAN"), (COPY, 1, "### FAILED")):
        onnx.save(candidate, tmp_path / "model_int8.onnx")
        ran = [
            subprocess.run(["bash", "-ec", steps[x]["run"]], cwd=tmp_path, env=env).returncode
            for x in ("Audit", "Show the summary")
        ]
        assert (ran, word in (tmp_path / "summary").read_text()) == ([status, 0], True)
    assert all((tmp_path / x).exists() for x in steps["Keep the reports"]["with"]["path"].split())
