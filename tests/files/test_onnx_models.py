import gzip
import os

import ml_dtypes
import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import numpy_helper

import leantensor as lt
from leantensor.files.onnx_tensors import decode
from tests.graph.building import BACKENDS, dense_layer, save, save_with_external_data

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize 9\n" % (b"a" * 64)
FEEDS = {"x": np.ones((2, 4), np.float32)}


def assert_runs(path, backend):
    backend += ":precision=f32" if backend == "openvino" else ""
    expected = lt.GraphModel(dense_layer()).execute(FEEDS)["y"]
    np.testing.assert_allclose(lt.GraphModel(path, backend).execute(FEEDS)["y"], expected, 1e-4)


@pytest.mark.filterwarnings("ignore:The onnxtxt format")
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("syntax", ["onnxtxt", "textproto", "json"])
def test_text_models_run(tmp_path, syntax, encoding):
    path = tmp_path / "m.onnx"
    onnx.save(dense_layer(), path, syntax)
    text = path.read_text()
    path.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert_runs(path, "onnxruntime")
    path.write_text(text[: len(text) // 2])
    with pytest.raises(ValueError, match=rf"is ONNX as text \({syntax}\), with a mistake"):
        lt.GraphModel(path)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", [b"m.ort", b"m.pb", b"m.xml", b"mod\xe8le.onnx"])
def test_a_model_runs_whatever_its_name(tmp_path, name, backend):
    path = save_with_external_data(dense_layer(), tmp_path)
    assert_runs(path.rename(tmp_path / os.fsdecode(name)), backend)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (POINTER, "Git LFS pointer"),
        (gzip.compress(b"model", mtime=0), "unpack it first"),
        (b"<!DOCTYPE html><html>", "a web page"),
        (b"\2\0\0\0\0\0\0\0{}", "a safetensors file, not an ONNX model"),
        (b'{"a": 1}', "JSON, not an ONNX model"),
    ],
)
def test_other_files_are_named(tmp_path, content, message):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        lt.GraphModel(tmp_path / "m.onnx")


def test_a_real_ort_file_is_named(tmp_path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "m.ort")
    onnxruntime.InferenceSession(save(dense_layer(), tmp_path / "m.onnx"), options)
    with pytest.raises(ValueError, match=r"ONNX Runtime's own \.ort format"):
        lt.GraphModel((tmp_path / "m.ort").rename(tmp_path / "renamed.onnx"))


def test_a_pointer_in_place_of_external_data(tmp_path):
    path = save_with_external_data(dense_layer(), tmp_path)
    (tmp_path / "data.bin").write_bytes(POINTER)  # long enough to pass for the weights
    with pytest.raises(ValueError, match=r"'data\.bin' is a Git LFS pointer"):
        lt.GraphModel(path)


@given(
    st.sampled_from(["int2", "uint2", "int4", "uint4", "float4_e2m1fn", "float6_e2m3fn"]),
    st.lists(st.integers(-8, 8), max_size=20),
)
def test_packed_types_read_as_onnx_wrote_them(name, values):
    array = np.array(values, np.int8).astype(getattr(ml_dtypes, name))
    found = decode(numpy_helper.from_array(array), None)
    assert (found.dtype, found.tolist()) == (array.dtype, array.tolist())
