import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import leantensor as lt
from leantensor.kernels.cpu.base.launch import events
from leantensor.torch import optim
from tests.optim.cases import (
    NAMES,
    assert_same,
    densified,
    draw_slices,
    options_of,
    parameters_from,
    step,
)
from tests.support import MIB, scrambled, traced_peak


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("name", NAMES)
@settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(data=st.data())
def test_equals_torch_on_the_densified_gradient(name, engine, data):
    options, rng = data.draw(options_of(name)), np.random.default_rng(0)
    arrays = [rng.normal(size=shape) for shape in [(9, 21), (4, 2, 35), (0, 5)]]
    ours, theirs = parameters_from(arrays), parameters_from(arrays)
    on_tensors = getattr(optim, name)(ours, **options)
    on_arrays = getattr(lt.optim, name)(arrays, **options)
    reference = getattr(torch.optim, name)(theirs, **options)
    for count in (5, 0, 12, 3):
        dense = None if count == 5 else rng.normal(size=(4, 2, 35))
        gradients = [draw_slices(rng, (9, 21), count), dense, np.zeros((0, 5))]
        step(on_tensors, gradients)
        on_arrays.step(gradients)
        step(reference, map(densified, gradients))
    assert_same(ours, theirs)
    assert_same(arrays, theirs)
    for key, expected in reference.state[theirs[0]].items():
        assert_same([on_tensors.state[ours[0]][key]], [expected])


SHAPES = [(7,), *((7, n) for n in (1, 3, 4, 15, 16, 17, 50, 300, 513)), (5, 3, 2, 4)]


@pytest.mark.parametrize("shape", [(), *SHAPES], ids=str)
def test_any_shape_and_strides(shape, rng):
    for lay_out in (np.array, np.asfortranarray, *[lambda x: scrambled(x, rng)] * 4):
        start = rng.normal(size=shape)
        array, theirs = lay_out(start).reshape(shape), parameters_from([start])
        ours, reference = lt.optim.Adam([array], 0.1), torch.optim.Adam(theirs, 0.1)
        dense = [lay_out(rng.normal(size=shape)).reshape(shape), rng.normal(size=shape)]
        for gradient in dense + ([draw_slices(rng, shape)] if shape else []):
            ours.step([gradient])
            step(reference, [np.array(densified(gradient))])
        assert_same([array], theirs)


def test_neighbouring_memory_is_left_alone(rng):
    room = np.ones((6, 40))
    lt.optim.Adam([room[1:5, 2:21]]).step([draw_slices(rng, (4, 19))])
    room[1:5, 2:21] = 1
    assert (room == 1).all()


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("shape", [(7,), (7, 16), (7, 50), (5, 3, 2, 4)], ids=str)
def test_rowwise_adagrad_against_a_loop(shape, lazy, engine, rng):
    expected, totals = rng.normal(size=shape), np.full(shape[0], 0.5)
    tensors, array = parameters_from([expected]), np.array(expected, order="F")
    options = {"lr": 0.1, "weight_decay": 0.2, "initial_accumulator_value": 0.5, "lazy": lazy}
    on_tensors = optim.RowwiseAdagrad(tensors, **options)
    on_arrays = lt.optim.RowwiseAdagrad([array], **options)
    for gradient in (draw_slices(rng, shape), rng.normal(size=shape), draw_slices(rng, shape)):
        step(on_tensors, [gradient])
        on_arrays.step([gradient])
        chosen = lazy and isinstance(gradient, lt.IndexedSlices)
        for row in set(gradient.indices) if chosen else range(shape[0]):
            slope = densified(gradient)[row] + 0.2 * expected[row]
            totals[row] += np.mean(slope**2)
            expected[row] -= 0.1 * slope / (np.sqrt(totals[row]) + 1e-10)
    assert_same([tensors[0], array, on_tensors.state[tensors[0]]["sum"]], [expected] * 2 + [totals])


def test_lazy_adam_equals_sparse_adam(engine, rng):
    start = [rng.normal(size=(30, 20))]
    ours, theirs = parameters_from(start), parameters_from(start)
    lazy, reference = (
        optim.Adam(ours, eps=1e-30, lazy=True),
        torch.optim.SparseAdam(theirs, eps=1e-30),
    )
    for _ in range(5):
        gradients = [draw_slices(rng, (30, 20))]
        step(lazy, gradients)
        step(reference, gradients)
    assert_same(ours, theirs)


