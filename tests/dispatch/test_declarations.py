"""Each operation's shapes, kernel, portable form and gradient must tell the same story."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import leantensor as lt
from leantensor.arrays.views import dtype_name
from leantensor.dispatch import front_ends, torch_front_end
from leantensor.dispatch.declaration import DECLARED, Result
from leantensor.dispatch.front_end import FrontEnd
from tests.masked.test_torch import FUNCTIONS, MASK, leaves, with_gradients

MODES = ["sum", "mean", "sqrt_n", "max", "min"]


def portably(function, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch_front_end, "torch_is_watching", lambda: True)
        patch.setattr(torch_front_end, "is_exporting", lambda: True)
        return function(*arguments)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_masked_portable_forms_and_their_gradients(name):
    x, w = leaves()
    x = torch.where(MASK, x, torch.tensor([torch.nan, torch.inf])).detach().requires_grad_()
    expected = with_gradients(FUNCTIONS[name], x, w)
    lt.assert_close(portably(with_gradients, FUNCTIONS[name], x, w), expected)


@settings(max_examples=150)
@given(
    st.sampled_from(MODES),
    st.sampled_from(["ids", "rows", "offsets", "closed", "all rows"]),
    st.booleans(),
    st.sampled_from([None, 0]),
    st.sampled_from([0, 6]),
    st.integers(0, 1000),
)
def test_segment_portable_forms_and_their_gradients(mode, form, weighted, padding, size, seed):
    torch.manual_seed(seed)
    table = torch.randint(3, (6, 2, 2)).double()  # with ties
    if mode in ("max", "min"):
        table[seed % 6, 0, 0] = torch.nan
    if padding is not None and form not in ("ids", "all rows"):
        table[padding] = torch.nan
    size = 6 if form == "all rows" else size
    ids, segments = torch.randint(6, (size,)), torch.randint(4, (size,))
    offsets = torch.cat([torch.zeros(1), torch.randint(size + 1, (3,)).sort()[0]]).long()
    weights = torch.randint(3, (size,)).double() if weighted and mode in MODES[:3] else None
    wanted = [x.requires_grad_() for x in (table, weights) if x is not None]

    def run():
        if form == "ids":
            out = getattr(lt, f"sparse_segment_{mode}")(table, ids, segments, weights=weights)
            by_hand = [
                lt.sparse_segment_grad(
                    out.detach().nan_to_num() + 1,
                    table.detach(),
                    ids,
                    segments,
                    mode=mode,
                    weights=weights,
                )
            ]
            if weights is not None:
                by_hand += [
                    lt.sparse_segment_weights_grad(
                        out + 1, table, ids, segments, weights, mode=mode
                    )
                ]
        elif form == "all rows":
            out, by_hand = getattr(lt, f"segment_{mode}")(table, segments, 5, weights=weights), []
        else:
            shape, by_hand = (2, size // 2) if form == "rows" else (size,), []
            out = lt.embedding_bag(
                ids.view(shape), table, None if form == "rows" else offsets, mode=mode,
                per_sample_weights=None if weights is None else weights.view(shape),
                padding_idx=padding, include_last_offset=form == "closed",
            )  # fmt: skip
        upstream = torch.arange(out.numel()).view_as(out).double()
        return out, torch.autograd.grad(out, wanted, upstream, materialize_grads=True), by_hand

    lt.assert_close(portably(run), run(), equal_nan=True)


class Marked(np.ndarray):
    """Stands for another framework's array."""


class Portable(FrontEnd):
    def __init__(self):
        self.ran = set()

    def owns(self, value):
        return isinstance(value, Marked)

    def adopt(self, value, name):
        return value

    def convert(self, value, name, model):
        return np.asarray(value).view(Marked)

    def run(self, operation, arguments):
        plain = [np.asarray(x) if isinstance(x, np.ndarray) else x for x in arguments]
        results, declared = operation.portable(self.standard, *plain), operation.shapes(*plain)
        pairs = (
            [(results, declared)]
            if isinstance(declared, Result)
            else zip(results, declared, strict=True)
        )
        assert all((x.shape, dtype_name(x)) == (tuple(y.shape), y.dtype) for x, y in pairs)
        self.ran.add(operation.name)
        return results


def test_another_framework_needs_only_a_front_end(monkeypatch):
    monkeypatch.setattr(front_ends, "_registered", [])
    front_ends.register(other := Portable())
    x, mask = np.random.default_rng(0).normal(size=(4, 3)).astype("f4"), np.eye(4, 3) == 0
    for function in (
        lambda x: lt.masked.apply(x, mask, 2),
        lambda x: lt.masked.min(x, mask, 0),
        lambda x: lt.masked.moments(x, None),
        lambda x: lt.masked.softmax(x, mask, 1),
        lambda x: lt.masked.batch_norm(x, mask, None, None, axis=1, training=True),
        lambda x: lt.masked.reduce_loss(x, mask, 0.5),
        lambda x: lt.masked.confusion_counts(mask, x, [0, 0.5], mask=mask),
        lambda x: lt.embedding_bag([3, 1, 1], x, [0, 2, 2], mode="max"),
        lambda x: lt.embedding_bag([[3, 1]], x, check_indices=False),
        lambda x: lt.sparse_segment_grad(x, x, [0, 0], [1, 3], mode="mean"),
        lambda x: lt.sparse_segment_weights_grad(x, x, [0, 1], [1, 1], [1.0, 2], mode="mean"),
    ):
        lt.assert_close(function(x.view(Marked)), function(x), check_type=False)
    assert len(other.ran) == 11


def test_operators_that_wait_for_the_device_say_so():
    unsafe = {
        name
        for name in DECLARED
        if torch.Tag.cudagraph_unsafe in getattr(torch.ops.leantensor, name).default.tags
    }
    assert unsafe >= {"segment_reduce", "segment_sparse_gradient", "masked_confusion"}
    assert not unsafe & {"segment_reduce_unchecked", "segment_dense_gradient", "masked_reduce"}
