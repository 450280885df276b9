import inspect
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.experimental import checkify

import leantensor as lt
import leantensor.jax as lj
from leantensor.masked import _xla as masked_xla
from leantensor.segment import xla as segment_xla

RNG = np.random.default_rng(0)
X, W = RNG.normal(size=(3, 4, 2)).astype("f4"), RNG.random(2, "f4") + 1
MASK = np.array([[1, 1, 0, 1], [0, 0, 0, 0], [1, 0, 1, 0]], bool)[..., None]
DIRTY = np.where(MASK, X, np.float32([np.nan, np.inf]))
TABLE, IDS = RNG.normal(size=(5, 3)).astype("f4"), np.int32([4, 1, 1, 0, 3, 2])
SEGMENTS, FACTORS = np.int32([2, 0, 2, 0, 0, 2]), RNG.random(6, "f4") + 0.5
NORM = {"axis": -1, "training": True}
MASKED = {
    "apply": lambda m, x, w: m.masked.apply(x, MASK, 2.5),
    "mean": lambda m, x, w: m.masked.mean(x, MASK, 1),
    "max": lambda m, x, w: m.masked.max(x, MASK, 1),
    "moments": lambda m, x, w: sum(m.masked.moments(x, MASK, (1, 2), correction=1)),
    "softmax": lambda m, x, w: m.masked.softmax(x, MASK, 1),
    "log_softmax": lambda m, x, w: m.masked.log_softmax(x, MASK, 1, fill=0),
    "logsumexp": lambda m, x, w: m.masked.logsumexp(x, MASK, 1),
    "batch_norm": lambda m, x, w: m.masked.batch_norm(x, MASK, None, None, w, w * w, **NORM),
    "group_norm": lambda m, x, w: m.masked.group_norm(x, MASK, 1, w, w * w, axis=-1),
    "loss": lambda m, x, w: m.masked.reduce_loss(x, MASK, w[None, None], "mean"),
}
SEGMENT = {
    "mean": lambda m, x, w: m.sparse_segment_mean(x, IDS, SEGMENTS, weights=w),
    "max": lambda m, x, w: m.embedding_bag(IDS, x, [0, 2, 2], mode="max"),
    "padded": lambda m, x, w: m.embedding_bag(
        IDS.reshape(2, 3), x, mode="sqrt_n", per_sample_weights=w.reshape(2, 3), padding_idx=1
    ),
    "attention": lambda m, x, w: m.sparse_segment_sum(
        x, IDS, SEGMENTS, 4, weights=m.segment_softmax(w[:, None] * x[IDS], SEGMENTS, 4)
    ),
}


@pytest.fixture(scope="module", params=["xla", "kernel"])
def path(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "kernel":
            patch.setattr(segment_xla, "_LEAST_ELEMENTS", 0)
            patch.setattr(
                masked_xla, "_LEAST_ELEMENTS", dict.fromkeys(masked_xla._LEAST_ELEMENTS, 0)
            )
        jax.clear_caches()
        yield request.param
    jax.clear_caches()


def close(got, expected):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", [*(f"masked {x}" for x in MASKED), *SEGMENT])
def test_results_and_gradients_equal_torchs(path, name):
    function = SEGMENT.get(name) or MASKED[name.removeprefix("masked ")]
    given = (TABLE, FACTORS) if name in SEGMENT else (DIRTY, W)
    leaves = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in given]
    out = function(lt, *leaves)
    expected = torch.autograd.grad(out.sin().sum(), leaves, materialize_grads=True)

    def loss(x, w):
        return jnp.sin(result := function(lj, x, w)).sum(), result

    lowered = jax.jit(jax.grad(loss, (0, 1), has_aux=True)).lower(*given)
    close(lowered.compile()(*given), [x.detach().numpy() for x in (*expected, out)])
    has_kernel = path == "kernel" and name not in ("masked apply", "masked loss")
    assert ("python_cpu_callback" in lowered.as_text()) == has_kernel


