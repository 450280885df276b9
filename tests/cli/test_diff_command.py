import json
import os
import pickle
import re
import subprocess
import sys
import warnings
import zipfile
from contextlib import nullcontext
from pathlib import Path

import h5py
import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
import torch.distributed.checkpoint as dcp
from onnx import helper, numpy_helper
from safetensors.numpy import save_file

SAMPLE = Path(__file__).parents[1] / "data" / "formats" / "diff-1.json"
WEIGHTS = {
    "fc.weight": np.arange(600, dtype=np.float32).reshape(20, 30),
    "fc.bias": np.ones(3, np.float16),
    "steps": np.array(7),
    "empty": np.zeros((0, 2), np.float32),
}


def save_npz(path, tensors, save=np.savez):
    with open(path, "wb") as stream:
        save(stream, **tensors)


def save_compressed(path, tensors):
    odd = {k: x.astype(x.dtype.newbyteorder(), order="F") for k, x in tensors.items()}
    save_npz(path, odd, np.savez_compressed)


def save_torch(path, tensors, **options):
    torch.save({k: torch.tensor(x) for k, x in tensors.items()}, path, **options)


def save_onnx(path, tensors, **options):
    first, *rest = (numpy_helper.from_array(x, name) for name, x in reversed(tensors.items()))
    constant = helper.make_node("Constant", [], [first.name], value=first)
    model = helper.make_model(helper.make_graph([constant], "g", [], [], rest))
    onnx.save(model, path, "protobuf", **options)


def save_external(path, tensors):
    save_onnx(path, tensors, save_as_external_data=True, location=f"{path}.data", size_threshold=0)


def save_sharded(path, tensors):
    Path(path).mkdir()
    places = {name: f"m-{i + 1:05}-of-{len(tensors):05}" for i, name in enumerate(tensors)}
    for name, shard in places.items():
        places[name] = f"{shard}.safetensors"
        save_file({name: tensors[name]}, f"{path}/{places[name]}")
    index = json.dumps({"weight_map": places}, indent=1).replace("\n", "\r\n")
    Path(path, "m.safetensors.index.json").write_bytes(index.encode("utf-8-sig"))


def save_hdf5(path, tensors):
    with h5py.File(path, "w") as file:
        file.update(tensors)


def save_distributed(path, tensors):
    with warnings.catch_warnings(action="ignore"):
        dcp.save({k: torch.tensor(x) for k, x in tensors.items()}, checkpoint_id=path, no_dist=True)


SAVERS = {
    "safetensors": lambda path, tensors: save_file(tensors, path),
    "npz": save_npz,
    "compressed": save_compressed,
    "torch": save_torch,
    "legacy": lambda *x: save_torch(*x, _use_new_zipfile_serialization=False),
    "onnx": save_onnx,
    "external": save_external,
    "sharded": save_sharded,
    "hdf5": save_hdf5,
    "distributed": save_distributed,
}


@pytest.mark.parametrize("first", SAVERS)
@pytest.mark.parametrize("second", SAVERS)
def test_any_pairing(diff, first, second):
    changed = WEIGHTS["fc.weight"].copy()
    changed[19, 29] += 2
    SAVERS[first]("a", WEIGHTS)
    SAVERS[second]("b", WEIGHTS | {"fc.weight": changed})
    status, _, found = diff()
    assert (status, [x["status"] for x in found.values()]) == (1, ["values"] + ["same"] * 3)
    assert found["fc.weight"]["values"]["max_abs_index"] == [19, 29]
    assert diff("--exclude", "*.weight")[0] == 0


@pytest.mark.parametrize("orders", ["CC", "FF", "CF", "FC"])
@pytest.mark.parametrize("shape", [(130,), (3, 70), (70, 3), (5, 9, 11), (2, 1, 67, 2)])
def test_mismatches_at_block_boundaries(diff, orders, shape):
    b = np.random.default_rng(0).standard_normal(shape, np.float32)
    for place in (0, 63, 64, b.size - 1):
        a = b.copy()
        a.flat[place] += 3
        a.flat[[65, 127]] += 1
        np.save("x.npy", np.asarray(a, order=orders[0]))
        np.save("y.npy", np.asarray(b, order=orders[1]))
        values = diff(paths=("x.npy", "y.npy"))[2]["x"]["values"]
        assert (values["size"], values["mismatched"]) == (b.size, 3)
        assert values["max_abs_index"] == list(np.unravel_index(place, shape))
        assert values["first_mismatch"] == np.argwhere(a != b)[0].tolist()
        assert values["relative_l2"] == pytest.approx(np.linalg.norm(a - b) / np.linalg.norm(b))


