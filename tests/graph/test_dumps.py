import asyncio
import gc
import threading
import time
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import leantensor as lt
from tests.graph.building import (
    BACKENDS,
    branching,
    dense_layer,
    doubling,
    model,
    needs,
    node,
    tensor,
)

X = np.ones((2, 4), np.float32)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_dump_holds_everything_in_order(backend):
    layer = lt.GraphModel(dense_layer(), backend)
    with lt.keep_tensors() as dumps, lt.keep_tensors("s*") as narrow:
        y = layer.execute({"x": X})["y"]
        asyncio.run(layer.execute_async({"x": X}))
    layer.execute({"x": X})
    first, second = dumps
    assert list(first) == list(second) == ["x", "w", "b", "product", "sum", "y"]
    kinds = ["input", "weight", "weight", "intermediate", "intermediate", "output"]
    assert list(map(first.kind, first)) == kinds
    assert [list(dump) for dump in narrow] == [["sum"], ["sum"]]
    assert not any(array.flags.writeable for array in first.values())
    assert np.shares_memory(first["w"], second["w"])
    np.testing.assert_array_equal(first["y"], y)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("pattern", ["*", "view*"])
def test_the_caller_cannot_change_a_dump(backend, pattern):
    nodes = [
        node("Transpose", ["x"], ["view[0]"]),
        node("Neg", ["view[0]"], ["view[1]"]),
        node("Identity", ["view[1]"], ["y"]),
    ]
    x = np.ones(3, np.float32)
    with lt.keep_tensors(pattern) as dumps, lt.keep_tensors("view[0]") as exact:
        views = lt.GraphModel(model(nodes, [tensor("x", [3])], ["y"]), backend)
        y = views.execute({"x": x})["y"]
    x[:] = y[:] = 7
    assert all((abs(array) == 1).all() for array in dumps[0].values())
    assert list(exact[0]) == ["view[0]"]


def test_bodies_carry_scope_and_iteration():
    with lt.keep_tensors("y/*") as dumps:
        lt.GraphModel(branching()).execute({"flag": False, "x": [1, 2]})
        lt.GraphModel(doubling()).execute({"trips": 3, "x": [1]})
    assert list(dumps[0]) == ["y/else_branch/minus"]
    assert [dumps[1][f"y/body/{i}/doubled"].item() for i in range(3)] == [2, 4, 8]
    assert dumps[1].kind("y/body/two") == "weight"


@pytest.mark.parametrize("backend", BACKENDS)
def test_sequences_do_not_break_a_dump(backend):
    nodes = [
        node("SequenceConstruct", ["x", "x"], ["pair"]),
        node("ConcatFromSequence", ["pair"], ["y"], axis=0),
    ]
    with lt.keep_tensors() as dumps:
        lt.GraphModel(model(nodes, [tensor("x", [1])], ["y"]), backend).execute({"x": [1]})
    assert dumps[0]["y"].tolist() == [1, 1]
    assert "openvino" in backend or len(dumps[0]["pair"]) == 2


def test_threads_and_tasks_see_only_their_own():
    layer, barrier = lt.GraphModel(dense_layer()), threading.Barrier(2)

    def in_thread(value):
        with lt.keep_tensors("x") as dumps:
            barrier.wait(10)
            layer.execute({"x": X * value})
            barrier.wait(10)
        return [dump["x"][0, 0] for dump in dumps]

    async def in_task(value):
        with lt.keep_tensors("x") as dumps:
            await asyncio.create_task(layer.execute_async({"x": X * value}))
            late = asyncio.create_task(layer.execute_async({"x": X}))
        await late
        return [dump["x"][0, 0] for dump in dumps]

    async def both():
        return await asyncio.gather(in_task(1), in_task(2))

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(in_thread, [1, 2])) == asyncio.run(both()) == [[1], [2]]


@pytest.fixture
def traced():
    gc.disable()
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    gc.enable()


def test_a_thousand_runs_leak_nothing(traced):
    layer, x = lt.GraphModel(dense_layer()), np.ones((256, 4), np.float32)
    for run in range(1001):
        layer.execute({"x": x})
        with lt.keep_tensors() as dumps:
            layer.execute({"x": x})
        if run == 0:
            before = traced()
    assert traced() - before < 300_000  # Python's free lists; one tensor a run would be 4 MB
    buffer = weakref.ref(dumps[0]["sum"].base)
    dumps[0].dispose()
    assert buffer() is None
    assert not dumps[0]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_failed_run_leaves_no_dump_and_pins_nothing(traced, is_async):
    nodes = [node("Neg", ["x"], ["big"]), node("Reshape", ["big", "shape"], ["y"])]
    broken = lt.GraphModel(model(nodes, [tensor("x")], ["y"], {"shape": [3]}))
    inputs = {"x": np.ones(1 << 20, np.float32)}
    before = traced()
    with lt.keep_tensors() as dumps, pytest.raises(RuntimeError, match="Reshape") as caught:
        asyncio.run(broken.execute_async(inputs)) if is_async else broken.execute(inputs)
    assert caught.value.__cause__
    assert dumps == []
    assert traced() - before < 1 << 21


@pytest.mark.parametrize("backend", ["numpy", needs("onnxruntime")])
def test_cancelling_stops_a_loop(backend):
    loop = lt.GraphModel(doubling(), backend)
    loop.execute({"trips": 1, "x": [0]})

    async def impatient():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(loop.execute_async({"trips": 10**7, "x": [0]}), 0.05)
        return await loop.execute_async({"trips": 2, "x": [1]})

    start = time.monotonic()
    with lt.keep_tensors("y") as dumps:
        assert asyncio.run(impatient())["y"] == 4  # It also waits for the workers.
    assert time.monotonic() - start < 5
    assert len(dumps) == 1