def test_other_transformations(path):
    def ours(table, ids=IDS):
        return jnp.sin(lj.embedding_bag(ids.reshape(2, 3), table)).sum()

    def plain(table, ids=IDS):
        return jnp.sin(table[ids.reshape(2, 3)].mean(1)).sum()

    def transformed(f, table):
        ids = jnp.stack([IDS, IDS[::-1] // 2])
        by_example = jax.vmap(jax.grad(f), (None, 0))(table, ids)
        return by_example, jax.hessian(f)(table), jax.grad(jax.checkpoint(f))(table)

    close(*(jax.jit(transformed, static_argnums=0)(f, TABLE) for f in (ours, plain)))
    exported = jax.export.export(jax.jit(ours), platforms=["cpu", "cuda"])(TABLE)
    close(exported.call(TABLE), plain(TABLE))


def test_half_precision(path):
    got = lj.embedding_bag(np.zeros((1, 1000), int), jnp.ones((1, 8), jnp.bfloat16), mode="sum")
    assert got.dtype == jnp.bfloat16
    assert got.tolist() == [[1000] * 8]


def test_a_bad_index_is_nan_or_an_error(path):
    def bags(table, ids, offsets):
        return lj.embedding_bag(ids, table, offsets, mode="sum")

    jitted, checked = jax.jit(bags), jax.jit(checkify.checkify(bags))
    for ids, offsets, spoiled, message in [
        ([0, 1, 2], [0, 2], [False, False], None),
        ([0, 1, 5], [0, 2], [False, True], "input holds 5; it must be in [0, 5)"),
        ([-1, 1, 2], [0, 2], [True, False], "input holds -1"),
        ([0, 1, 2], [0, 4], [True, True], "offsets holds 4"),
    ]:
        given = (TABLE, np.int32(ids), np.int32(offsets))
        assert np.isnan(jitted(*given)).all(1).tolist() == spoiled
        error = checked(*given)[0].get()
        assert message in error if message else error is None
    with pytest.raises(IndexError, match=r"input\[2\] is 5"):
        bags(TABLE, [0, 1, 5], [0, 2])


@pytest.mark.parametrize("bad", [None, "index", "segment"])
@pytest.mark.parametrize("mode", ["mean", "max"])
def test_a_bad_value_spoils_only_its_segments_and_sends_no_gradient(path, bad, mode):
    ids = np.where(np.arange(6) == 1, -3, IDS) if bad == "index" else IDS
    segments = np.where(np.arange(6) == 1, 3, SEGMENTS) if bad == "segment" else SEGMENTS
    spoiled = np.array([bad is not None, bad == "segment", bad == "segment"])

    @jax.jit
    def both(table, ids, segments):
        reduce = getattr(lj, f"sparse_segment_{mode}")
        out, pull = jax.vjp(lambda x: reduce(x, ids, segments, 3), table)
        return out, *pull(jnp.ones_like(out))

    table = torch.tensor(TABLE, requires_grad=True)
    good = getattr(lt, f"sparse_segment_{mode}")(table, IDS, SEGMENTS, 3)
    good[~spoiled].sum().backward()
    expected = np.where(spoiled[:, None], np.nan, good.detach())
    close(both(TABLE, ids, segments), (expected, table.grad.numpy()))


def test_a_large_bag_is_one_call_of_the_kernel_and_nothing_else():
    bags = jax.jit(lambda table, ids: lj.embedding_bag(ids, table))
    program = bags.lower(np.ones((9, 64), "f4"), np.ones((128, 32), "i4")).compile().as_text()
    assert (program.count(" custom-call("), program.count(" fusion(")) == (1, 0)


def test_checkify_sees_through_grad_and_vmap():
    def loss(table, ids):
        return jax.vmap(lambda own: lj.segment_sum(table, own, 2))(ids).sum()

    ids = np.int32([[0, 0, 1, 1, 1], [0, 0, 1, 7, 1]])
    error, (value, _) = jax.jit(checkify.checkify(jax.value_and_grad(loss)))(TABLE, ids)
    assert "segment_ids holds 7" in error.get()
    assert np.isnan(value)
    additive = np.float32([0, -1e9])
    assert "additive" in jax.jit(checkify.checkify(lj.masked.sum))(W, additive)[0].get()
    with pytest.raises(ValueError, match="additive"):
        lj.masked.sum(W, additive)


def test_plain_functions_take_tracers_and_give_numpy_otherwise():
    assert type(lt.masked.mean(jnp.asarray(X), jnp.asarray(MASK), 1)) is np.ndarray
    assert type(lt.segment_sum(jnp.asarray(FACTORS), SEGMENTS)) is np.ndarray
    close(jax.jit(lambda ids: lt.embedding_bag(ids, TABLE))(IDS[None]), TABLE[IDS].mean(0)[None])
    weighted = jax.grad(lambda w: lt.sparse_segment_sum(TABLE, IDS, SEGMENTS, weights=w).sum())
    close(weighted(FACTORS), TABLE[IDS].sum(1))
    by_hand = partial(lt.sparse_segment_grad, data=TABLE, indices=IDS, segment_ids=SEGMENTS)
    close(jax.jit(by_hand)(TABLE[:3]), by_hand(TABLE[:3]))
    close(jax.jit(lambda mask: lt.masked.sum(DIRTY, mask))(MASK), (X * MASK).sum())


def test_batch_norm_returns_the_new_statistics():
    running = [np.zeros(2, "f4"), np.ones(2, "f4")]
    got = jax.jit(lambda *given: lj.masked.batch_norm(DIRTY, MASK, *given, **NORM))(*running)
    close(got, [lt.masked.batch_norm(DIRTY, MASK, *running, **NORM), *running])


def test_the_rest_equals_numpy():
    def results(m):
        return (
            m.masked.sum(MASK, None),
            m.masked.mean(IDS, IDS > 1),
            m.masked.non_neg(X),
            m.masked.confusion_counts(X > 0, X[::-1], [0.1, 0.5], mask=MASK),
            m.segment_min(IDS - 3, SEGMENTS),
            m.segment_sum(np.ones((0, 2), "f4"), [], 2),
            m.sparse_segment_grad(TABLE[:3], TABLE, IDS, SEGMENTS, mode="mean"),
            m.sparse_segment_weights_grad(TABLE[:3], TABLE, IDS, SEGMENTS, FACTORS),
        )

    close(jax.jit(lambda: results(lj))(), results(lt))


def test_a_kept_nan_wins_in_long_rows():
    x = np.ones((100, 100), "f4")
    x[3, 5] = np.nan
    assert np.flatnonzero(np.isnan(lj.masked.max(x, None, 1))).tolist() == [3]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jax.jit(lj.segment_sum)(FACTORS, SEGMENTS), ValueError, "pass num_segments"),
        (lambda: lj.embedding_bag([[2**32 + 1]], TABLE), ValueError, "holds 4294967297"),
        (lambda: lj.masked.apply(W, None, out=W), TypeError, "cannot be written to"),
        (lambda: lj.masked.mean(X, MASK[..., 0]), ValueError, "same rank"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_the_names_and_signatures_are_the_librarys():
    assert lj.masked.__all__ == lt.masked.__all__
    own = {"grad", "lazy", "masked", "value_and_grad"}
    assert {*lj.__all__} == {"embedding_bag", *own, *(x for x in lt.__all__ if "segment" in x)}
    for ours, plain in ((lj, lt), (lj.masked, lt.masked)):
        for name in {*ours.__all__} - own:
            assert inspect.signature(getattr(ours, name)) == inspect.signature(getattr(plain, name))
