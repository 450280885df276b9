"""When a table's gradient is sparse, and what is said when it is not."""

import warnings

import keras
import numpy as np
import pytest
from keras import ops

from leantensor.keras import layers, optimizers
from tests.keras_front_end.test_keras import IDS, IS_TORCH, TABLE, TARGETS, close

USED = np.isin(np.arange(8), IDS)[:, None]
KINDS = [layers.Embedding, layers.EmbeddingBag]


class Model(keras.Model):
    def __init__(self, table, use=None, **options):
        super().__init__(**options)
        self.table, self.use = table, use
        self.head = keras.layers.Dense(1, kernel_initializer="ones", dtype=self.dtype_policy)
        self.head.build((None, 4))

    def scores(self, ids):
        rows = self.table(ids)
        out = self.head(ops.mean(rows, 1) if len(rows.shape) == 3 else rows)
        return out + ops.mean(self.table.embeddings) if self.use == "whole" else out

    def call(self, ids):
        return ops.zeros((ids.shape[0], 1)) if self.use == "in the loss" else self.scores(ids)

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
        scores = self.scores(x) if self.use == "in the loss" else y_pred
        return super().compute_loss(x, y, scores, sample_weight, training)


def trained(model, optimizer, **options):
    """What it warns of gradients, in three steps."""
    model.compile(optimizer, "mse", **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.fit(IDS, TARGETS, epochs=3, verbose=0, shuffle=False)
    return [str(x.message) for x in caught if "dense gradient" in str(x.message)]


def is_sparse(model):
    return IS_TORCH and model.table.embeddings.value.grad.is_sparse


def by_variable(m):
    table, rest = m.Adam(0.1), keras.optimizers.SGD(0.1)
    return keras.optimizers.MultiOptimizer(lambda x: table if x.name == "embeddings" else rest)


def scaled(m):
    return keras.optimizers.LossScaleOptimizer(m.Adam(0.1), initial_scale=2.0**17)


@pytest.mark.parametrize(
    ("kind", "sparse", "use", "policy", "optimizer"),
    [
        (layers.Embedding, None, None, "float32", lambda m: m.Adam(0.1)),
        (layers.EmbeddingBag, None, "in the loss", "float32", lambda m: m.Adam(0.1)),
        (layers.Embedding, None, "in the loss", "float32", by_variable),
        (layers.EmbeddingBag, None, None, "mixed_float16", by_variable),
        (layers.EmbeddingBag, IS_TORCH, None, "mixed_float16", lambda m: m.Adam(0.1)),
        (layers.Embedding, None, None, "mixed_float16", scaled),  # whose first steps overflow
    ],
)
def test_the_gradient_stays_sparse_and_training_equals_keras(kind, sparse, use, policy, optimizer):
    ours = Model(kind(8, 4, weights=TABLE, sparse=sparse, dtype=policy), use, dtype=policy)
    theirs = Model(keras.layers.Embedding(8, 4, weights=TABLE, dtype=policy), use, dtype=policy)
    assert (
        trained(ours, optimizer(optimizers)) == trained(theirs, optimizer(keras.optimizers)) == []
    )
    assert is_sparse(ours) == IS_TORCH
    assert ((ours.table.get_weights()[0] != TABLE) == USED).all()
    close(ours.get_weights(), theirs.get_weights(), 1e-4 if policy == "float32" else 1e-2)
    if policy != "float32":
        close(ours.optimizer.dynamic_scale, theirs.optimizer.dynamic_scale)


def test_a_table_that_keras_updates_stays_dense():
    model = Model(layers.Embedding(8, 4), "in the loss")
    assert trained(model, optimizers.Adam()) == []
    ours, theirs = optimizers.Adam(), keras.optimizers.Adam()
    mapping = keras.optimizers.OptimizerMap(ours, {".*embeddings": theirs})
    assert trained(model, keras.optimizers.MultiOptimizer(mapping)) == []
    assert not is_sparse(model)
    model.table.sparse = False
    assert trained(model, optimizers.Adam()) == []
    assert not is_sparse(model)


@pytest.mark.parametrize(
    ("options", "use", "optimizer", "on_torch", "on_jax"),
    [
        ({"sparse": True}, None, keras.optimizers.Adam, "Keras's Adam needs one", "JAX backend"),
        ({"embeddings_regularizer": "l2"}, None, optimizers.Adam, "regulariser", "regulariser"),
        ({"embeddings_regularizer": "l2", "sparse": False}, None, optimizers.Adam, None, None),
        ({}, "whole", optimizers.Adam, "something besides its layer", None),
        ({}, None, lambda: optimizers.SGD(gradient_accumulation_steps=2), "accumulation", None),
        ({"dtype": "bfloat16"}, None, optimizers.SGD, "a table of bfloat16", None),
    ],
)
def test_a_lost_sparse_gradient_warns_once(options, use, optimizer, on_torch, on_jax):
    cause = on_torch if IS_TORCH else on_jax
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model = Model(layers.EmbeddingBag(8, 4, name="words", **options), use)
    said = trained(model, optimizer())
    assert ["words/embeddings" in x and cause in x for x in said] == [True] * bool(cause)


@pytest.mark.skipif(not IS_TORCH, reason="JAX's gradients are dense")
@pytest.mark.parametrize("sparse", [True, None])
def test_a_loop_of_ones_own(sparse):
    table, optimizer = layers.Embedding(8, 4, weights=TABLE, sparse=sparse), optimizers.SGD(1.0)
    scaling = keras.optimizers.LossScaleOptimizer(optimizer)
    scaling.scale_loss(table(IDS).sum()).backward()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        scaling.apply([table.embeddings.value.grad], table.weights)
    assert ["pass sparse=True" in str(x.message) for x in caught] == [True] * (not sparse)
    close(table.embeddings, TABLE - np.bincount(IDS.ravel(), minlength=8)[:, None])


@pytest.mark.parametrize("kind", KINDS)
def test_given_weights_are_checked_copied_and_saved(kind, tmp_path):
    given = TABLE.copy()
    model = keras.Sequential([keras.Input((4,)), kind(8, 4, weights=[given], sparse=False)])
    given[:] = 0
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert (type(loaded.layers[0]), loaded.layers[0].sparse) == (kind, False)
    close(loaded(IDS), TABLE[IDS] if kind is layers.Embedding else TABLE[IDS].mean(1))
    close(kind(1, 4, weights=[[1, 2, 3, 4]]).get_weights(), [np.float32([[1, 2, 3, 4]])])
    with pytest.raises(ValueError, match=r"weights has shape \(8, 4\); it must be \(7, 4\)"):
        kind(7, 4, weights=TABLE)


def test_an_embedding_keeps_the_features_of_keras(tmp_path):
    ours, theirs = (m.Embedding(8, 4, weights=TABLE) for m in (layers, keras.layers))
    for ids in (IDS[0, 0], IDS[:0], IDS[None].astype("f4")):
        close(ours(np.asarray(ids)), theirs(np.asarray(ids)))
    with pytest.raises(IndexError, match="is -1"):
        ours(-IDS[0, 1:2])
    for layer in (ours, theirs):
        layer.quantize("int8")
    keras.Sequential([keras.Input((4,), dtype="int32"), ours]).save(tmp_path / "model.keras")
    close([ours(IDS), keras.saving.load_model(tmp_path / "model.keras")(IDS)], [theirs(IDS)] * 2)
    adapted = layers.Embedding(8, 4, weights=TABLE, lora_rank=2)
    adapted.lora_embeddings_b.assign(np.ones((2, 4)))
    close(adapted(IDS), ops.convert_to_numpy(adapted.embeddings)[IDS])
    close(adapted._embeddings, TABLE)
