"""Checkpoints as their frameworks write them, held to the same tensors in a plain file."""

import shutil
import warnings
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.export.pt2_archive._package import package_pt2

DATA = Path(__file__).parents[1] / "data"
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Tied(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2, bias=False)
        self.b.weight = self.a.weight
        self.register_buffer("t", torch.arange(8.0).reshape(2, 4).T[1:])
        self.register_buffer("n", torch.ones(2).bfloat16(), persistent=False)
        self.register_buffer("e", torch.ones(0))
        self.register_buffer("z", torch.tensor(3))
        self.c = torch.tensor([1, 2])

    def forward(self, x):
        return self.a(x) + self.b(x) + self.n + self.c + self.t.sum() + self.e.sum() + self.z

    def tensors(self):
        return self.state_dict() | {"n": self.n, "c": self.c}


@pytest.fixture(scope="module")
def exported():
    return (model := Tied()), torch.export.export(model, (torch.ones(1, 3),))


def differing(found):
    return {name for name, x in found.items() if x["status"] != "same"}


def rewrite(path, change, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as archive:
        members = {x: archive.read(x) for x in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, change(name, content))


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_an_exported_program(diff, exported, compression):
    model, program = exported
    torch.export.save(program, "a.pt2")
    rewrite("a.pt2", lambda _, content: content, compression)
    torch.save(model.tensors() | {"t": model.t + torch.eye(3, 2)}, "b")
    status, _, found = diff(paths=("a.pt2", "b"))
    assert (status, differing(found), len(found)) == (1, {"t"}, 8)


def test_an_archive_of_torch_2_8(diff):
    torch.save(Tied().tensors(), "b")
    found = diff(paths=(DATA / "formats" / "exported-by-torch-2.8.pt2", "b"))[2]
    assert differing(found) == {"a.weight", "a.bias", "b.weight"}  # which were drawn at random


def test_several_programs(diff, exported):
    package_pt2("a.pt2", exported_programs={"one": exported[1], "two": exported[1]})
    both = {
        f"{x}/{name}": value
        for x in ("one", "two")
        for name, value in exported[0].tensors().items()
    }
    torch.save(both, "b")
    assert diff(paths=("a.pt2", "b"))[0] == 0


@pytest.mark.parametrize(
    ("member", "content", "said"),
    [("weight_0", b"1234", "needs 24 bytes"), ("weights_config.json", b"{}", "malformed")],
)
def test_a_damaged_program(trouble, exported, member, content, said):
    torch.export.save(exported[1], "a.pt2")
    rewrite("a.pt2", lambda name, old: content if name.endswith(member) else old)
    assert said in trouble("a.pt2", "a.pt2")


def test_a_distributed_checkpoint_in_safetensors(diff, trouble):
    state = {"w": torch.randn(5, 7).bfloat16(), "n": torch.tensor(3), "epoch": 4}
    writer = dcp.FileSystemWriter("a", serialization_format=SerializationFormat.SAFETENSORS)
    with warnings.catch_warnings(action="ignore"):
        dcp.save(state, storage_writer=writer, no_dist=True)
    torch.save(state | {"n": torch.tensor(2)}, "b")
    status, _, found = diff()
    assert (status, differing(found), len(found)) == (1, {"n"}, 3)
    (shard,) = Path("a").glob("*.distcp")
    shard.write_bytes(shard.read_bytes()[:-8])
    assert "truncated" in trouble("a", "b")


@pytest.mark.parametrize("path", ["a", "a/model.weights.json"])
def test_keras_weights_in_shards(diff, trouble, path):
    shutil.copytree(DATA / "keras" / "sharded", "a")
    shapes = {
        "dense/vars/0": (3, 4),
        "dense/vars/1": (4,),
        "dense_1/vars/0": (4, 2),
        "dense_1/vars/1": (2,),
    }
    weights = {
        f"layers/{name}": np.arange(np.prod(shape), dtype=np.float32).reshape(shape) + n
        for n, (name, shape) in enumerate(shapes.items())
    }
    np.savez("b.npz", **weights)
    assert diff(paths=(path, "b.npz"))[0] == 0
    Path("a/model_00001.weights.h5").unlink()
    assert "model_00001.weights.h5" in trouble(path, "b.npz")