def test_the_json_format_is_kept(diff):
    x = np.float32([3, 4])
    a = {"same": x, "far": x * 2, "nan": x * np.float32([1, np.nan]), "shape": x, "old": x}
    b = {"same": x, "far": x, "nan": x, "shape": x[:1], "new": x}
    save_npz("a", a | {"half": x, "zero": x, "text": np.array(["a", "b"])})
    save_npz("b", b | {"half": x.astype("f2"), "zero": x * 0, "text": np.array(["a", "bc"])})
    status, out, found = diff()
    assert (status, list(found)[:4]) == (1, ["nan", "zero", "far", "text"])
    assert "float32 [2] vs float32 [1]" in out
    assert json.loads(Path("out.json").read_text()) == json.loads(SAMPLE.read_text())


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"])
def test_a_cast_is_judged_at_the_narrow_resolution(diff, name):
    wide = np.linspace(-5, 5, 101, dtype=np.float32)
    narrow = wide.astype(getattr(ml_dtypes, name))
    save_external("a", {"cast": narrow, "wrong": narrow, "last": wide})
    save_npz("b", {"cast": wide, "wrong": -wide, "last": wide})
    assert [x["status"] for x in diff()[2].values()] == ["values", "dtype", "same"]
    assert diff("--rtol", 0, "--atol", 0)[2]["cast"]["status"] == "values"


@pytest.mark.parametrize("scale", [1, 1e-3, 6e-7, 1e-20])
def test_default_tolerances_follow_the_scale(diff, scale):
    rng = np.random.default_rng(0)
    b = (rng.standard_normal(500) * scale).astype(np.float32)
    noisy = b + (rng.uniform(-1, 1, 500) * 2e-6 * scale).astype(np.float32)
    one = b.copy()
    one[499] += 1e-3 * scale
    save_npz("a", {"noise": noisy, "zeroed": 0 * b, "revived": b, "one": one})
    save_npz("b", {"noise": b, "zeroed": b, "revived": 0 * b, "one": b})
    found = diff()[2]
    assert [name for name, x in found.items() if x["status"] == "same"] == ["noise"]
    assert found["one"]["values"]["mismatched"] == 1
    assert found["one"]["values"]["atol"] == pytest.approx(1e-5 * scale, rel=0.1, abs=0)
    assert diff("--rtol", 0, "--atol", 10 * scale)[0] == 0


def test_a_huge_value_excuses_nothing_and_a_cast_may_underflow(diff):
    tiny = np.float32([1e-6, 1e-9])
    save_npz("a", {"mask": np.float32([-1e9, 0.5]), "cast": tiny.astype("f2")})
    save_npz("b", {"mask": np.float32([-1e9, 0.6]), "cast": tiny})
    assert [x["status"] for x in diff()[2].values()] == ["values", "dtype"]


@pytest.mark.parametrize("kind", ["safetensors", "npz", "torch", "legacy", "external", "hdf5"])
@pytest.mark.parametrize("change", ["truncated", "rewritten", "replaced"])
def test_a_file_that_changes_while_it_is_read(trouble, monkeypatch, kind, change):
    for path in "ab":
        SAVERS[kind](path, {"x": np.ones(50_000, np.float32), "y": np.ones(9, np.float32)})
    victim = Path("b.data" if kind == "external" else "b")
    content = victim.read_bytes()
    os.utime(victim, (0, 0))

    def interfere(*_):
        if change == "replaced":
            Path("new").write_bytes(content)
            Path("new").replace(victim)
        else:
            victim.write_bytes(content if change == "rewritten" else b"")

    monkeypatch.setattr("leantensor.files.blocks.BLOCK_BYTES", 1 << 16)
    monkeypatch.setattr("leantensor.cli.main.progress_bar", lambda: nullcontext(interfere))
    assert f"{victim.name}: changed while it was being read" in trouble("a", "b")


