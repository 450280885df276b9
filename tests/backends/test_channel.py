"""What crosses to a worker arrives as it was, and weights are not copied on the way."""

import os
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, numpy_helper

import leantensor as lt
from leantensor.backends.protocol import Backend
from leantensor.backends.runner import Runner
from leantensor.backends.stage import stage
from leantensor.backends.worker import channel
from leantensor.graph import wire
from leantensor.graph.loader import load_graph
from leantensor.graph.pieces import cut
from tests.graph.building import (
    dense_layer,
    model,
    node,
    save_as_hub_snapshot,
    save_with_external_data,
    tensor,
)


@pytest.fixture
def cross(tmp_path):
    ring = str(tmp_path / "ring")
    channel.create_ring(ring)
    (a, b), (c, d) = os.pipe(), os.pipe()
    ours = channel.Channel(os.fdopen(a, "rb", 0), os.fdopen(d, "wb", 0), ring)
    theirs = channel.Channel(os.fdopen(c, "rb", 0), os.fdopen(b, "wb", 0), ring)

    def there_and_back(message):
        echo = pool.submit(lambda: theirs.send(theirs.receive()))
        echo.add_done_callback(lambda _: echo.exception() and theirs._writing.close())
        ours.send(message)
        answer = ours.receive()
        echo.result()
        return answer

    with ThreadPoolExecutor(1) as pool:
        yield there_and_back
        ours.close()
    theirs.close()


def test_sizes_around_the_ends_of_slots_and_of_the_ring(cross):
    data = np.random.default_rng(0).integers(0, 256, 10 * channel._SLOT_BYTES, np.uint8)
    for slots in (1, channel._SLOTS, channel._SLOTS + 1, 9):
        end = slots * channel._SLOT_BYTES
        for size in range(end - 50, end - 42):  # The rest of the message takes 45 to 46 bytes.
            assert np.array_equal(cross(data[:size]), data[:size])


def test_a_large_array_that_a_message_repeats_is_sent_once(cross):
    a, b = np.arange(2**17), -np.arange(2**17)
    got = cross(
        [b"before", a, {"b": b, "a": a}, a[::-1], b, square := a.reshape(-1, 256), square.T]
    )
    pairs = (got[1], got[2]["a"]), (got[4], got[2]["b"]), (got[1], got[5]), (got[1], got[6])
    assert [np.shares_memory(*x) for x in pairs] == [True, True, True, False]
    assert np.array_equal([got[5], got[6].T], [square, square])
    assert np.array_equal([got[1], got[3], got[4]], [a, a[::-1], b])


def test_every_kind_of_value(cross):
    arrays = [
        np.arange(6, dtype=">i4").reshape(2, 3).T,
        np.array(2.5, ml_dtypes.bfloat16),
        np.zeros((0, 3), bool),
        np.array([["größer", ""]], object),
    ]
    message = {"arrays": arrays, "rest": [None, {7: 0.5}, b"\0\xff", "caf\udce9"]}
    answer = cross(message)
    assert answer["rest"] == message["rest"]
    for got, sent in zip(answer["arrays"], arrays, strict=True):
        assert (got.dtype.name, got.shape, got.tolist()) == (
            sent.dtype.name,
            sent.shape,
            sent.tolist(),
        )


def test_a_mapped_weight_is_sent_as_its_place(cross, tmp_path):
    weights = load_graph(save_with_external_data(dense_layer(), tmp_path)).weights
    arrays = []
    channel._encode(weights, arrays)
    assert arrays == []
    lt.assert_close(cross(weights), dict(weights), rtol=0, atol=0)


@given(st.sampled_from(sorted(wire.NARROW_TYPES)), st.binary(max_size=20))
def test_narrow_types_are_packed_as_onnx_packs_them(name, data):
    number, bits = wire.NARROW_TYPES[name]
    codes = np.frombuffer(data, np.uint8) & (2 ** min(bits, 8) - 1)
    array = codes.astype(f"u{-(-bits // 8)}").view(wire.dtype_named(name))
    proto, raw = numpy_helper.from_array(array), wire.to_raw(array)
    assert (proto.data_type, proto.raw_data) == (number, raw.tobytes())
    assert wire.from_raw(raw, array.dtype, array.shape).tobytes() == array.tobytes()


def test_a_model_past_the_limit_gets_external_data(monkeypatch):
    graph = load_graph(dense_layer(256))
    monkeypatch.setattr(wire, "LARGEST_MESSAGE", 2**16)
    staged = stage(graph, Backend, "once", as_copy=True)
    folder = staged.path.parent
    assert (staged.in_one_piece(), staged.path.stat().st_size < 2**16) == (None, True)
    onnx.checker.check_model(staged.path, full_check=True)
    lt.assert_close(dict(load_graph(staged.path).weights), dict(graph.weights), rtol=0, atol=0)
    del staged
    assert not folder.exists()


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino:precision=f32"])
def test_an_intermediate_of_a_bfloat16_model_past_the_limit(backend, monkeypatch):
    table = np.arange(2**16).reshape(-1, 4).astype(ml_dtypes.bfloat16)
    nodes = [
        node("Gather", ["w", "i"], ["rows"]),
        node("Cast", ["rows"], ["y"], to=TensorProto.FLOAT),
    ]
    served = lt.GraphModel(model(nodes, [tensor("i", [2], np.int64)], ["y"], {"w": table}), backend)
    monkeypatch.setattr(wire, "LARGEST_MESSAGE", 2**16)
    rows = served.execute({"i": [3, 9999]}, ["rows"])["rows"]
    assert (rows.dtype, rows.tolist()) == (table.dtype, table[[3, 9999]].tolist())


@pytest.mark.parametrize("save", [save_with_external_data, save_as_hub_snapshot])
def test_onnx_runtime_reads_a_piece_from_the_external_data_itself(save, tmp_path):
    graph = load_graph(save(dense_layer(256), tmp_path))
    feeds = {"x": np.eye(256, dtype=np.float32)}
    piece = cut(graph, graph.nodes[:1], feeds)
    _, loose, folder = stage(piece, Backend, "once", as_copy=True).in_parts(in_place=True)
    assert (loose, folder.startswith(str(tmp_path))) == ({}, True)
    with Runner("onnxruntime") as runner:
        np.testing.assert_array_equal(runner.run(piece, feeds)["product"], graph.weights["w"])
