"""PyTorch's files, against what torch itself saved."""

import argparse
import collections
import io
import os
import pickle
import random
import zipfile

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.checkpoint import metadata
from torch.distributed.checkpoint.filesystem import _StorageInfo

from leantensor.files import read_tensors
from leantensor.files.checkpoint import open_checkpoint
from leantensor.files.entries import UnreadableEntry
from leantensor.files.pytorch.pickles import parse_pickle

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
LAYOUTS = {"zip": {}, "legacy": {"_use_new_zipfile_serialization": False}}
LAYOUTS["protocol 5"] = {"pickle_protocol": 5}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "x.pt"


def assert_reads(path, expected):
    found = read_tensors(path)
    assert list(found) == list(expected)
    for name, tensor in expected.items():
        assert found[name].dtype.name == str(tensor.dtype).removeprefix("torch."), name
        assert (found[name].shape, found[name].tolist()) == (tensor.shape, tensor.tolist()), name


@pytest.mark.parametrize("layout", LAYOUTS)
def test_dtypes_and_views(path, layout):
    x = torch.arange(1.0, 25).reshape(1, 2, 3, 4)
    names = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float64"]
    names += ["complex64", "complex128"]
    names += [] if layout == "legacy" else ["uint16", "uint64", "float8_e4m3fn", "float8_e5m2"]
    tensors = {name: x.to(getattr(torch, name)) for name in names} | {
        "transposed": x[0, 0].T,
        "offset": x[0, 1],
        "strided": x[..., 1::2],
        "expanded": x[0, 0, 1].expand(3, 4),
        "channels_last": x.to(memory_format=torch.channels_last),
        "scalar": x[0, 1, 2, 3],
        "empty": x[:, :0, :, 1:],
        "conjugated": (x * 1j).conj(),
        "negated": (x * 1j).conj().imag,
        "parameter": torch.nn.Parameter(x),
    }
    tensors["parameter"].is_initialised = True
    torch.save(collections.OrderedDict(tensors), path, **LAYOUTS[layout])
    assert_reads(path, tensors)


def test_an_archive_that_was_compressed_afterwards(path):
    tensors, saved = {"x": torch.arange(9.0)[3:]}, io.BytesIO()
    torch.save(tensors, saved)
    with zipfile.ZipFile(saved) as source, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as copy:
        for name in source.namelist():
            copy.writestr(name, source.read(name))
    assert_reads(path, tensors)


def test_quantised_and_sparse_tensors_by_value(path):
    x = torch.arange(24.0).reshape(4, 6) % 5
    scales, zeros = torch.tensor([0.5, 1, 2, 4]), torch.tensor([0, 1, 2, 3])
    kinds = (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4)
    quantised = {str(kind): torch.quantize_per_tensor(x, 0.5, 1, kind) for kind in kinds}
    quantised["rows"] = torch.quantize_per_channel(x, scales, zeros, 0, torch.qint8)
    quantised["columns"] = torch.quantize_per_channel(x.T, scales, zeros / 2, 1, torch.quint8)
    sparse = {
        "repeats": torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (3,)),
        "nothing": torch.zeros(2).to_sparse(),
        "hybrid": x.bfloat16().to_sparse(1),
        "csr": x.to_sparse_csr(),
        "bsc": x.to_sparse_bsc((2, 2)),
    }
    torch.save(quantised | sparse, path)
    expected = {name: x.dequantize() for name, x in quantised.items()}
    assert_reads(path, expected | {name: x.to_dense() for name, x in sparse.items()})


def test_float4_agrees_with_safetensors(path):
    from safetensors.torch import save_file

    pairs = {"x": torch.tensor([[0x21, 0xF7]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)}
    for save in (torch.save, save_file):
        save(pairs, path)
        assert read_tensors(path)["x"].tolist() == [[0.5, 1, 6, -6]]


class Trap:
    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return os.mkdir, (str(self.folder),)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_foreign_objects_are_listed_and_never_run(path, layout):
    state = np.random.RandomState(0).get_state()
    content = {
        "args": argparse.Namespace(hidden=torch.ones(2)),
        "trap": Trap(path.with_name("ran")),
        "objects": np.array([{}]),
        "w": torch.ones(2),
        "best": np.float32(0.5),
        "table": np.asfortranarray(np.arange(6, dtype=">i2").reshape(2, 3)),
        "rng": {
            "numpy": state,
            "python": random.Random(0).getstate(),
            "torch": torch.get_rng_state(),
        },
        "plain": [torch.float16, torch.device("cpu"), torch.Size([2]), b"\xff", {1}, 1j],
    }
    torch.save(content, path, **LAYOUTS[layout])
    with open_checkpoint(path) as checkpoint:
        entries = checkpoint.entries
        unread = {k: x.reason for k, x in entries.items() if isinstance(x, UnreadableEntry)}
        assert list(unread) == ["args", "trap", "objects"]
        assert "argparse.Namespace" in unread["args"]
        assert (entries["w"].read().tolist(), entries["best"].value) == ([1, 1], 0.5)
        assert entries["table"].read().tolist() == [[0, 1, 2], [3, 4, 5]]
        np.testing.assert_array_equal(entries["rng.numpy.1"].read(), state[1])
        assert [entries[f"plain.{x}"].value for x in ("2.0", 3, 4, 5)] == [2, b"\xff", {1}, 1j]
    assert not path.with_name("ran").exists()


PLAIN = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text("aé\n")
    | st.binary(),
    lambda x: st.lists(x) | st.lists(x).map(tuple) | st.dictionaries(st.text("aé\n"), x),
    max_leaves=10,
)