def test_lazy_only_selects_rows(rng):
    table = rng.normal(size=(30, 20))
    expected, velocity = table.copy(), np.zeros_like(table)
    optimizer = lt.optim.SGD([table], 0.1, momentum=0.9, weight_decay=0.2, lazy=True)
    for _ in range(4):
        gradient = draw_slices(rng, table.shape)
        optimizer.step([gradient])
        for row in set(gradient.indices):
            velocity[row] = 0.9 * velocity[row] + gradient.to_dense()[row] + 0.2 * expected[row]
            expected[row] -= 0.1 * velocity[row]
    assert_same([table], [expected])


@pytest.mark.parametrize(
    ("name", "options", "sparse", "walk"),
    [
        ("Adam", {"lazy": True}, False, "dense"),
        ("Adam", {}, True, "all rows"),
        ("Adam", {"lazy": True}, True, "given rows"),
        ("SGD", {}, True, "given rows"),
        ("SGD", {"momentum": 0.9}, True, "all rows"),
        ("Adagrad", {}, True, "given rows"),
        ("Adagrad", {"weight_decay": 0.1}, True, "all rows"),
        ("Adagrad", {"eps": 0}, True, "all rows"),
    ],
)
def test_which_rows_are_walked(name, options, sparse, walk, rng):
    gradient, before = draw_slices(rng, (8, 16)), events["update_rows", walk]
    optimizer = getattr(lt.optim, name)([{"params": [np.ones((8, 16))], **options}])
    optimizer.step([gradient if sparse else gradient.to_dense()])
    assert events["update_rows", walk] == before + 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_sums_and_keeps_state_in_float32(dtype, engine):
    (table,) = parameters_from([np.ones((3, 21))], dtype)
    optimizer = optim.Adam([table], lr=0.25)
    step(optimizer, [lt.IndexedSlices(np.ones((5001, 21)), [1] * 5001, (3, 21))])
    mean = optimizer.state[table]["exp_avg"]
    assert mean.dtype == torch.float32
    assert_same([mean[1], table[:, 20]], [np.full(21, 500.1), [1, 0.75, 1]], 1e-6)


def test_channels_last_runs_in_the_kernel(rng):
    weight = torch.randn(4, 3, 5, 5).double().to(memory_format=torch.channels_last)
    weight.grad, expected = torch.ones_like(weight), weight - 0.1
    before, optimizer = events["update_rows", "dense"], optim.Adam([weight], 0.1, eps=0)
    optimizer.step()
    assert events["update_rows", "dense"] == before + 1
    assert optimizer.state[weight]["exp_avg"].stride() == weight.stride()
    assert_same([weight], [expected])


@pytest.mark.parametrize("lazy", [False, True])
def test_same_bits_on_any_thread_count(lazy, threads, rng):
    start, gradient = rng.normal(size=(5000, 50)), draw_slices(rng, (5000, 50))
    results = [start.copy(), start.copy()]
    for count, table in zip((1, 3), results, strict=True):
        threads(count)
        lt.optim.Adam([table], 0.1, eps=1e-30, lazy=lazy).step([gradient])
    np.testing.assert_array_equal(*results)
    assert_same(results[:1], [start - 0.1 * np.sign(gradient.to_dense())])


def test_idle_state_does_not_stay_subnormal():
    optimizer = lt.optim.Adam([np.ones(8, np.float32)])
    optimizer.step([np.full(8, 1e-38, np.float32)])
    assert not optimizer.state_dict()["state"][0]["exp_avg"].any()


@pytest.mark.parametrize("order", ["C", "F"])
def test_a_step_allocates_nothing_like_the_table(order, rng):
    table = np.zeros((20_000, 64), order=order)
    optimizer, gradient = lt.optim.Adam([table]), draw_slices(rng, table.shape, 5000).coalesce()
    assert traced_peak(lambda: optimizer.step([gradient])) < MIB / 4


def test_numpy_optimisers_do_not_import_torch():
    script = "import sys, leantensor; leantensor.optim.Adam; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
