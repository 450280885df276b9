"""Device results against plain float64 torch, and errors and summaries against the CPU's."""

import dataclasses
import itertools
import re
from functools import partial

import numpy as np
import pytest
import torch

import leantensor as lt
from leantensor.torch import nn, optim
from tests.comparison.test_compare import awkward_pair
from tests.gpu import references

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")
MODES = ["sum", "mean", "sqrt_n", "max", "min"]
FULL = torch.cuda.is_available()
F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
MASK = torch.tensor([[1, 1, 0, 1], [0, 0, 0, 0], [1, 0, 1, 0]], dtype=torch.bool)[..., None]


def table_of(subset, *axes):
    """The interpreter is slow, so it gets a subset that still meets every boundary."""
    return list(itertools.product(*axes)) if FULL else subset


def check(device, kernels, function, reference, *arguments):
    """Results, and gradients for whatever requires them. Returns the device's."""

    def in_float64(*given):
        floats = [torch.is_tensor(x) and x.is_floating_point() for x in given]
        out = reference(*(x.double() if f else x for x, f in zip(given, floats, strict=True)))
        return out.to(given[0].dtype) if out.is_floating_point() else out

    def evaluate(function, given):
        out = function(*given)
        leaves = [x for x in given if getattr(x, "requires_grad", False)]
        upstream = (
            (torch.arange(out.numel(), device=out.device) % 3 - 0.5).to(out.dtype).view(out.shape)
        )
        return out, *(torch.autograd.grad(out, leaves, upstream) if leaves else ())

    expected, moved = evaluate(in_float64, arguments), list(map(device.put, arguments))
    with device.running(*kernels):
        got = evaluate(function, moved)
    assert {x.device.type for x in got} == {device.name}
    for ours, theirs in zip(got, expected, strict=True):
        # The interpreter truncates to bfloat16 where hardware rounds: one ulp.
        eps = torch.finfo(ours.dtype).eps if ours.is_floating_point() else 0
        rtol, atol = (eps, 1e-3) if ours.itemsize == 2 else (64 * eps, 256 * eps)
        torch.testing.assert_close(
            ours.cpu().to_dense(), theirs, rtol=rtol, atol=atol, equal_nan=True
        )
    return got


@pytest.mark.parametrize(
    ("mode", "width", "dtype", "sparse"),
    table_of(
        [
            ("sum", 128, F32, True),
            ("sum", 257, BF16, False),
            ("mean", 1, F64, False),
            ("mean", 50, F16, True),
            ("sqrt_n", 3, F32, True),
            ("max", 17, F32, True),
            ("min", 8, F16, False),
        ],
        MODES,
        [1, 3, 8, 17, 50, 128, 257, 300],
        [F16, BF16, F32, F64],
        [False, True],
    ),
)
def test_segments_of_every_length(device, mode, width, dtype, sparse):
    torch.manual_seed(0)
    # Empty ones, ones that end on a piece's edge, and one with a head, two pieces and a tail.
    lengths = torch.tensor(
        [0, 1, 9, 0, 502, 512, 7, 1600, 0] if width < 100 or FULL else [0, 1, 9, 1030]
    )
    ids = torch.arange(len(lengths)).repeat_interleave(lengths)
    table = torch.randint(-8, 8, (12, width)).to(dtype).requires_grad_()
    indices = torch.randint(11, ids.shape, dtype=torch.int32)
    weights = (
        None
        if mode in ("max", "min")
        else (torch.randint(1, 5, ids.shape) / 4)
        .to(F32 if dtype.itemsize == 2 else dtype)
        .requires_grad_()
    )
    kernels = ["_reduce"] + ["_add_row_dots"] * (weights is not None)
    function = getattr(lt, f"sparse_segment_{mode}")
    _, gradient, *_ = check(
        device,
        kernels,
        lambda *x: function(*x[:3], weights=x[3], sparse=sparse),
        lambda t, i, s, w: references.reduce_segments(mode, t[i], s, int(s[-1]) + 1, w),
        table,
        indices,
        ids,
        weights,
    )
    assert gradient.is_sparse == sparse
    assert not sparse or gradient._indices().tolist() == [list(range(11))]


