import argparse
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from tests.graph.building import dense_layer, save_with_external_data


def write(name, value=1.0, key="w"):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".safetensors":
        save_file({key: np.float32([value])}, path)
    elif path.suffix in (".bin", ".pt"):
        torch.save({key: torch.tensor([value])}, path)
    elif path.suffix == ".npy":
        np.save(path, np.float32([value]))
    else:
        path.write_bytes(b"\0\1" + np.float32(value).tobytes())


def statuses(found):
    return {name: x["status"] for name, x in found.items() if x["status"] != "same"}


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        ("unet/model.safetensors", {"unet/w": "values"}),
        ("deep/down/pytorch_model.bin", {"deep/down/w": "values"}),
        ("optimizer.pt", {"optimizer.pt/w": "values"}),
        ("pytorch_model.bin", {"pytorch_model.bin/w": "values"}),
        ("model.fp16.safetensors", {"model.fp16.safetensors/w": "values"}),
        ("mean.npy", {"mean.npy": "values"}),
        ("flax_model.msgpack", {"flax_model.msgpack": "not_compared"}),
        ("state/d/0a1b", {"state/d/0a1b": "not_compared"}),
    ],
)
def test_a_difference_in_any_file_shows(diff, file, expected):
    for side in "ab":
        write(f"{side}/model.safetensors")
        write(f"{side}/{file}")
    assert diff()[0] == 0
    write(f"b/{file}", 2.0)
    status, _, found = diff()
    assert (status, statuses(found)) == (1 if "values" in expected.values() else 2, expected)


@pytest.mark.parametrize("file", ["pytorch_model.bin", "last.pt"])
def test_a_folder_with_only_a_torch_file(diff, file):
    write(f"a/{file}")
    write("b.safetensors")
    Path("a/config.json").write_text("{}")
    status, out, _ = diff(paths=("a", "b.safetensors"))
    assert status == 0
    assert "not read in A: config.json" in out


def test_files_on_one_side(diff):
    for file in ("a/model.safetensors", "a/pytorch_model.bin", "a/spiece.model", "a/.git/x.bin"):
        write(file)
    write("b/pytorch_model.bin")
    assert diff()[0] == 0
    skipped = json.loads(Path("out.json").read_text())["a"]["skipped"]
    assert skipped == ["pytorch_model.bin", "spiece.model"]
    write("a/optimizer.pt")
    write("b/vae/model.safetensors")
    assert statuses(diff()[2]) == {"optimizer.pt/w": "only_a", "vae/w": "only_b"}


def test_a_shard_that_the_index_forgot(diff):
    for side, value in (("a", 1.0), ("b", 2.0)):
        write(f"{side}/one.safetensors")
        write(f"{side}/two.safetensors", value, "v")
        index = {"weight_map": {"w": "one.safetensors"}}
        Path(side, "model.safetensors.index.json").write_text(json.dumps(index))
    assert statuses(diff()[2]) == {"two.safetensors/v": "values"}


def test_a_trainers_folder_with_an_export_and_a_loop(diff):
    for side in "ab":
        write(f"{side}/pytorch_model.bin")
        torch.save(argparse.Namespace(rate=1), f"{side}/training_args.bin")
        save_with_external_data(dense_layer(), Path(side, "onnx"))
        Path(side, "onnx", "up").symlink_to("..")
    status, _, found = diff()
    assert status == 0
    assert sorted(found) == ["onnx/model.onnx/b", "onnx/model.onnx/w", "training_args.bin", "w"]


def test_a_pointer_in_place_of_a_shard(trouble):
    write("a/model.safetensors")
    Path("a/model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert "shard 'model.safetensors': is a Git LFS pointer" in trouble("a", "a")
