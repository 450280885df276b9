"""Each private name of PyTorch, JAX and Keras is taken away in turn."""

import multiprocessing
import os
import subprocess
import sys

import pytest

from leantensor.arrays import torch_internals
from tests.portability import public_calls
from tests.portability.public_calls import AUDITS, WHILE_TRAINING
from tests.portability.without_names import refused_without, run_without

public_calls.audit_a_compiled_module()  # which probes the compiler's names
torch_internals.default_backend()
NAMES = list(torch_internals.probed)
FIRST_OF_AUDITS = NAMES.index(torch_internals._NEEDED_BY_AUDITS[0])
NEEDED = {*torch_internals._NEEDED_BY_AUDITS, "_TorchCompileWrapper"}

JAX = """
import jax, jax.numpy as jnp
from jax.experimental import checkify
rules = jax._src.checkify.__dict__.pop("error_checks")
import leantensor.dispatch.jax_internals
jax._src.checkify.error_checks = rules  # JAX needs it itself
import leantensor.jax as ltj
total = jax.jit(lambda ids: ltj.segment_sum(jnp.ones((3, 2)), ids, 2))
assert total(jnp.array([0, 0, 1])).tolist() == [[2, 2], [1, 1]]
assert checkify.checkify(total)(jnp.array([0, 0, 1]))[0].get() is None
assert "7" in checkify.checkify(total)(jnp.array([0, 7, 1]))[0].get()
"""
KERAS = """
import keras, numpy as np, pytest
scope = keras.src.backend.common.stateless_scope
function = scope.__dict__.pop("in_stateless_scope")
from leantensor.keras import _internals, layers, optimizers
scope.in_stateless_scope = function  # Keras needs it itself
assert _internals.in_stateless_scope is not function and not _internals.in_stateless_scope()
with keras.StatelessScope():
    assert _internals.in_stateless_scope()
model = keras.Sequential([keras.Input((1,), dtype="int32"), layers.Embedding(4, 1)])
model.compile(optimizers.SGD(0.5), "mse")
before = model.get_weights()[0]
model.train_on_batch(np.int32([[2]]), np.zeros((1, 1, 1)))
np.testing.assert_allclose(model.get_weights()[0], before * [[1], [1], [0], [1]], atol=1e-7)
del keras.src.optimizers.base_optimizer.BaseOptimizer._clip_gradients
with pytest.raises(ImportError, match="needs Optimizer._clip_gradients"):
    optimizers.Adam().build(model.weights)
"""


def test_the_pinned_torch_has_them_all():
    assert [name for name, is_found in torch_internals.probed.items() if not is_found] == []


def test_training_needs_none_of_them():
    command = [sys.executable, "-m", "tests.portability.without_names", "train,transform"]
    subprocess.run([*command, *NAMES], check=True, timeout=300)


@pytest.mark.parametrize("name", NAMES)
def test_torch_without(name):
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(
        ["pytest", "torch._dynamo", "torch._inductor.compile_fx", "ml_dtypes", "llvmlite.binding"]
    )
    if name in NEEDED:
        child = processes.Process(target=refused_without, args=(name, ["train", *AUDITS]))
    else:
        calls = WHILE_TRAINING if NAMES.index(name) < FIRST_OF_AUDITS else AUDITS
        child = processes.Process(target=run_without, args=([name], calls))
    child.start()
    child.join()
    assert child.exitcode == 0


@pytest.mark.parametrize("script", [JAX, KERAS], ids=["jax", "keras"])
def test_without_its_private_import(script):
    environment = os.environ | {"KERAS_BACKEND": "torch"}
    subprocess.run([sys.executable, "-c", script], check=True, env=environment, timeout=300)