@pytest.mark.parametrize("mode", ["mean", "max"])
@pytest.mark.parametrize(
    "lengths",
    [
        pytest.param([511], id="one launch"),
        pytest.param([31, 32, 33, 32, 448, *[0] * 600], id="long from 32"),
        pytest.param([255, 256, 257, 256], id="long from 256"),
        pytest.param([3, 3100], id="pieces"),
    ],
)
def test_where_a_segment_becomes_long(device, monkeypatch, mode, lengths):
    if device.route == "gpu" and lengths[0] == 3:  # more pieces than a tile has rows
        monkeypatch.setattr("leantensor.kernels.gpu.segment._PIECE", 32)
        monkeypatch.setattr("leantensor.kernels.gpu.segment._MOST_TURNS", 4)
    torch.manual_seed(0)
    ids = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
    check(
        device,
        ["_reduce"],
        lambda x, i: getattr(lt, f"segment_{mode}")(x, i, len(lengths)),
        lambda x, i: references.reduce_segments(mode, x, i, len(lengths)),
        torch.randn(len(ids), 3, dtype=F64),
        ids,
    )


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("checked", [True, False])
def test_every_way_to_give_segments(device, mode, checked):
    torch.manual_seed(0)
    table = torch.randn(3, 6, 2, dtype=F64).permute(1, 2, 0).requires_grad_()
    table.data[5] = torch.nan
    ids, offsets = torch.tensor([3, 0, 1, 3, 5, 1]), torch.tensor([0, 2, 2, 4])
    options = {"mode": mode, "check_indices": checked}

    def agrees(function, rows, segment_of_each, segments):
        def reference(t, *_):
            return references.reduce_segments(
                mode, t[rows], torch.tensor(segment_of_each), segments
            )

        check(device, ["_reduce"], function, reference, table, ids, offsets)

    by_ids = getattr(lt, f"segment_{mode}")
    agrees(lambda t, i, o: by_ids(t, i, 7, check_indices=checked), slice(None), ids.tolist(), 7)
    agrees(
        lambda t, i, o: lt.embedding_bag(i, t, o, padding_idx=5, sparse=True, **options),
        ids, [0, 0, 2, 2, -1, 3], 4,
    )  # fmt: skip
    agrees(
        lambda t, i, o: lt.embedding_bag(i, t, o, include_last_offset=True, **options),
        ids, [0, 0, 2, 2, -1, -1], 3,
    )  # fmt: skip
    agrees(lambda t, i, o: lt.embedding_bag(i.view(3, 2), t, **options), ids, [0, 0, 1, 1, 2, 2], 3)


def test_integers_empty_inputs_and_modules(device):
    big, ids = torch.tensor([2**62 + 1, -(2**62), 3]), torch.tensor([1, 1, 0])
    for function, of_two in (
        (lt.segment_sum, 1),
        (lt.segment_max, 2**62 + 1),
        (lt.segment_min, -(2**62)),
    ):
        check(device, ["_reduce"], function, lambda *_, x=of_two: torch.tensor([3, x]), big, ids)
    check(
        device,
        ["_reduce"],
        lambda t, i: lt.segment_mean(t, i, 2),
        lambda t, i: torch.zeros(2, 3),
        torch.ones(0, 3),
        ids[:0],
    )
    module = nn.Embedding(3, 4, padding_idx=0)
    check(
        device,
        ["_reduce"],
        lambda w, i: torch.func.functional_call(module, {"weight": w}, i),
        lambda w, i: torch.nn.functional.embedding(i, w, padding_idx=0),
        module.weight,
        ids,
    )


@pytest.mark.parametrize(
    "call",
    [
        lambda t, i: lt.sparse_segment_sum(t, i([0, 2**40]), i([0, 0])),
        lambda t, i: lt.sparse_segment_sum(t, i([0, -1]), i([1, 0]), 2),
        lambda t, i: lt.sparse_segment_sum(t, i([0, 1]), i([0, 2]), 2),
        lambda t, i: lt.sparse_segment_sum(t, i([0, 1]), i([-1, 0])),
        lambda t, i: lt.sparse_segment_grad(t, t, i([9]), i([0])),
        lambda t, i: lt.embedding_bag(i([[0, 4]]), t),
        lambda t, i: lt.embedding_bag(i([0, 1]), t, i([0, 2, 1])),
        lambda t, i: lt.embedding_bag(i([0, 1]), t, i([1])),
        lambda t, i: lt.embedding_bag(i([0, 1]), t, i([0, 2**40])),
    ],
)
def test_the_same_errors_as_on_the_cpu(device, call):
    with pytest.raises((IndexError, ValueError)) as expected:
        call(torch.ones(4, 3), torch.tensor)
    with pytest.raises(expected.type, match=re.escape(str(expected.value))), device.running():
        call(torch.ones(4, 3, device=device.name), lambda x: torch.tensor(x, device=device.name))