@pytest.mark.parametrize("kind", ["safetensors", "npz", "torch", "legacy", "npy"])
def test_what_follows_in_the_same_file_shows(command, kind):
    for path, value in (("first", 1), ("second", 2), ("third", 3)):
        save = SAVERS.get(kind) or (lambda x, y: save_npz(x, {"arr": y["x"]}, np.save))
        save(path, {"x": np.float32([value])})
    first, second, third = (Path(x).read_bytes() for x in ("first", "second", "third"))
    Path("a").write_bytes(first + second + first)
    Path("b").write_bytes(first + third + first)
    status, out, err = command("diff", "a", "b")
    assert status == 2
    assert re.search("belong to no tensor|more than one archive", "\n".join(out + err))


def test_weights_in_attributes_and_a_changed_graph_show(diff):
    for path, value in (("a", 1.0), ("b", 2.0)):
        linear = helper.make_node(
            "LinearRegressor", ["x"], ["y"], domain="ai.onnx.ml", coefficients=[0.5, value]
        )
        onnx.save(helper.make_model(helper.make_graph([linear], "g", [], [])), path, "protobuf")
    _, out, found = diff()
    assert found["y/coefficients"]["status"] == "values"
    assert "metadata differs, which is not judged: graph" in out


def test_shared_nans_are_equal_but_mentioned(diff):
    for path in "ab":
        save_npz(path, {"x": np.float32([1, np.nan])})
    status, out, _ = diff()
    assert status == 0
    assert "NaN in the same places" in out


def test_strings_across_formats(diff):
    save_onnx("a", {"x": np.array(["é", "b"], object), "y": np.array(["1"], object)})
    save_npz("b", {"x": np.array(["é", "b"]), "y": np.array([1])})
    assert {k: x["status"] for k, x in diff()[2].items()} == {"x": "same", "y": "dtype"}


def test_names_stay_text_on_one_screen(diff):
    names = [f"[red]\x1b[2J\n{i}" for i in range(200)]
    save_file({name: np.float32([1]) for name in names[:150]}, "a")
    save_file({name: np.float32([2]) for name in names[50:]}, "b")
    out = diff()[1]
    assert r"[red]\x1b[2J\n" in out
    assert len(out.splitlines()) <= 24


def test_prefixes_and_filters(diff, trouble):
    save_npz("a", {f"module.{name}": x for name, x in WEIGHTS.items()})
    save_npz("b", WEIGHTS)
    save_npz("c", {f"model.{name}": x for name, x in WEIGHTS.items()})
    assert "--strip-prefix module." in diff()[1]
    assert "--strip-prefix module. --strip-prefix model." in diff(paths="ac")[1]
    status, _, found = diff("--strip-prefix", "module.", "--include", "fc.*", "--include", "steps")
    assert (status, len(found)) == (0, 3)
    assert "nothing to compare" in trouble("a", "b", "--include", "nowhere")
    assert "both --rtol and --atol" in trouble("a", "b", "--rtol", 1)
    assert "would overwrite" in trouble("a", "b", "--json", "b")
    save_npz("a", {"module.x": 1, "x": 1})
    assert "both 'module.x' and 'x'" in trouble("a", "b", "--strip-prefix", "module.")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_training_checkpoint(diff):
    eye = torch.eye(3)
    quantized = torch.quantize_per_tensor(eye, 0.5, 0, torch.qint8)
    shared = {"meta": eye.to("meta"), "loss": float("nan"), "tag": None}
    a = {"epoch": 3, "groups": [{"eps": 1e-8}], "s": eye.to_sparse(), "q": quantized, "step": 5}
    b = {"epoch": 4, "groups": [{"eps": 2e-8}], "s": eye.T, "q": eye, "step": torch.tensor(5)}
    torch.save(a | shared, "a")
    torch.save(b | shared, "b")
    _, out, found = diff()
    assert {k: x["status"] for k, x in found.items() if x["status"] != "same"} == {
        "epoch": "values",
        "groups.0.eps": "values",
        "q": "dtype",
        "meta": "not_compared",
    }
    assert "3 vs 4" in out
    assert diff(paths="aa")[0] == 2


