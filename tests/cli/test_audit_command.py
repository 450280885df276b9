import json
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.auditor.test_gate import FEEDS, coarse_and_original
from tests.graph.building import dense_layer, model, node, save, save_with_external_data, tensor


def test_the_demo_audits_and_repairs_and_prints_the_commands(command):
    status, out, _ = command("demo")
    assert status == 0
    assert "layer1/attention/softmax (Softmax)" in out[3]
    audit, repair = (shlex.split(x)[1:] for x in out if x.startswith("  leantensor "))
    status, again, _ = command(*audit)
    assert (status, again) == (1, out[: len(again)])
    assert "changed   layer1/attention/softmax: restored from the original" in out
    assert (repair[0], out[-2]) == ("repair", f"wrote     {repair[-1]}")


def test_inputs_shapes_and_json(command):
    save(dense_layer(), Path("m.onnx"))
    status, out, _ = command("audit", "m.onnx", "--shape", "x=7x4", "--seed", 3, "--json", "r.json")
    assert status == 0
    assert any("generated with seed 3: x float32 [7, 4]" in line for line in out)
    assert json.loads(Path("r.json").read_text())["verdict"] == "clean"
    save_file({"x": np.ones((5, 4), np.float32)}, "in.safetensors")
    assert any(
        "given: x float32 [5, 4]" in x
        for x in command("audit", "m.onnx", "--inputs", "in.safetensors")[1]
    )


def test_many_culprits_fit_one_screen_and_names_stay_text(command):
    for name, op_type in (("a.onnx", "Sin"), ("b.onnx", "Cos")):
        nodes = [
            node(op_type, [f"t{i}"], [f"t{i + 1}"], name=f"[/b]\x1b[2J\n{i}") for i in range(50)
        ]
        save(model(nodes, [tensor("t0", [4])], ["t50"]), Path(name))
    status, out, _ = command("audit", "a.onnx", "--original", "b.onnx")
    assert (status, out[0]) == (
        1,
        "FAULTY: 50 culprits with 1 cause; output t50 is 91% off the original",
    )
    assert len(out) <= 24
    assert sum("and 49 more with the same cause" in x for x in out) == 1
    assert r"[/b]\x1b[2J\n" in out[2]


def test_the_report_leads_with_the_distance_and_the_flags_set_the_status(command):
    for name, each in zip(("q.onnx", "m.onnx"), coarse_and_original(), strict=True):
        save(each, Path(name))
    np.savez("x.npz", **FEEDS)
    audit = ("audit", "q.onnx", "--inputs", "x.npz", "--backend", "numpy")
    status, out, err = command(*audit, "--original", "m.onnx")
    assert (status, err) == (0, [])
    assert out[0].startswith("CLEAN: output y is 3")
    assert not any("every node is right" in x or "matches" in x for x in out)
    assert any("0% of the loss from weights, 100% from activations" in x for x in out)
    status, out, _ = command(*audit, "--original", "m.onnx", "--max-error", 0.1)
    assert (status, out[0][:7]) == (1, "FAILED:")
    command("run", "m.onnx", "--inputs", "x.npz", "--output", "y.npz")
    assert command(*audit, "--expected", "y.npz")[0] == 1
    assert command(*audit, "--expected", "y.npz", "--max-error", 0.5, "--strict")[0] == 0
    nodes = [node("Neg", ["x"], ["a"]), node("RandomUniformLike", ["a"], ["y"])]
    save(model(nodes, [tensor("x", [64])], ["y"]), Path("q.onnx"))
    assert [command(*audit, *flags)[0] for flags in ((), ("--strict",))] == [0, 1]


@pytest.mark.parametrize(("flags", "status"), [((), 130), ((), 143), (("--time-limit", "2"), 2)])
def test_a_long_call_is_logged_and_can_be_cut_short(tmp_path, flags, status):
    script = (
        "import signal; from leantensor.cli import main, terminal\n"
        "from leantensor.backends.runner import Runner\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "terminal._FIRST_LOG_SECONDS = 0.1\n"
        "Runner.run = lambda *_: __import__('time').sleep(100)\n"
        "main.main()"
    )
    save(dense_layer(), tmp_path / "m.onnx")
    arguments = ["audit", "m.onnx", "--backend", "numpy", "--json", "r.json", "--html", "r.html"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": tmp_path}
    with subprocess.Popen([sys.executable, "-c", script, *arguments, *flags], **pipes) as process:
        assert "replaying nodes: 0 of" in process.stderr.readline()
        if not flags:
            process.send_signal(status - 128)
        out, _ = process.communicate(timeout=60)
    assert (process.returncode, out.split(":")[0]) == (status, "INCOMPLETE, PARTIAL")
    assert json.loads((tmp_path / "r.json").read_text())["partial"]
    assert "while replaying nodes" in out
    assert "partial" in (tmp_path / "r.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.onnx", "absent.onnx"),
        ("cut.onnx", "truncated"),
        ("wrong.npz", "not an ONNX"),
        ("cycle.onnx", "cycle"),
        ("split/model.onnx", "data.bin"),
        ("m.onnx --inputs absent.npz", "absent.npz"),
        ("m.onnx --inputs wrong.npz", "'X'"),
        ("m.onnx --inputs flat.npz", "[4]"),
        ("m.onnx --inputs flat.npz --shape x=1x4", "generated"),
        ("m.onnx --shape x", "input_ids=2x128"),
        ("m.onnx --shape x=2x5", "[2, 5]"),
        ("m.onnx --backend onxruntime", "did you mean 'onnxruntime'"),
        ("m.onnx --max-error -1", "max_error is -1"),
        ("m.onnx --time-limit soon", "--time-limit"),
        ("m.onnx --expected absent.npz", "absent.npz"),
        ("m.onnx --expected wrong.npz", "'X'"),
        ("m.onnx --expected flat.npz --json flat.npz", "--expected"),
        ("m.onnx --seed many", "--seed"),
        ("m.onnx --json nowhere/r.json", "folder does not exist"),
    ],
)
def test_trouble_is_one_line_and_status_2(command, arguments, message):
    Path("cut.onnx").write_bytes(save(dense_layer(), Path("m.onnx")).read_bytes()[:99])
    loop = [node("Add", ["x", "y"], ["a"]), node("Neg", ["a"], ["y"])]
    save(model(loop, [tensor("x", [1])], ["y"]), Path("cycle.onnx"))
    save_with_external_data(dense_layer(), Path("split")).with_name("data.bin").unlink()
    np.savez("wrong.npz", X=np.ones((1, 4), np.float32))
    np.savez("flat.npz", x=np.ones(4, np.float32))
    status, out, (line,) = command("audit", *arguments.split())
    assert (status, out) == (2, [])
    assert message in line
