import json
import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import load_file

from leantensor.files.dump_format import writing_dump
from tests.graph.building import BACKENDS, dense_layer, doubling, model, node, save, tensor

SAMPLE = Path(__file__).parents[1] / "data" / "formats" / "dump-1.safetensors"


def facts(path):
    with safe_open(path, "numpy") as file:
        return json.loads(file.metadata()["leantensor.dump"])


@pytest.mark.parametrize("backend", BACKENDS)
def test_outputs_and_dump(command, backend):
    path = save(dense_layer(), Path("m.onnx"))
    status, _, _ = command("run", path, "--backend", backend, "--output", "y.npz", "--dump", "d")
    assert status == 0
    assert [name for name, _ in facts("d")["tensors"]] == ["x", "w", "b", "product", "sum", "y"]
    with np.load("y.npz") as outputs:
        np.testing.assert_array_equal(load_file("d")["y"], outputs["y"])


def test_the_format_is_that_of_the_sample(command):
    np.savez("in.npz", trips=2, x=np.float32([1]))
    command("run", save(doubling(), Path("m.onnx")), "--inputs", "in.npz", "--dump", "d")
    assert facts("d") == facts(SAMPLE)
    assert load_file("d")["y/body/1/doubled"] == 4  # after its header outgrew the room
    assert command("diff", "d", SAMPLE)[0] == 0


def test_memory_stays_near_the_live_set(command):
    nodes = [node("Neg", [f"t{i}"], [f"t{i + 1}"]) for i in range(30)]
    path = save(model(nodes, [tensor("t0", [1 << 18])], ["t30"]), Path("m.onnx"))
    command("run", path)  # for its imports
    tracemalloc.start()
    _, out, _ = command("run", path, "--dump", "d")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "peak of live tensors: 3.0 MiB, without the weights" in out
    assert peak < 6 << 20


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--keep", "y"], "add --dump"),
        (["--dump", "d", "--keep", "nothing"], "matches no tensor"),
        (["--output", "Y.NPY"], "must be a .safetensors or .npz"),
        (["--dump", "d.npz"], "a dump is a .safetensors file"),
        (["--dump", "m.onnx"], "would overwrite"),
        (["--dump", "d", "--output", "d"], "would overwrite"),
    ],
)
def test_trouble_leaves_no_file(command, arguments, message):
    status, _, err = command("run", save(dense_layer(), Path("m.onnx")), *arguments)
    assert status == 2
    assert message in err[0]
    assert [path.name for path in Path().iterdir()] == ["m.onnx"]


def test_values_that_safetensors_lacks_are_converted_or_noted(tmp_path):
    large = np.arange(600_000, dtype=">f4").reshape(600, 1000).T
    values = {
        "text": np.array(["é"], object),
        "complex": np.array(1 + 2j),
        "small": np.array([-8], ml_dtypes.int4),
        "list": [np.zeros(0)],
        "none": None,
    }
    with writing_dump(tmp_path / "d", "numpy", []) as writer:
        for name, value in (values | {"large": large}).items():
            writer.add(name, "output", value)
    stored = load_file(tmp_path / "d")
    assert list(facts(tmp_path / "d")["notes"]) == list(values)
    assert json.loads(stored["text"].tobytes()) == ["é"]
    assert (stored["complex"].tolist(), stored["small"], stored["list/0"].size) == ([1, 2], -8, 0)
    np.testing.assert_array_equal(stored["large"], large)


@given(st.lists(st.tuples(st.sampled_from(["?", "i2", "f4", "f8"]), st.integers(0, 9)), max_size=9))
def test_dumps_are_aligned(tmp_path_factory, described):
    path = tmp_path_factory.getbasetemp() / "aligned"
    arrays = {f"t{i}": (np.arange(n) + i).astype(dtype) for i, (dtype, n) in enumerate(described)}
    with writing_dump(path, "numpy", []) as writer:
        for name, array in arrays.items():
            writer.add(name, "output", array)
    np.testing.assert_equal(load_file(path), arrays)
    content = path.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:start])
    assert list(header)[1:] == list(arrays)
    for name, array in arrays.items():
        assert (start + header[name]["data_offsets"][0]) % array.itemsize == 0


def test_the_suffix_counts_in_any_case(command):
    assert command("run", save(dense_layer(), Path("m.onnx")), "--output", "OUT.NPZ")[0] == 0
    with np.load("OUT.NPZ") as outputs:
        assert outputs.files == ["y"]


def test_diff_marks_the_first_divergence(command):
    for path, values in [
        ("a", {"z": 1, "own": 0, "m": 2, "a": 3}),
        ("b", {"z": 1, "m": 3, "a": 99}),
    ]:
        with writing_dump(path, "numpy", values) as writer:
            for name, value in values.items():
                writer.add(name, "intermediate", np.float32([value]))
    status, out, _ = command("diff", "a", "b", "--json", "report")
    assert status == 1
    assert [line.split()[:2] for line in out[3:6]] == [
        ["z", "intermediate"],
        [">", "m"],
        ["a", "intermediate"],
    ]
    report = json.loads(Path("report").read_text())
    assert report["first_divergence"] == "m"
    assert [each["name"] for each in report["tensors"]] == ["z", "own", "m", "a"]
