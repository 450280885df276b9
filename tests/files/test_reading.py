import io
import json
import sys
import zipfile
from pathlib import Path

import gguf
import h5py
import numpy as np
import pytest
from onnx import helper, numpy_helper

from leantensor.files import read_tensors

# Saved by Keras 3.16: two Dense layers, the second in bfloat16.
KERAS = Path(__file__).parents[1] / "data" / "keras" / "dense.keras"
ARRAYS = {
    "matrix": np.arange(6, dtype=np.float32).reshape(2, 3),
    "fortran": np.asfortranarray(np.arange(6).reshape(2, 3)),
    "big-endian": np.array([1, 2], ">i4"),
    "scalar": np.array(True),
    "empty": np.zeros((0, 2)),
    "text": np.array(["a", "bc"]),
}
PAIR = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}
SECOND = PAIR | {"shape": [1], "data_offsets": [4, 8]}


def saved(save, *arrays, **named):
    buffer = io.BytesIO()
    save(buffer, *arrays, **named)
    return buffer.getvalue()


def with_header(text, data=bytes(8)):
    return len(text).to_bytes(8, "little") + text.encode() + data


def safetensors_with(data=bytes(8), **fields):
    return with_header(json.dumps({"x": PAIR | fields}), data)


def zipped(name, content):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(
            zipfile.ZipInfo(name), content
        )  # with no time, which a test's name would show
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


@pytest.mark.parametrize(
    ("code", "name"),
    [("F4", "float4_e2m1fn"), ("F6_E2M3", "float6_e2m3fn"), ("F6_E3M2", "float6_e3m2fn")],
)
def test_packed_safetensors(path, monkeypatch, code, name):
    monkeypatch.setattr("leantensor.files.packed_types.PIECE_ELEMENTS", 24)
    bits = int(code[1])
    codes = np.arange(64, dtype=np.uint8) % 2**bits
    data = sum(int(x) << bits * i for i, x in enumerate(codes)).to_bytes(8 * bits, "little")
    path.write_bytes(safetensors_with(data, dtype=code, shape=[8, 8], data_offsets=[0, len(data)]))
    found = read_tensors(path)["x"]
    assert (found.dtype.name, found.shape) == (name, (8, 8))
    assert found.tobytes() == codes.tobytes()


@pytest.mark.parametrize(
    "array", [np.float32([[1, 2]]), np.array(3), np.int64([1, 8]), np.zeros((0, 2), bool)]
)
def test_onnx_tensors(path, array):
    typed = helper.make_tensor(
        "t", helper.np_dtype_to_tensor_dtype(array.dtype), array.shape, array
    )
    for proto, name in [
        (numpy_helper.from_array(array), "x"),
        (typed, "t"),
        (numpy_helper.from_list([array], "s"), "s/0"),
    ]:
        path.write_bytes(proto.SerializeToString())
        np.testing.assert_array_equal(read_tensors(path)[name], array, strict=True)


@pytest.mark.parametrize("compression", [None, zipfile.ZIP_DEFLATED])
def test_a_model_that_keras_saved(path, compression):
    with zipfile.ZipFile(KERAS) as source, zipfile.ZipFile(path, "w", compression or 0) as copy:
        for name in source.namelist():
            copy.writestr(name, source.read(name))
    tensors = read_tensors(path if compression else KERAS)
    assert {name: (x.dtype.name, x.tolist()) for name, x in tensors.items()} == {
        "layers/dense/vars/0": ("float32", [[0, 1], [2, 3], [4, 5]]),
        "layers/dense/vars/1": ("float32", [1, -1]),
        "layers/dense_1/vars/0": ("bfloat16", [[0.5], [-2]]),
    }


def test_hdf5(path, monkeypatch):
    monkeypatch.setattr("leantensor.files.hdf5_format._PIECE_BYTES", 16)
    numbers = {name: x for name, x in ARRAYS.items() if name != "text"}
    with h5py.File(path, "w") as file:
        file.update(numbers)
        file.create_dataset("a/packed", data=ARRAYS["matrix"], compression="gzip", chunks=(2, 2))
        file["a/words"] = ["é", "b"]
    tensors = read_tensors(path)
    assert tensors.pop("a/words").tolist() == ["é".encode(), b"b"]
    np.testing.assert_equal(tensors, numbers | {"a/packed": ARRAYS["matrix"]})
    with h5py.File(path, "a") as file:
        file["far"] = h5py.ExternalLink("other.h5", "x")
    with pytest.raises(ValueError, match="a link to another file"):
        read_tensors(path)


def write_gguf(path, tensors):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_token_list(["a", "é"])
    writer.add_custom_alignment(64)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def test_gguf_by_value(path, monkeypatch):
    monkeypatch.setattr("leantensor.files.gguf_format.PIECE_ELEMENTS", 512)
    values = np.random.default_rng(0).standard_normal((3, 256), np.float32)
    errors = {"F32": 0, "F16": 2e-3, "BF16": 2e-2, "Q8_0": 2e-2, "Q4_0": 0.5}
    kinds = {name: gguf.GGMLQuantizationType[name] for name in (*errors, "Q4_K")}
    stored = {name: (gguf.quantize(values, kinds[name]), kinds[name]) for name in errors}
    blocks = np.random.default_rng(0).integers(0, 60, (3, 144), np.uint8)
    write_gguf(path, stored | {"Q4_K": (blocks, kinds["Q4_K"])})
    tensors = read_tensors(path)
    for name, error in errors.items():
        np.testing.assert_allclose(tensors[name].astype(np.float32), values, 0, error, strict=True)
    np.testing.assert_array_equal(tensors["Q4_K"], gguf.dequantize(blocks, kinds["Q4_K"]))
    whole = path.read_bytes()
    for length in (*range(1, 500, 7), len(whole) - 100):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=r"x\.misleading: "):
            read_tensors(path)


@pytest.mark.parametrize(("module", "extra"), [("h5py", "hdf5"), ("gguf", "gguf")])
def test_a_missing_extra_is_named(path, monkeypatch, module, extra):
    write_gguf(path, {})
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf"leantensor\[{extra}\]"):
        read_tensors(path if module == "gguf" else KERAS)


BAD_FILES = {
    "is empty": b"",
    "is not a safetensors, NumPy": b"\1\2\3",
    "is text that begins '// a comment": b"// a comment\n{}",
    "pickled Python objects": saved(np.savez, x=np.array([{}])),
    "damaged PyTorch file": zipped("model/data.pkl", b""),
    "invalid .npy header": zipped("x.npy", b"some plain text"),
    "is a zip archive.*notes.txt": zipped("notes.txt", b"some plain text"),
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
    "offsets of tensors 'x' and 'y' overlap": with_header(json.dumps({"x": PAIR, "y": SECOND})),
    "repeats the key 'x'": with_header(f'{{"x": {json.dumps(PAIR)}, "x": {json.dumps(PAIR)}}}'),
    "does not fill whole bytes": safetensors_with(dtype="F4", shape=[15]),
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
    with pytest.raises(ValueError, match="is a folder with no file of tensors"):
        read_tensors(path.parent)