def test_unchecked_calls_skip_bad_indices_and_read_nothing_back(device, monkeypatch):
    table, indices, ids = map(
        device.put, (torch.ones(4, 2), torch.tensor([2**40, 1, -5]), torch.tensor([1, 0, 1]))
    )
    offsets = device.put(torch.tensor([0, 2]))

    def both():
        return (
            lt.sparse_segment_sum(table, indices, ids, 2, check_indices=False),
            lt.embedding_bag(indices, table, offsets, mode="sum", check_indices=False),
        )

    with device.running("_reduce"), monkeypatch.context() as patch:
        for name in ("item", "tolist", "__bool__", "__int__", "__index__"):
            patch.setattr(torch.Tensor, name, lambda _, name=name: pytest.fail(f"{name} waits"))
        results = both()
        if FULL:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                results = both()
            graph.replay()
    assert [x.tolist() for x in results] == [[[1, 1], [0, 0]]] * 2


OPTIMISERS = [
    ("SGD", {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    ("Adagrad", {}),
    ("RowwiseAdagrad", {"weight_decay": 0.1}),
    ("RMSprop", {"centered": True, "momentum": 0.5}),
    ("AdamW", {"amsgrad": True}),
]


@pytest.mark.parametrize(("name", "options"), OPTIMISERS)
@pytest.mark.parametrize(
    ("walk", "shape", "dtype"),
    table_of(
        [
            ("dense", (3, 700), F64),
            ("all", (70, 17), F32),
            ("lazy", (9, 1030), F32),
            ("lazy", (9,), F16),
        ],
        ["dense", "all", "lazy"],
        [(9,), (70, 17), (9, 1030), (9, 2, 3)],
        [F16, F32, F64],
    ),
)
def test_optimisers(device, name, options, walk, shape, dtype):
    torch.manual_seed(0)
    start = torch.randn(shape, dtype=dtype)
    gradients = [torch.randn(shape, dtype=dtype) for _ in range(2)]
    if walk != "dense":
        rows = ([0, 8, 3, 8], [3, len(start) - 1])
        gradients = [
            torch.sparse_coo_tensor([x], g[: len(x)], shape, check_invariants=True)
            for x, g in zip(rows, gradients, strict=True)
        ]

    options, lazy = options | {"lr": 0.1}, walk == "lazy"
    parameter = start.to(device.name, copy=True).requires_grad_()
    optimiser = getattr(optim, name)([parameter], lazy=lazy, **options)
    with device.running("_update"):
        for gradient in gradients:
            parameter.grad = gradient.to(device.name)
            optimiser.step()
    expected, state = references.train(name, options, start, gradients, lazy)
    torch.testing.assert_close(parameter.detach().cpu(), expected.to(dtype))
    # The rows that a float16 gradient repeats are added in float16.
    tolerances = {"rtol": 2e-3, "atol": 2e-3} if dtype == F16 else {}
    torch.testing.assert_close(
        optimiser.state[parameter],
        {
            key: x if key == "step" else x.to(torch.promote_types(dtype, F32))
            for key, x in state.items()
        },
        check_device=False,
        **tolerances,
    )


MASKED = {
    **{
        name: lambda x, m, w, axis, name=name: getattr(lt.masked, name)(x, m, axis)
        for name in ("sum", "mean", "max", "softmax")
    },
    "apply": lambda x, m, w, axis: lt.masked.apply(x, m, -2),
    "moments": lambda x, m, w, axis: torch.stack(lt.masked.moments(x, m, axis)),
    "batch_norm": lambda x, m, w, axis: lt.masked.batch_norm(
        x, m, None, None, w, w, axis=-1, training=True
    ),
    "loss": lambda x, m, w, axis: lt.masked.reduce_loss(
        x, m, w[None, None], "mean_with_sample_weight"
    ),
}


@pytest.mark.parametrize("name", MASKED)
@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    table_of(
        [
            ((3, 4, 2), (0, 2), F64),
            ((3, 20, 130), 1, F32),
            ((3, 4, 2), None, BF16),
            ((3, 2100, 1), 1, F16),
        ],
        [(3, 4, 2), (3, 20, 130), (3, 2100, 1), (3, 500, 384)],
        [None, 0, 1, 2, (0, 2)],
        [F16, BF16, F32, F64],
    ),
)
def test_masked_operations(device, name, shape, axis, dtype):
    torch.manual_seed(0)
    mask = MASK.repeat(1, shape[1] // 4, 1)
    x = torch.where(mask, torch.randn(shape[0], shape[2], shape[1]).mT, torch.nan).to(dtype)
    x = x.contiguous() if dtype == F32 else x
    weight = (torch.rand(shape[2]) + 1).to(dtype).requires_grad_(name in ("batch_norm", "loss"))
    if name == "softmax" and dtype == BF16 and not FULL:
        x = x.float()  # its gradient would start from the interpreter's truncated result
    reference = partial(references.masked, name)
    check(device, ["_sweep"], MASKED[name], reference, x.requires_grad_(), mask, weight, axis)


@pytest.mark.parametrize("name", ["apply", "sum", "softmax"])
@pytest.mark.parametrize(
    ("shape", "mask_shape", "axes", "order"),
    [
        pytest.param((2, 700, 3), (2, 700, 1), (1,), (0, 1, 2), id="runs of three slices"),
        pytest.param((600, 5), (600, 5), (1,), (0, 1), id="short slices"),
        pytest.param((2, 2049), (1, 2049), (1,), (0, 1), id="long slices"),
        pytest.param((2, 2052), (2, 1), (0,), (0, 1), id="many slices, wide"),
        pytest.param((17, 132), (17, 1), (0,), (0, 1), id="rows, wide"),
        pytest.param((65, 36), (65, 1), (1,), (0, 1), id="elements, wide"),
        pytest.param(
            (2, 3, 2, 3, 2, 4),
            (2, 1, 2, 1, 2, 1),
            (0, 1, 2, 3, 5),
            (3, 0, 1, 4, 2, 5),
            id="six loops",
        ),
    ],
)
def test_every_kind_of_masked_tile(device, name, shape, mask_shape, axes, order):
    torch.manual_seed(0)
    mask = torch.rand(mask_shape) < 0.7
    x = torch.empty_permuted(shape, order).copy_(torch.randn(shape).where(mask, torch.nan))
    check(device, ["_sweep"], MASKED[name], partial(references.masked, name), x, mask, None, axes)


def test_other_masked_operations_stay_on_the_device(device):
    scores, mask = map(
        device.put, (torch.tensor([0.1, 0.5, torch.nan, 0.9]), torch.tensor([1, 1, 1, 0]))
    )
    known, big = scores.nan_to_num(), mask * 2**60 + 1
    with device.running():
        weighted = lt.masked.confusion_counts(
            known > 0.3, known, [0.5, 0.2, 0.5], known * 0 + 2, mask
        )
        plain = lt.masked.confusion_counts(mask, scores, [0.0])
        filled = lt.masked.apply(big, mask, 7, out=big.clone())
    with device.running("_sweep"):
        largest = lt.masked.max(scores, mask)
    assert {x.device.type for x in (*weighted, *plain, filled, largest)} == {device.name}
    assert torch.stack(weighted).T.tolist() == [[0, 0, 4, 2], [2, 0, 4, 0], [0, 0, 4, 2]]
    assert torch.stack(plain).T.tolist() == [[2, 1, 0, 1]]
    assert filled.tolist() == [2**60 + 1] * 3 + [7]
    assert largest.isnan()


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("float32", "float32"),
        ("float64", "float64"),
        ("float16", "float32"),
        ("int64", "int64"),
        ("uint64", "int64"),
        ("bool", "uint8"),
    ],
)
@pytest.mark.parametrize("shape", [(1,), (513,), (33, 40)])
def test_compare(device, first, second, shape):
    a, b = map(torch.tensor, awkward_pair(np.random.default_rng(len(first)), shape, first, second))
    b = b.t().contiguous().t()
    options = {"rtol": 2**-7, "atol": 1, "symmetric": len(shape) == 1, "equal_nan": len(shape) == 2}
    expected, pair = dataclasses.asdict(lt.compare(a, b, **options)), (device.put(a), device.put(b))
    with device.running("_summarise"):
        got = dataclasses.asdict(lt.compare(*pair, **options))
    rounded = {name: pytest.approx(expected[name], rel=1e-12) for name in ("relative_l2", "cosine")}
    assert got == expected | rounded


def test_assert_close_gives_the_cpus_message(device):
    def message(place):
        a = torch.arange(2000.0, device=place).bfloat16()
        b = a.clone()
        b[[7, 1999]] = torch.tensor([9, torch.inf], device=place).bfloat16()
        pairs = [
            (a, b),
            (a.to(torch.float8_e5m2), b.to(torch.float8_e5m2)),
            ((a.float() * 1j).conj(), b.float() * -1j),
        ]
        pairs.append((a.float().to_sparse(), b.float().to_sparse()))
        with pytest.raises(AssertionError) as error:
            lt.assert_close(*zip(*pairs, strict=True), sparse_by_value=True)
        return str(error.value)

    with device.running("_summarise"):
        got = message(device.name)
    assert got == message("cpu")
