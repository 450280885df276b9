"""For the backend that KERAS_BACKEND names. `make test-keras` runs this on torch and on JAX."""

import inspect
import itertools

import keras
import numpy as np
import pytest
from keras import ops

import leantensor as lt
from leantensor.keras import layers, optimizers
from tests import test_docs
from tests.support import golden_cases

IS_TORCH = keras.backend.backend() == "torch"
RNG = np.random.default_rng(0)
IDS = np.int32([[3, 1, 0, 0], [0, 0, 0, 0], [2, 2, 5, 1]])
TABLE, TARGETS = RNG.normal(size=(8, 4)).astype("f4"), RNG.normal(size=(3, 1)).astype("f4")


def close(got, expected, tolerance=1e-5):
    for a, b in zip(keras.tree.flatten(got), keras.tree.flatten(expected), strict=True):
        np.testing.assert_allclose(*map(ops.convert_to_numpy, (a, b)), tolerance, tolerance)


def with_gradients(layer, x, upstream, **keywords):
    """The output, the other weights afterwards, and the gradients of `x` and the trainable ones."""

    def run(x, *weights):
        others = [each.value for each in layer.non_trainable_variables]
        out, others = layer.stateless_call(weights, others, x, **keywords)
        return ops.sum(out * ops.convert_to_tensor(upstream)), (out, others)

    given = [ops.convert_to_tensor(x), *(each.value for each in layer.trainable_variables)]
    if not IS_TORCH:
        import jax

        gradients, results = jax.grad(run, range(len(given)), has_aux=True)(*given)
        return *results, gradients
    import torch

    loss, results = run(given[0].requires_grad_(), *given[1:])
    return *results, torch.autograd.grad(loss, given)


def cases(operation):
    return [x for x in golden_cases("masked") if x.values[0]["op"] == operation]


@pytest.mark.parametrize("case", cases("batch_norm"))
def test_golden_batch_normalization_with_nan_in_the_padding(case):
    given, expected, options = case["inputs"], case["expected"], dict(case["params"])
    training, kept = options.pop("training"), given["mask"][..., None] != 0
    layer = layers.BatchNormalization(**options)
    layer.build(given["x"].shape)
    layer.set_weights([given[x] for x in ("gamma", "beta", "moving_mean", "moving_variance")])
    x, mask = np.where(kept, given["x"], np.nan), ops.convert_to_tensor(given["mask"])
    out, moving, gradients = with_gradients(
        layer, x, given["upstream"], training=training, mask=mask
    )
    close(out, expected["output"] * kept)
    close(moving, [expected["moving_mean"], expected["moving_variance"]])
    close(
        gradients, [expected["grad_x"] * kept, expected["grad_gamma"], expected["grad_beta"]], 1e-4
    )


@pytest.mark.parametrize("case", cases("global_average_pooling_1d"))
def test_golden_pooling(case):
    layer = layers.GlobalAveragePooling1D(**case["params"])
    out = layer(case["inputs"]["x"], mask=case["inputs"]["mask"])
    assert ops.is_tensor(out)
    close(out, case["expected"]["output"])


@pytest.mark.parametrize("options", [{"renorm": True}, {"center": False, "scale": False}])
def test_batch_normalization_options_equal_keras(options):
    ours, theirs = (m.BatchNormalization(**options) for m in (layers, keras.layers))
    x, mask = TABLE[IDS], IDS > 0
    for training in (True, False):
        expected = ops.convert_to_numpy(theirs(x, mask=mask, training=training))
        close(ours(x, mask=mask, training=training), expected * mask[..., None])
        close(ours.get_weights(), theirs.get_weights())
    close(ours(x, training=True), theirs(x, training=True))
    with pytest.raises(ValueError, match=r"mask has shape \(3, 2\)"):
        ours(x, mask=mask[:, :2])


@pytest.mark.parametrize("mode", ["sum", "mean", "sqrt_n", "max", "min"])
def test_embedding_bag_equals_a_loop(mode):
    weights = None if mode in ("max", "min") else RNG.random(IDS.shape, "f4") + 0.5
    expected = np.zeros((3, 4))
    for bag in (0, 2):
        kept = IDS[bag] > 0
        rows = TABLE[IDS[bag, kept]]
        if weights is None:
            expected[bag] = getattr(rows, mode)(0)
        else:
            own = weights[bag, kept]
            divisor = {"sum": 1, "mean": own.sum(), "sqrt_n": np.linalg.norm(own)}[mode]
            expected[bag] = own @ rows / divisor
    for mask_zero in (True, False):
        layer = layers.EmbeddingBag(8, 4, mode, mask_zero=mask_zero)
        layer.build()
        layer.set_weights([np.where(np.arange(8)[:, None], TABLE, np.nan)])
        mask = None if mask_zero else IDS > 0
        close(layer(IDS, per_sample_weights=weights, mask=mask), expected)