def test_pickles_are_never_loaded(trouble):
    torch.save(torch.nn.Linear(1, 1), "module")
    Path("plain").write_bytes(pickle.dumps({"x": 1}))
    save_npz("objects", {"x": np.array([{}])})
    for path in ("module", "plain", "objects"):
        assert "pickled Python object" in trouble(path, path)


def test_torch_files_need_no_torch(diff, monkeypatch):
    save_torch("a", WEIGHTS)
    monkeypatch.setitem(sys.modules, "torch", None)
    assert diff(paths="aa")[0] == 0


@pytest.mark.parametrize("kind", [x for x in SAVERS if x not in ("sharded", "distributed")])
def test_truncated_files(trouble, kind):
    SAVERS[kind]("a", WEIGHTS)
    whole = Path("a").read_bytes()
    for length in (*range(0, len(whole), len(whole) // 15), len(whole) - 1):
        Path("b").write_bytes(whole[:length])
        assert trouble("a", "b").startswith("error: b: ")


@pytest.mark.parametrize("kind", ["npz", "torch"])
def test_a_corrupt_member(trouble, kind):
    SAVERS[kind]("a", {"x": np.full(9000, 7, np.uint8)})
    Path("b").write_bytes(Path("a").read_bytes().replace(b"\7\7\7", b"\7\6\7", 1))
    assert "b: member" in trouble("a", "b")


def test_a_storage_that_is_longer_than_its_record(trouble):
    save_torch("a", {"x": np.ones(9), "y": np.ones(9)})
    with zipfile.ZipFile("a") as whole, zipfile.ZipFile("b", "w") as cut:
        for name in whole.namelist():
            cut.writestr(name, whole.read(name)[: 8 if name.endswith("data/0") else None])
    assert "b: is a truncated or damaged PyTorch file" in trouble("a", "b")


def test_bad_shards(diff, trouble):
    save_sharded("a", WEIGHTS)
    index, shard = Path("a/m.safetensors.index.json"), Path("a/m-00002-of-00004.safetensors")
    assert diff(paths=("a", index))[0] == 0
    save_file({name: WEIGHTS[name] for name in ("fc.bias", "steps")}, shard)
    assert "'steps' is in both" in trouble("a", "a")
    save_file({"other": WEIGHTS["steps"]}, shard)
    assert "lacks tensor 'fc.bias'" in trouble("a", "a")
    shard.rename("moved")
    assert "is missing" in trouble("a", "a")
    index.write_text(json.dumps({"weight_map": {"other": "../moved"}}))
    assert "is outside" in trouble("a", "a")
    index.unlink()
    assert f"{shard.name}' is missing" in trouble("a", "a")


def test_a_hugging_face_cache(diff):
    save_sharded("blobs", WEIGHTS)
    Path("snapshots/main").mkdir(parents=True)
    for blob in Path("blobs").iterdir():
        Path("snapshots/main", blob.name).symlink_to(f"../../{blob}")
    assert diff(paths=("snapshots/main", "blobs"))[0] == 0


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("kind", ["npz", "torch"])
def test_imports_are_light_and_memory_is_flat(tmp_path, kind):
    script = """
import re, sys
from leantensor.cli.main import run_command
assert run_command(["diff", *sys.argv[1:]]) == 0
assert not {"torch", "onnx", "ml_dtypes"} & set(sys.modules)
print(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
"""
    paths, peaks = [tmp_path / "a", tmp_path / "b"], []
    for size in (2**21, 2**24):
        tensors = {"x": np.ones(size, np.float32)}
        save_file(tensors, paths[0])
        SAVERS[kind](paths[1], tensors)
        if not peaks:  # Compiling a kernel imports more, and takes memory of its own.
            subprocess.run([sys.executable, "-c", script, *paths], check=False, capture_output=True)
        out = subprocess.check_output([sys.executable, "-c", script, *paths], text=True)
        peaks.append(int(out.split()[-1]))
    assert peaks[1] - peaks[0] < 16 * 1024
