"""Every form of `--inputs`, for both commands."""

import json
from collections import UserDict
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from polygraphy.json import save_json

from tests.graph.building import dense_layer, model, node, save, tensor

A, B = np.float32([5, 7]), np.float32([1, 2])
WRONG = np.float32([9, 9])


def write_pb(folder, arrays, named=False):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for file, (name, array) in arrays.items():
        proto = numpy_helper.from_array(array, name if named else None)
        onnx.save_tensor(proto, f"{folder}/{file}.pb")


# Keras names inputs like this, one off from the numbers of the files.
FEEDS = {"input_1": A, "input_2": B}
NUMBERED = {"input_0": ("input_1", A), "input_1": ("input_2", B), "output_0": ("y", WRONG)}
TORCH = {name: torch.from_numpy(x) for name, x in FEEDS.items()}


def write_npy():
    Path("in").mkdir()
    for name, array in (FEEDS | {"y": WRONG}).items():
        np.save(f"in/{name}.npy", array)


def write_npz(**extra):
    with open("in", "wb") as stream:
        np.savez(stream, **FEEDS, **extra)


WRITERS = {
    "with the expected output": lambda: write_npz(y=WRONG),
    "with a recorded intermediate": lambda: write_npz(gap=WRONG),
    "test_data_set": lambda: write_pb("in", NUMBERED),
    "its parent": lambda: write_pb("in/test_data_set_0", NUMBERED),
    "named in another order": lambda: write_pb(
        "in", {"input_0": ("input_2", B), "input_1": ("input_1", A)}, named=True
    ),
    "npy files": write_npy,
    "torch dict": lambda: torch.save(TORCH, "in"),
    "torch UserDict": lambda: torch.save(UserDict(TORCH), "in"),
    "torch tuple": lambda: torch.save(tuple(TORCH.values()), "in"),
    "polygraphy": lambda: save_json([FEEDS], "in"),
    "polygraphy of torch": lambda: save_json([TORCH], "in"),
    "lists": lambda: Path("in").write_text('{"input_1": [5, 7], "input_2": [1, 2]}', "utf-16"),
}


@pytest.fixture
def outputs(command):
    nodes = [node("Sub", list(FEEDS), ["gap"]), node("Neg", ["gap"], ["y"])]
    save(model(nodes, [tensor(name, [2]) for name in FEEDS], [tensor("y", [2])]), Path("m.onnx"))

    def run(*paths, of="m.onnx"):
        options = [x for path in paths for x in ("--inputs", path)]
        status, _, err = command("run", of, *options, "--output", "out.npz")
        assert (status, err) == (0, [])
        with np.load("out.npz") as results:
            return results["y"].tolist()

    return run


def audited_sets(command, *options):
    status, _, err = command("audit", "m.onnx", "--backend", "numpy", "--json", "r", *options)
    assert (status, err) == (0, [])
    return json.loads(Path("r").read_text())["input_sets"]


@pytest.mark.parametrize("form", WRITERS)
def test_each_form(command, outputs, form):
    WRITERS[form]()
    assert outputs("in") == [-4, -5]
    assert len(audited_sets(command, "--inputs", "in")) == 1


def test_files_of_one_value_make_a_set(command, outputs):
    write_pb("in", NUMBERED, named=True)
    assert outputs("in/input_1.pb", "in/output_0.pb", "in/input_0.pb") == [-4, -5]
    assert "missing input 'input_2'" in command("run", "m.onnx", "--inputs", "in/input_0.pb")[2][0]


def test_several_sets(command, outputs):
    for n in (10, 2):
        write_pb(f"in/test_data_set_{n}", NUMBERED | {"input_1": ("", B * n)})
    assert outputs("in") == [-3, -3]
    assert "only the first is run" in command("run", "m.onnx", "--inputs", "in")[1][0]
    save_json([FEEDS, FEEDS], "in/polygraphy.json")
    Path("in/notes.json").write_text('{"about": "no inputs"}')
    assert len(audited_sets(command, "--inputs", "in")) == 4


def test_an_intermediate_is_fed_only_in_place_of_inputs(command, outputs):
    np.savez("in.npz", gap=A, y=WRONG)
    assert outputs("in.npz") == [-5, -7]
    assert "not taken from the inputs: 'y'" in command("run", "m.onnx", "--inputs", "in.npz")[1][0]
    np.savez("in.npz", y=WRONG)
    assert "missing input" in command("run", "m.onnx", "--inputs", "in.npz")[2][0]


def test_a_dump_gives_only_its_inputs(command, outputs):
    changed = dense_layer()
    command("run", save(changed, Path("old.onnx")), "--dump", "d")
    changed.graph.initializer[1].CopyFrom(numpy_helper.from_array(np.full(4, -99, "f4"), "b"))
    changed.graph.input.append(tensor("b", [4]))
    assert not np.any(outputs("d", of=save(changed, Path("new.onnx"))))


def test_a_reproducer_runs_on_its_own_files(command, outputs):
    changed = dense_layer()
    save(changed, Path("old.onnx"))
    changed.graph.node[-1].op_type = "Neg"
    save(changed, Path("new.onnx"))
    command(
        "audit", "new.onnx", "--original", "old.onnx", "--backend", "numpy", "--reproducers", "r"
    )
    (folder,) = Path("r").iterdir()
    actual = numpy_helper.to_array(onnx.load_tensor(folder / "actual_0.pb")).tolist()
    assert outputs(folder, of=folder / "model.onnx") == actual
    assert outputs(*sorted(folder.glob("*.pb")), of=folder / "model.onnx") == actual


def test_sequences(outputs):
    sequence = helper.make_tensor_sequence_value_info("s", TensorProto.FLOAT, None)
    path = save(
        model([node("ConcatFromSequence", ["s"], ["y"], axis=0)], [sequence], ["y"]), Path("s")
    )
    Path("s.pb").write_bytes(numpy_helper.from_list([A, B], "s").SerializeToString())
    torch.save({"s": list(TORCH.values())}, "s.pt")
    save_json([{"s": [A, B]}], "s.json")
    for file in ("s.pb", "s.pt", "s.json"):
        assert outputs(file, of=path) == [5, 7, 1, 2]


@pytest.mark.parametrize("name", ["run", "audit"])
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"input_1": [1, 2], "input_1": [3, 4]}', "repeats the key 'input_1'"),
        (b'[{"input_1": {"array": "!"}}]', "'input_1' cannot be decoded"),
        (b"[1, 2]", "not an object of inputs"),
        (b"\x08\x02\x10", "not an ONNX tensor"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_bad_files(command, outputs, name, content, message):
    Path("in").write_bytes(content)
    status, _, (line,) = command(name, "m.onnx", "--inputs", "in")
    assert (status, line[:10]) == (2, "error: in:")
    assert message in line
