"""Layers and optimisers for Keras 3, on its torch and JAX backends.

Import this before loading a saved model that uses them.
"""

try:
    import keras as _keras
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        f"leantensor.keras needs Keras and a backend ({error}); install leantensor[keras] with "
        "torch or jax, and set KERAS_BACKEND to that one",
        name=error.name,
    ) from error

if _keras.backend.backend() not in ("torch", "jax"):
    raise ImportError(
        f"Keras's backend is {_keras.backend.backend()!r}; set KERAS_BACKEND to 'torch' or 'jax'"
    )

from leantensor.keras import layers, optimizers

__all__ = ["layers", "optimizers"]