@given(PLAIN, st.integers(2, 5))
def test_plain_values_parse_as_they_unpickle(value, protocol):
    assert parse_pickle(io.BytesIO(pickle.dumps([value, value], protocol))) == [value, value]


@pytest.mark.parametrize("layout", ["legacy", "zip"])
def test_a_damaged_index_is_a_value_error(path, layout):
    saved, rng = io.BytesIO(), random.Random(0)
    x = torch.ones(2, 3)
    quantised = torch.quantize_per_tensor(x, 1.0, 0, torch.qint8)
    torch.save({"x": x[:, 1:], "q": quantised, "n": np.ones(2)}, saved, **LAYOUTS[layout])
    refused = 0
    for _ in range(300):
        content = bytearray(saved.getvalue())
        content[rng.randrange(len(content))] = rng.randrange(256)
        path.write_bytes(content)
        try:
            read_tensors(path)
        except ValueError:
            refused += 1
    assert refused > 50


def save_in_chunks(folder, whole, boxes):
    """As one rank for each box would."""
    chunks, places = [], {}
    for rank, box in enumerate(boxes):
        file = folder / f"__{rank}_0.distcp"
        with file.open("wb") as stream:
            stream.write(b"before")
            torch.save(whole[box].clone(), stream)
        origin = torch.Size(axis.start for axis in box)
        chunks.append(metadata.ChunkStorageMetadata(origin, whole[box].shape))
        place = _StorageInfo(file.name, 6, file.stat().st_size - 6)
        places[metadata.MetadataIndex("w", origin)] = place
    tensor = metadata.TensorStorageMetadata(
        metadata.TensorProperties(whole.dtype), whole.shape, chunks
    )
    index = metadata.Metadata({"w": tensor}, storage_data=places)
    (folder / ".metadata").write_bytes(pickle.dumps(index))


@pytest.mark.parametrize("piece_bytes", [8, 40, 1 << 22])
def test_chunks_of_several_ranks(tmp_path, monkeypatch, piece_bytes):
    monkeypatch.setattr("leantensor.files.pytorch.distributed._PIECE_BYTES", piece_bytes)
    whole = torch.arange(35.0).reshape(5, 7).bfloat16()
    boxes = [np.s_[0:3, 0:4], np.s_[0:3, 4:7], np.s_[3:5, 0:7], np.s_[5:5, 0:7]]
    save_in_chunks(tmp_path, whole, boxes)
    loaded = {"w": torch.zeros_like(whole)}
    dcp.load(loaded, checkpoint_id=tmp_path, no_dist=True)
    assert loaded["w"].equal(whole)
    assert_reads(tmp_path, loaded)

    os.truncate(tmp_path / "__1_0.distcp", 99)
    with pytest.raises(ValueError, match=r"'__1_0\.distcp' is truncated"):
        read_tensors(tmp_path)
    save_in_chunks(tmp_path, whole, [np.s_[0:3, 0:7], np.s_[2:4, 0:7]])
    with pytest.raises(ValueError, match="leave a gap"):
        read_tensors(tmp_path)


def test_ranks_that_each_wrote_an_index(tmp_path):
    for rank in (0, 1):
        file = tmp_path / f"__{rank}_0.distcp"
        torch.save(10 + rank, file)
        place = _StorageInfo(file.name, 0, file.stat().st_size)
        index = metadata.Metadata(
            {"seed": metadata.BytesStorageMetadata()},
            storage_data={metadata.MetadataIndex("seed"): place},
        )
        (tmp_path / f"__{rank}.metadata").write_bytes(pickle.dumps(index))
    assert read_tensors(tmp_path) == {"seed": 10, "seed (__1.metadata)": 11}


def test_a_distributed_checkpoint_has_the_names_of_a_plain_one(tmp_path, path):
    layer = torch.nn.Linear(2, 2)
    optimiser = torch.optim.Adam(layer.parameters())
    layer(torch.ones(2)).sum().backward()
    optimiser.step()
    state = {"model": layer.state_dict(), "optimiser": optimiser.state_dict(), "epoch": 3}
    torch.save(state, path)
    dcp.save(state, checkpoint_id=tmp_path / "d", no_dist=True)
    np.testing.assert_equal(read_tensors(tmp_path / "d"), read_tensors(path))
    with pytest.raises(ValueError, match=r"more than one archive.*name its folder"):
        read_tensors(tmp_path / "d" / "__0_0.distcp")

    (tmp_path / "d" / ".metadata").write_bytes(
        pickle.dumps(metadata.Metadata(Trap(tmp_path / "ran")))
    )
    with pytest.raises(ValueError, match="damaged index"):
        read_tensors(tmp_path / "d")
    assert not (tmp_path / "ran").exists()
