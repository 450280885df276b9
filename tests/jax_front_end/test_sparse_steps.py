"""Row-sparse gradients and lazy optimisers, against `jax.grad`, optax and torch."""

import pickle
import warnings
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.experimental import checkify

import leantensor as lt
import leantensor.jax as lj
from leantensor.dispatch import jax_sparsity

pytestmark = pytest.mark.filterwarnings("error:.*sparse.*:UserWarning")

RNG = np.random.default_rng(0)
TABLE, IDS = RNG.normal(size=(9, 3)).astype("f4"), np.int32([4, 1, 1, 0, 7, 2])
SEGMENTS, FACTORS = np.int32([2, 0, 2, 0, 0, 2]), RNG.random(6, "f4") + 0.5
BAGS = IDS.reshape(2, 3)


@pytest.fixture(autouse=True)
def _forget_warnings():
    jax_sparsity._owner_of.cache_clear()


def close(got, expected):
    for a, b in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5)


def rows_of(slices):
    return sorted({*slices.indices.tolist()} - {slices.shape[0]})


def bag_loss(table, ids=BAGS):
    return jnp.sin(lj.embedding_bag(ids, table, sparse=True)).sum()


# Each with the rows that count.
LOOKUPS = {
    "weighted mean": (
        lambda m, x, w: m.sparse_segment_mean(x, IDS, SEGMENTS, 4, weights=w, sparse=True),
        [0, 1, 2, 4, 7],
    ),
    "max": (
        lambda m, x, w: m.embedding_bag(IDS, x, [0, 2, 2], mode="max", sparse=True),
        [0, 1, 2, 4, 7],
    ),
    "padded": (
        lambda m, x, w: m.embedding_bag(
            BAGS, x, mode="sqrt_n", per_sample_weights=w.reshape(2, 3), padding_idx=1, sparse=True
        ),
        [0, 2, 4, 7],
    ),
    "cut short": (
        lambda m, x, w: m.embedding_bag(IDS, x, [0, 1, 4], include_last_offset=True, sparse=True),
        [0, 1, 4],
    ),
    "empty": (lambda m, x, w: m.embedding_bag(IDS[:0], x, [0], sparse=True), []),
}


@pytest.mark.parametrize("name", LOOKUPS)
def test_gradients_equal_torchs_and_have_only_the_rows_that_count(name):
    lookup, rows = LOOKUPS[name]
    dirty = np.where(np.isin(np.arange(9), rows)[:, None], TABLE, np.nan)
    leaves = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in (dirty, FACTORS)]
    expected = lookup(lt, *leaves).sin().sum()
    wanted = torch.autograd.grad(expected, leaves, materialize_grads=True)
    both = lj.value_and_grad(lambda x, w: jnp.sin(lookup(lj, x, w)).sum(), (0, 1))
    value, (table, weights) = jax.jit(both)(dirty, FACTORS)
    assert rows_of(table) == rows
    close(
        (value, table.to_dense(), weights),
        [x.detach().to_dense().numpy() for x in (expected, *wanted)],
    )


