"""Keras's own layers, on kernels that skip what is masked."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from leantensor import masked
from leantensor.keras.layers._backend import leading


@keras.saving.register_keras_serializable("leantensor")
class BatchNormalization(keras.layers.BatchNormalization):
    """`keras.layers.BatchNormalization`, with its arguments and weights. Masked outputs are 0.

    NaN at a masked position reaches no result and no gradient, and a batch with nothing kept leaves
    the moving statistics alone. Without a mask it is Keras's layer.
    """

    def call(self, inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
        """`mask` has the shape of `inputs` without its last axis, or else without `axis`."""
        if mask is None:
            return super().call(inputs, training=training)
        kept = _with_axis(mask, inputs, [-1, self.axis])
        from_batch = bool(training and self.trainable)
        if self.renorm and from_batch:
            if tuple(kept.shape[:-1]) != tuple(mask.shape):
                raise ValueError("with renorm, mask must lack the last axis of the inputs")
            out = super().call(masked.apply(leading(inputs), kept), training=True, mask=mask)
            return masked.apply(leading(out), kept)
        out = masked.batch_norm(
            leading(_as_float(inputs, self)), kept, self.moving_mean, self.moving_variance,
            self.gamma, self.beta, axis=self.axis, training=from_batch,
            momentum=1 - self.momentum, eps=self.epsilon, correction=0,
        )  # fmt: skip
        return ops.cast(out, self.compute_dtype)


@keras.saving.register_keras_serializable("leantensor")
class GlobalAveragePooling1D(keras.layers.GlobalAveragePooling1D):
    """`keras.layers.GlobalAveragePooling1D`, with its arguments. An item with nothing kept gives 0.

    Half precision is summed in float32 or wider. Without a mask it is Keras's layer.
    """

    def call(self, inputs: Any, mask: Any = None) -> Any:
        """`mask` is (batch, steps)."""
        if mask is None:
            return super().call(inputs)
        return _pooled(masked.mean, _as_float(inputs, self), mask, self)


@keras.saving.register_keras_serializable("leantensor")
class GlobalMaxPooling1D(keras.layers.GlobalMaxPooling1D):
    """`keras.layers.GlobalMaxPooling1D`, with its arguments, over the steps that a mask keeps.

    An item with nothing kept gives 0. Without a mask it is Keras's layer.
    """

    def __init__(
        self, data_format: str | None = None, keepdims: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(data_format, keepdims, **kwargs)
        self.supports_masking = True

    def call(self, inputs: Any, mask: Any = None) -> Any:
        """`mask` is (batch, steps)."""
        return super().call(inputs) if mask is None else _pooled(masked.max, inputs, mask, self)

    def compute_mask(self, inputs: Any, mask: Any = None) -> None:
        """The steps are gone, and their mask with them."""


def _pooled(reduce: Callable[..., Any], inputs: Any, mask: Any, layer: Any) -> Any:
    steps, channels = (1, 2) if layer.data_format == "channels_last" else (2, 1)
    kept = _with_axis(mask, inputs, [channels])
    return reduce(leading(inputs), kept, steps, keepdims=layer.keepdims)


def _as_float(inputs: Any, layer: Any) -> Any:
    is_float = keras.backend.is_float_dtype(inputs.dtype)
    return inputs if is_float else ops.cast(inputs, layer.compute_dtype)


def _with_axis(mask: Any, inputs: Any, candidates: list[int]) -> Any:
    """The mask, with the first of these axes that makes it broadcast to the inputs."""
    given, shape = tuple(mask.shape), tuple(inputs.shape)
    for axis in candidates:
        rest = [size for n, size in enumerate(shape) if n != axis % len(shape)]
        if len(given) == len(rest) and all(a in (1, b) for a, b in zip(given, rest, strict=True)):
            return ops.expand_dims(mask, axis)
    raise ValueError(
        f"mask has shape {given}; for inputs of shape {shape} it must be {tuple(rest)}"
    )