@pytest.mark.parametrize("data_format", ["channels_last", "channels_first"])
def test_max_pooling_equals_a_loop(data_format):
    x, upstream = RNG.normal(size=(3, 4, 2)).astype("f4") - 5, TABLE[:3, :2]
    expected, gradient = np.zeros((3, 2)), np.zeros_like(x)
    for item, channel in itertools.product((0, 2), (0, 1)):
        step = max(np.flatnonzero(IDS[item]), key=x[item, :, channel].__getitem__)
        expected[item, channel] = x[item, step, channel]
        gradient[item, step, channel] = upstream[item, channel]
    order = (0, 1, 2) if data_format == "channels_last" else (0, 2, 1)
    layer, dirty = layers.GlobalMaxPooling1D(data_format), np.where(IDS[..., None], x, np.nan)
    layer.build(x.shape)
    mask = ops.convert_to_tensor(IDS > 0)
    out, _, found = with_gradients(layer, dirty.transpose(order), upstream, mask=mask)
    close((out, found[0]), (expected, gradient.transpose(order)))
    close(layer(x.transpose(order)), x.max(1))


def test_an_embeddings_mask_reaches_max_pooling_and_no_further():
    table = layers.Embedding(8, 4, mask_zero=True, weights=[TABLE])
    pooled = keras.Sequential([table, layers.GlobalMaxPooling1D(keepdims=True)])(IDS)
    close(pooled[:, 0], np.stack([TABLE[[3, 1]].max(0), np.zeros(4), TABLE[IDS[2]].max(0)]))
    assert getattr(pooled, "_keras_mask", None) is None


def test_a_sequence_of_bags_masks_the_empty_ones():
    bags = layers.EmbeddingBag(8, 4, mask_zero=True)
    pooled = keras.Sequential([keras.Input((None, 4)), bags, layers.GlobalAveragePooling1D()])
    close(pooled(IDS[None])[0], ops.convert_to_numpy(bags(IDS))[[0, 2]].mean(0))


def model_of(*parts, optimizer):
    head = keras.layers.Dense(1, kernel_initializer="ones")
    model = keras.Sequential([keras.Input((4,), dtype="int32"), *parts, head])
    model.layers[0].set_weights([TABLE])
    model.compile(optimizer, "mse")
    return model


def test_training_follows_the_propagated_mask_as_keras_does():
    ours, theirs = (
        model_of(
            keras.layers.Embedding(8, 4, mask_zero=True), m.BatchNormalization(),
            m.GlobalAveragePooling1D(), optimizer="sgd",
        )
        for m in (layers, keras.layers)
    )  # fmt: skip
    for model in (ours, theirs):
        model.fit(IDS[::2], TARGETS[::2], epochs=2, verbose=0)
    close(ours.get_weights(), theirs.get_weights())
    close(*(model.predict(IDS[::2], verbose=0) for model in (ours, theirs)))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "nesterov": True, "clipvalue": 0.1}),
        ("Adagrad", {"initial_accumulator_value": 0.0, "epsilon": 0.1}),
        ("RMSprop", {"epsilon": 0.1, "gradient_accumulation_steps": 2}),
        ("RMSprop", {"momentum": 0.5, "centered": True, "epsilon": 0.1}),
        ("Adam", {"amsgrad": True, "epsilon": 0.1, "global_clipnorm": 0.5}),
        ("AdamW", {"weight_decay": 0.5, "loss_scale_factor": 8.0}),
    ],
)
def test_optimisers_equal_keras_on_the_rows_used_and_leave_the_others(name, options):
    rate = keras.optimizers.schedules.ExponentialDecay(0.05, 1, 0.9)
    ours, theirs = (
        model_of(layers.EmbeddingBag(8, 4), optimizer=getattr(m, name)(rate, **options))
        for m in (optimizers, keras.optimizers)
    )
    for model in (ours, theirs):
        model.fit(IDS, TARGETS, epochs=4, verbose=0, shuffle=False)
    used = np.isin(np.arange(8), IDS)[:, None]
    table, *rest = theirs.get_weights()
    assert (table != TABLE)[used[:, 0]].all()
    close(ours.get_weights(), [np.where(used, table, TABLE), *rest], 1e-4)
    close(ours.optimizer.variables, theirs.optimizer.variables, 1e-4)
    if IS_TORCH:
        is_sparse = ours.layers[0].embeddings.value.grad.is_sparse
        assert is_sparse == ("gradient_accumulation_steps" not in options)