def test_lookups_are_found_through_jit_vmap_checkpoint_and_casts():
    def loss(params, ids, sparse):
        table, bags = params["table"], partial(lj.embedding_bag, sparse=sparse)
        parts = [
            jax.jit(bags)(ids, table),
            jax.vmap(bags, (1, None), 1)(ids[..., None] // 2, table),
            jax.checkpoint(lambda x: jnp.tanh(bags(ids[::-1], x)))(table),
            jnp.take(table.astype("f2"), ids + 3, 0, fill_value=0),
            jax.vmap(lambda own: table[own], 0, 2)(ids) * jax.lax.stop_gradient(table).mean(),
            table[ids[0, 0]] * params["other"][ids].sum(),
        ]
        return sum(jnp.sin(x).sum(dtype="f4") for x in parts), {"table": table}

    params = {"table": jnp.asarray(TABLE), "other": jnp.asarray(TABLE)}
    expected = jax.jit(jax.grad(partial(loss, sparse=False), has_aux=True))(params, BAGS)
    got, aux = jax.jit(lj.grad(partial(loss, sparse=True), has_aux=True))(params, BAGS)
    assert isinstance(got["table"], lt.IndexedSlices)
    np.testing.assert_allclose(got["table"].to_dense(), expected[0]["table"], atol=2e-3)
    close((got["other"], aux), (expected[0]["other"], expected[1]))


def test_plain_lookups_can_be_named_and_gradients_taken_by_example_or_twice():
    def loss(params, ids):
        return jnp.sin(params["table"][ids] @ params["head"]).sum()

    params = {"table": TABLE, "head": TABLE[0]}
    sparse = lj.grad(loss, sparse={"table": True, "head": False})
    close(sparse(params, IDS)["table"].to_dense(), jax.grad(loss)(params, IDS)["table"])
    by_example = jax.vmap(lambda ids: sparse(params, ids)["table"].to_dense())(BAGS)
    close(by_example, jax.vmap(jax.grad(loss), (None, 0))(params, BAGS)["table"])
    twice = jax.grad(lambda x: jnp.square(lj.grad(bag_loss)(x).to_dense()).sum())
    plain = jax.grad(
        lambda x: jnp.square(jax.grad(lambda y: jnp.sin(y[BAGS].mean(1)).sum())(x)).sum()
    )
    close(jax.jit(twice)(TABLE), jax.jit(plain)(TABLE))


def test_a_bad_index_spoils_its_bag_and_is_in_no_gradient():
    both = jax.jit(
        checkify.checkify(
            lj.value_and_grad(
                lambda x, ids: jnp.nansum(lj.embedding_bag(ids, x, mode="sum", sparse=True))
            )
        )
    )
    error, (value, gradient) = both(TABLE, np.int32([[3, 9], [-1, 5], [2, 6]]))
    assert "input holds 9" in error.get()
    close(
        (value, gradient.to_dense().sum(1)),
        (TABLE[[2, 6]].sum(), np.isin(np.arange(9), [2, 6]) * 3),
    )
    assert 0 not in rows_of(gradient)


def in_scan(table):
    return jax.lax.scan(lambda total, ids: (total + bag_loss(table, ids), None), 0.0, BAGS[None])[0]


@pytest.mark.parametrize(
    ("grad", "loss", "cause"),
    [
        (jax.grad, bag_loss, "needs leantensor.jax.grad"),
        (lj.grad, in_scan, "outside scan"),
        (lj.grad, lambda x: bag_loss(x * 1), "an argument itself"),
        (lj.grad, lambda x: bag_loss(x) + 0 * (x @ TABLE[0]).sum(), "`dot_general` uses"),
    ],
)
def test_a_lost_sparse_gradient_is_right_and_warns_once(grad, loss, cause):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        found = [jax.jit(grad(loss))(TABLE) for _ in range(2)]
    assert [cause in str(x.message) for x in caught] == [True]
    close(found[1], jax.grad(lambda x: jnp.sin(x[BAGS].mean(1)).sum())(TABLE))


def stepper(optimiser, loss, grad=lj.grad):
    @partial(jax.jit, donate_argnums=(0, 1))
    def step(params, state, ids):
        updates, state = optimiser.update(grad(loss)(params, ids), state, params)
        return optax.apply_updates(params, updates), state

    return step


def model_loss(params, ids, sparse=True):
    bags = [lj.embedding_bag(ids, x, padding_idx=0, sparse=sparse) for x in params["tables"]]
    return jnp.square(jnp.concatenate(bags, 1) @ params["head"] - 1).mean()


def new_model():
    return jax.tree.map(jnp.array, {"tables": [TABLE, TABLE[:8] + 1], "head": FACTORS})


LABELS = {"tables": "table", "head": "dense"}
OPTIMISERS = {
    "adagrad": optax.adagrad(0.1),
    "clipped adamw": optax.chain(
        optax.clip_by_global_norm(0.5),
        optax.adamw(optax.linear_schedule(0.1, 0, 5), weight_decay=0.3),
    ),
    "partitioned": optax.partition(
        {"table": optax.inject_hyperparams(optax.adam)(0.1), "dense": optax.sgd(0.1, 0.9)}, LABELS
    ),
}


@pytest.mark.parametrize("name", OPTIMISERS)
def test_lazy_steps_equal_optax_on_the_rows_in_use_and_leave_the_others(name):
    inner, params = OPTIMISERS[name], new_model()
    lazy = stepper(lj.lazy(inner), model_loss)
    dense = stepper(inner, partial(model_loss, sparse=False), jax.grad)
    kept = (params, lj.lazy(inner).init(params))
    for ids in (BAGS, 7 - BAGS, BAGS // 3):
        before, used = jax.tree.map(np.array, kept), np.isin(np.arange(9), ids[ids > 0])[:, None]
        expected = jax.tree.map(
            lambda new, old, used=used: (
                np.where(used[: len(old)], new, old) if old.ndim == 2 else new
            ),
            dense(*jax.tree.map(jnp.array, before), ids),
            before,
        )
        close(kept := lazy(*kept, ids), expected)


def test_lazy_can_stand_within_a_partition():
    def stepped(optimiser):
        return stepper(optimiser, model_loss)(params := new_model(), optimiser.init(params), BAGS)

    parts = {"table": optax.adam(0.1), "dense": optax.sgd(0.1)}
    inside = optax.partition({**parts, "table": lj.lazy(parts["table"])}, LABELS)
    close(stepped(inside), stepped(lj.lazy(optax.partition(parts, LABELS))))


def test_a_large_step_runs_our_kernels_in_place_and_equals_sparse_adam():
    rng, optimiser = np.random.default_rng(0), lj.lazy(optax.adam(0.1, eps=1e-12))
    start = rng.normal(size=(200_000, 32)).astype("f4")
    batches = rng.zipf(1.2, (2, 513, 8)) % len(start)
    kept = (table := jnp.array(start), optimiser.init(table))
    step = stepper(optimiser, bag_loss).lower(*kept, batches[0]).compile()
    assert step.as_text().count(" custom-call(") >= 4  # the bags, the sort, and two moments
    memory = step.memory_analysis()
    assert memory.alias_size_in_bytes >= 3 * start.nbytes
    assert memory.temp_size_in_bytes < 8 * batches[0].size * start[0].nbytes < start.nbytes / 4

    theirs = torch.nn.EmbeddingBag.from_pretrained(torch.tensor(start), False, sparse=True)
    adam = torch.optim.SparseAdam(theirs.parameters(), 0.1, eps=1e-12)
    for ids in batches:
        kept = step(*kept, ids)
        adam.zero_grad()
        theirs(torch.tensor(ids)).sin().sum().backward()
        adam.step()
    np.testing.assert_allclose(kept[0], theirs.weight.detach(), atol=2e-3)


@settings(max_examples=12)
@given(st.sampled_from([0, 5, 511, 512]), st.sampled_from([1, 700]), st.integers(0, 99))
def test_coalescing_equals_numpy(count, rows, seed):
    rng = np.random.default_rng(seed)
    ids, values = rng.integers(-seed % 2 - 1, rows + 2, count), rng.integers(9, size=(count, 2))
    got = coalesced(values.astype("f4"), ids, rows)
    counts, expected = (ids >= 0) & (ids < rows), np.zeros((rows, 2))
    np.add.at(expected, ids[counts], values[counts])
    used = np.unique(ids[counts])
    assert got.indices.tolist() == [*used, *[rows] * (min(count, rows) - len(used))]
    assert got.values.tolist() == [
        *expected[used].tolist(),
        *[[0, 0]] * (len(got.values) - len(used)),
    ]


@partial(jax.jit, static_argnums=2)
def coalesced(values, ids, rows):
    return lt.IndexedSlices(values, ids, (rows, 2)).coalesce()


def test_indexed_slices_are_a_pytree_with_arithmetic():
    host = lt.IndexedSlices(TABLE[:6], IDS, (9, 3))
    dense = host.to_dense()

    @jax.jit
    def work(x, table):
        return x, (2 * x - x / 4 + -x) * table[0, 0], table - x, x + table[0], table + host

    same, scaled, *sums = work(host, TABLE)
    assert jax.tree.structure(same) == jax.tree.structure(host)
    assert isinstance(same.values, jax.Array)
    close(
        (scaled.to_dense(), sums),
        (0.75 * dense * TABLE[0, 0], [TABLE - dense, dense + TABLE[0], TABLE + dense]),
    )
    padded = pickle.loads(pickle.dumps(jax.device_get(same.coalesce())))
    lt.assert_close(padded, host)
    lt.assert_close(np.square(padded).to_torch().to_dense().numpy(), dense**2)
    assert repr(padded) == "IndexedSlices(dense_shape=(9, 3), values=float32[6, 3])"


SLICES = lt.IndexedSlices(TABLE[:6], IDS, (9, 3))


def update(optimiser, params=TABLE):
    return jax.jit(optimiser.update)(SLICES, optimiser.init(params), params)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: optax.tree.norm(SLICES), NotImplementedError, "real"),
        (
            lambda: update(optax.chain(lj.lazy(optax.adam(1)), optax.scale(-1))),
            TypeError,
            "jax.lazy",
        ),
        (lambda: lj.lazy(optax.adam), TypeError, "transformation is a function"),
        (
            lambda: update(lj.lazy(optax.MultiSteps(optax.sgd(1), 2).gradient_transformation())),
            ValueError,
            "MultiSteps",
        ),
        (lambda: update(lj.lazy(optax.adafactor(1, 2))), ValueError, "must have the table's shape"),
        (lambda: update(lj.lazy(optax.adam(1)), TABLE[:8]), ValueError, r"dense_shape \(9, 3\)"),
        (lambda: jax.jit(lambda x: x * TABLE)(SLICES), TypeError, "to_dense"),
        (lambda: coalesced(TABLE, IDS, 9), ValueError, r"it must be \(6, 2\)"),
        (lambda: coalesced(TABLE[:6, :2], FACTORS, 9), TypeError, "must hold integers"),
        (lambda: lj.grad(bag_loss, 1)(TABLE), TypeError, "argnums is 1"),
        (lambda: lj.grad(bag_loss, has_aux=True)(TABLE), TypeError, "must return a pair"),
        (lambda: lj.grad(bag_loss, sparse=[True])(TABLE), ValueError, "must be a prefix"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
