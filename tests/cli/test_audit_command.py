import json
import shlex
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.graph.building import dense_layer, model, node, save, save_with_external_data, tensor


def test_the_demo_audits_and_prints_a_command_that_does_the_same(command):
    status, out, _ = command("demo")
    assert status == 0
    assert "layer1/attention/softmax (Softmax)" in out[1]
    status, again, _ = command(*shlex.split(out[-1])[1:])
    assert (status, again) == (1, out[: len(again)])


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
    assert (status, out[0]) == (1, "FAULTY: 50 culprits")
    assert len(out) <= 24
    assert r"[/b]\x1b[2J\n" in out[1]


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
