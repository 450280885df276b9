"""Logarithms, group and instance norms, max pooling, and sums of integers."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import leantensor as lt
from leantensor import masked
from leantensor.dispatch import devices
from leantensor.torch import nn
from tests.dispatch.test_declarations import portably
from tests.support import MIB, traced_peak

F64 = {"dtype": torch.float64}


@pytest.fixture(params=["cpu", "portable", "export"])
def run(request, monkeypatch):
    if request.param == "export":
        return portably
    monkeypatch.setattr(devices, "_cpu_route", request.param)
    return lambda function, *arguments: function(*arguments)


@settings(max_examples=25)
@given(st.sampled_from([1, 15, 16, 33]), st.sampled_from([0, 1e4]), st.integers(0, 99))
def test_logarithms_equal_torchs_on_the_kept_elements(size, shift, seed):
    torch.manual_seed(seed)
    x, mask = torch.randn(3, size, **F64) * 300 + shift, torch.rand(3, size) < 0.6
    dirty = x.where(mask, torch.nan).numpy()
    logs, totals = masked.log_softmax(dirty, mask, 1), masked.logsumexp(dirty, mask, 1)
    for row, kept in enumerate(mask):
        lt.assert_allclose(logs[row][kept.numpy()], x[row, kept].log_softmax(0), atol=1e-9)
        lt.assert_allclose(logs[row][~kept.numpy()], -np.inf if kept.any() else 0.0)
        lt.assert_allclose(totals[row], x[row, kept].logsumexp(0) if kept.any() else 0.0)


def test_infinities_and_empty_slices(run):
    inf = torch.inf
    x = torch.tensor([[-inf, -inf, 1], [inf, 0, 1], [-inf, 2, 1], [1, 2, 3]], **F64)
    mask = torch.tensor([[1, 1, 0]] * 3 + [[0, 0, 0]])
    assert run(masked.logsumexp, x, mask, 1).tolist() == [-inf, inf, 2, 0]
    assert run(masked.log_softmax, x, mask, 1)[2:].tolist() == [[-inf, 0, -inf], [0, 0, 0]]
    assert run(masked.logsumexp, x[:, :0], None, 1).tolist() == [0] * 4


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64], ids=str)
def test_sums_and_means_of_bool_and_integers(run, dtype):
    x = (torch.arange(70).reshape(2, 35) * 3).to(dtype)
    mask = torch.arange(35)[None] % 3 > 0
    kept = x[:, mask[0]]
    lt.assert_close(run(masked.sum, x, mask, 1), kept.sum(1))
    lt.assert_close(run(masked.mean, x, mask, 1), kept.double().mean(1))


def test_integer_sums_are_exact(run):
    x = torch.tensor([[2**62, 5], [1, 7], [9, 9]])
    assert run(masked.sum, x, [[1], [1], [0]], 0).tolist() == [2**62 + 1, 12]
    assert masked.sum(np.uint64([2**63, 1, 7]), [1, 1, 0]) == 2**63 + 1


@pytest.mark.parametrize(
    ("name", "arguments", "options"),
    [
        ("GroupNorm", (2, 6), {}),
        ("GroupNorm", (3, 6), {"affine": False}),
        ("InstanceNorm1d", (6,), {}),
        ("InstanceNorm2d", (6,), {"affine": True}),
        ("InstanceNorm3d", (6,), {"affine": True}),
    ],
)
def test_norms_equal_torchs_on_each_item_without_its_padding(run, name, arguments, options):
    torch.manual_seed(0)
    theirs = getattr(torch.nn, name)(*arguments, **options, **F64)
    ours = getattr(nn, f"Masked{name}")(*arguments, **options, **F64)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    rest, lengths = [2] * {"2d": 1, "3d": 2}.get(name[-2:], 0), [19, 0, 4]
    x = (torch.randn(3, 6, 19, *rest, **F64) + 50).requires_grad_()
    assert torch.equal(ours(x), theirs(x))
    dirty, expected = torch.full_like(x, torch.nan), torch.zeros_like(x)
    for item in (0, 2):
        own = (slice(item, item + 1), slice(None), slice(lengths[item]))
        dirty[own], expected[own] = x[own], theirs(x[own])
    got, upstream = run(lambda: ours(dirty, lengths=lengths)), torch.randn_like(x)
    lt.assert_close(got, expected)
    lt.assert_close(
        torch.autograd.grad(got, [x, *ours.parameters()], upstream),
        torch.autograd.grad(expected, [x, *theirs.parameters()], upstream),
    )


def test_instance_norm_tracks_the_statistics_of_what_is_kept():
    theirs = torch.nn.InstanceNorm1d(3, track_running_stats=True, **F64)
    ours = nn.MaskedInstanceNorm1d(3, track_running_stats=True, **F64)
    x = torch.randn(3, 3, 6, **F64)
    ours(x, lengths=[0, 0, 0])
    for training in (True, False):
        got = ours.train(training)(x, lengths=[4, 4, 0])
        lt.assert_close(got[:2, :, :4], theirs.train(training)(x[:2, :, :4]))
        lt.assert_close(ours.state_dict(), theirs.state_dict())


def test_group_norm_of_many_items_needs_no_temporary():
    x = torch.randn(20_000, 64, **F64, requires_grad=True)
    weight, upstream = torch.randn(64, **F64, requires_grad=True), torch.randn_like(x)
    got, expected = (
        masked.group_norm(x, None, 4, weight),
        torch.nn.functional.group_norm(x, 4, weight),
    )
    lt.assert_close(*(torch.autograd.grad(y, [x, weight], upstream) for y in (got, expected)))
    plain = x.detach().numpy()
    assert traced_peak(lambda: masked.group_norm(plain, None, 4)) < plain.nbytes + 3 * MIB


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_groups": 4}, "num_groups is 4; it must be positive and divide the 6 channels"),
        ({"num_groups": 0}, "num_groups is 0"),
        ({"num_groups": 1, "axis": 0}, "which is the batch"),
        ({"num_groups": 1, "weight": np.ones(2)}, r"must be \(6,\)"),
    ],
)
def test_bad_groups(options, message):
    with pytest.raises(ValueError, match=message):
        masked.group_norm(np.ones((2, 6, 3)), None, **options)


def test_max_pooling():
    x = torch.tensor([[[-3.0, -2, torch.nan]], [[1, 2, 3]]])
    assert nn.MaskedMaxPool1d()(x, lengths=[2, 0]).tolist() == [[-2], [0]]
    pool = nn.MaskedMaxPool1d(channels_last=True, keepdim=True)
    assert pool(x.mT, torch.tensor([[1, 0, 0], [1, 1, 0]])).tolist() == [[[-3]], [[2]]]
