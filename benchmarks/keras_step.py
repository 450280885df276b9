"""A training step in Keras on its torch backend, with a table of 1M × 64."""

import os
from collections.abc import Iterator
from functools import partial

import numpy as np

from benchmarks.harness import Row, alternate


def rows() -> Iterator[Row]:
    os.environ["KERAS_BACKEND"] = "torch"
    import keras

    from leantensor.keras import layers, optimizers

    rng = np.random.default_rng(0)
    ids, targets = rng.integers(10**6, size=(2048, 20)), rng.random((2048, 1), np.float32)
    steps = []
    for optimizer in (optimizers.Adam(), keras.optimizers.Adam()):
        bags = layers.EmbeddingBag(10**6, 64)
        model = keras.Sequential([keras.Input((20,), dtype="int32"), bags, keras.layers.Dense(1)])
        model.compile(optimizer, "mse")
        steps.append(partial(model.train_on_batch, ids, targets))
    work = "Keras `train_on_batch`, 2,048 × 20 of 1M × 64"
    yield Row(work, "Keras's Adam", *alternate(*steps, rounds=3), "ms", 5)