@pytest.mark.parametrize("own_table", [True, False])
def test_momentum_does_not_move_rows_that_are_not_in_use(own_table):
    parts = [keras.layers.Embedding(8, 4), layers.GlobalAveragePooling1D()]
    parts = [layers.EmbeddingBag(8, 4)] if own_table else parts
    model = model_of(*parts, optimizer=optimizers.Adam(0.1))
    model.train_on_batch(IDS, TARGETS)
    before = model.get_weights()[0]
    model.train_on_batch(np.full_like(IDS, 7), TARGETS)
    assert (model.get_weights()[0] != before).any(1).tolist() == [False] * 7 + [True]
    model.compile("adam", "mse")  # which needs dense gradients again
    assert np.isfinite(model.train_on_batch(IDS, TARGETS))


@pytest.fixture(params=["float32", "mixed_float16", "mixed_bfloat16"])
def policy(request):
    keras.mixed_precision.set_global_policy(request.param)
    yield request.param
    keras.mixed_precision.set_global_policy("float32")


def test_fit_save_load_and_go_on(policy, tmp_path):
    ids, targets = RNG.integers(8, size=(16, 3, 4)), RNG.normal(size=(16, 1)) + 3
    ids[::2, 2] = 0
    parts = [
        layers.BatchNormalization(),
        layers.GlobalAveragePooling1D(),
        keras.layers.Dense(1),
    ]
    bags = layers.EmbeddingBag(8, 4, "sqrt_n", mask_zero=True, embeddings_regularizer="l2")
    model = keras.Sequential([keras.Input((3, 4)), bags, *parts])
    model.compile(optimizers.Adam(0.1), "mse")
    losses = model.fit(ids, targets, epochs=15, verbose=0).history["loss"]
    assert losses[-1] < 0.7 * losses[0]
    assert keras.backend.standardize_dtype(bags(ids).dtype) == policy.removeprefix("mixed_")
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert [type(x) for x in loaded.layers] == [type(x) for x in model.layers]
    for each in (model, loaded):
        each.train_on_batch(ids, targets)
    close(loaded.get_weights(), model.get_weights())


def test_plain_functions_train_a_keras_variable():
    class Bags(keras.layers.Layer):
        def build(self, _):
            self.w = self.add_weight(shape=(8, 4))

        def call(self, ids):
            return lt.embedding_bag(ids, self.w)

    ours, theirs = (model_of(x, optimizer="sgd") for x in (Bags(), layers.EmbeddingBag(8, 4)))
    for model in (ours, theirs):
        model.fit(IDS, TARGETS, verbose=0)
    assert (ours.get_weights()[0] != TABLE).any()
    close(ours.get_weights(), theirs.get_weights())


def test_bad_arguments():
    with pytest.raises(ValueError, match="mode is 'median'"):
        layers.EmbeddingBag(8, 4, "median")
    with pytest.raises(ValueError, match="input_dim is 0"):
        layers.EmbeddingBag(0, 4)
    with pytest.raises(IndexError, match=r"input\[0, 0\] is 3"):
        layers.EmbeddingBag(2, 4)(IDS)
    with pytest.raises(ValueError, match=r"per_sample_weights has shape \(3, 1\)"):
        layers.EmbeddingBag(8, 4)(IDS, per_sample_weights=TARGETS)


def arguments(kind):
    found = inspect.signature(kind.__init__).parameters.values()
    return [(x.name, x.kind, x.default) for x in found if x.name != "sparse"]


def test_public_names_take_the_arguments_of_keras():
    assert layers.__all__ == [
        "BatchNormalization", "Embedding", "EmbeddingBag", "GlobalAveragePooling1D",
        "GlobalMaxPooling1D",
    ]  # fmt: skip
    assert optimizers.__all__ == ["SGD", "Adagrad", "Adam", "AdamW", "RMSprop"]
    for ours, theirs in ((layers, keras.layers), (optimizers, keras.optimizers)):
        for name in {*ours.__all__} - {"EmbeddingBag"}:
            assert arguments(getattr(ours, name)) == arguments(getattr(theirs, name))


def test_the_manual(tmp_path, monkeypatch):
    page = test_docs.ROOT / "docs" / "keras.md"
    test_docs.test_examples_run_and_links_resolve(page, tmp_path, monkeypatch)
