import io
import json
import zipfile

import numpy as np
import pytest

from leantensor.files import open_tensors, read_tensors

ARRAYS = {
    "matrix": np.arange(6, dtype=np.float32).reshape(2, 3),
    "fortran": np.asfortranarray(np.arange(6).reshape(2, 3)),
    "big-endian": np.array([1, 2], ">i4"),
    "scalar": np.array(True),
    "empty": np.zeros((0, 2)),
    "text": np.array(["a", "bc"]),
}


def saved(save, *arrays, **named):
    buffer = io.BytesIO()
    save(buffer, *arrays, **named)
    return buffer.getvalue()


def safetensors_with(**fields):
    entry = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]} | fields
    header = json.dumps({"x": entry}).encode()
    return len(header).to_bytes(8, "little") + header + bytes(8)


def zipped(name, content):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(name, content)
    return buffer.getvalue()


def npy_claiming(shape):
    header = {"descr": "<f4", "fortran_order": False, "shape": shape}
    return saved(np.lib.format.write_array_header_1_0, header) + bytes(8)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "x.misleading"


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz(path, save):
    path.write_bytes(saved(save, **ARRAYS))
    tensors = read_tensors(path)
    assert list(tensors) == list(ARRAYS)
    for name, array in ARRAYS.items():
        np.testing.assert_array_equal(tensors[name], array, strict=True)


@pytest.mark.parametrize("name", ARRAYS)
def test_npy(path, name):
    path.write_bytes(saved(np.save, ARRAYS[name]))
    np.testing.assert_array_equal(read_tensors(str(path))["x"], ARRAYS[name], strict=True)


def test_safetensors_of_every_dtype(path):
    torch = pytest.importorskip("torch")
    from safetensors.torch import save_file

    names = ["bool", "uint8", "int8", "int16", "uint16", "int32", "uint32", "int64", "uint64"]
    names += ["float16", "bfloat16", "float32", "float64", "complex64", "float8_e4m3fn"]
    names += ["float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"]
    values = torch.tensor([[1.0, 2.0, 4.0]])
    save_file({name: values.to(getattr(torch, name)) for name in names}, path, {"note": "hi"})
    tensors = read_tensors(path)
    assert sorted(tensors) == sorted(names)
    for name, array in tensors.items():
        assert array.dtype.name == name
        assert array.tolist() == ([[True] * 3] if name == "bool" else [[1, 2, 4]])


def test_entries_can_be_streamed(path):
    path.write_bytes(saved(np.savez_compressed, **ARRAYS))
    with open_tensors(path) as entries, entries["matrix"].open_bytes() as stream:
        assert (entries["matrix"].shape, entries["matrix"].nbytes) == ((2, 3), 24)
        assert stream.read(8) == np.float32([0, 1]).tobytes()


BAD_FILES = {
    "is empty": b"",
    "is not an .npz, .npy or safetensors": b"some plain text",
    "pickled Python objects": saved(np.savez, x=np.array([{}])),
    "PyTorch pickle": zipped("model/data.pkl", b""),
    "invalid .npy header": zipped("notes.txt", b"some plain text"),
    "records or untyped bytes": saved(np.save, np.zeros(2, "V2")),
    "claims 4398046511104 bytes": npy_claiming((2**40,)),
    "claims 12 bytes": zipped("x.npy", npy_claiming((3,))),
    "negative shape": npy_claiming((-1,)),
    "Bad CRC": saved(np.savez, x=np.full(9000, 7, np.uint8)).replace(b"\7\7\7", b"\7\6\7", 1),
    "claims a safetensors header": (2**60).to_bytes(8, "little") + b"{}",
    "not valid JSON": (2).to_bytes(8, "little") + b"{x",
    "invalid safetensors header": safetensors_with(shape=[-2]),
    "unsupported dtype 'F7'": safetensors_with(dtype="F7"),
    "has 8 bytes, but F32": safetensors_with(shape=[3]),
    "claims 16 bytes": safetensors_with(shape=[4], data_offsets=[0, 16]),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_bad_files(path, message):
    path.write_bytes(BAD_FILES[message])
    with pytest.raises(ValueError, match=rf"x\.misleading: .*{message}"):
        read_tensors(path)


@pytest.mark.parametrize(
    "whole",
    [saved(np.save, np.ones(2)), saved(np.savez_compressed, x=np.ones(2)), safetensors_with()],
    ids=["npy", "npz", "safetensors"],
)
def test_every_truncation_is_one_line(path, whole):
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=r"\A[^\n]*x\.misleading: [^\n]*\Z"):
            read_tensors(path)


def test_a_missing_file_or_a_folder(path):
    with pytest.raises(FileNotFoundError, match="no such file"):
        read_tensors(path)
    with pytest.raises(ValueError, match="is a folder"):
        read_tensors(path.parent)
