"""A table whose rows are reduced by the bag."""

import math
from typing import Any

import keras
from keras import ops

from leantensor.arrays.checks import as_integer
from leantensor.keras.layers._backend import IS_JAX, leading
from leantensor.segment.bags import embedding_bag
from leantensor.segment.checks import check_mode


@keras.saving.register_keras_serializable("leantensor")
class EmbeddingBag(keras.layers.Layer):
    """Look up ids of shape (..., length), and reduce them to (..., output_dim) without gathering.

    Its one weight is `keras.layers.Embedding`'s. An empty bag gives 0.

    Args:
        input_dim, output_dim: The table's rows and columns.
        mode: "sum", "mean", "sqrt_n", "max" or "min", as in `leantensor.embedding_bag`.
        mask_zero: Whether id 0 is padding, which is left out of its bag, count and gradient.
        sparse: On the torch backend, whether the gradient holds only the rows used. By default it
            does if the model is compiled with one of `leantensor.keras.optimizers`.
    """

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        mode: str = "mean",
        *,
        embeddings_initializer: Any = "uniform",
        embeddings_regularizer: Any = None,
        embeddings_constraint: Any = None,
        mask_zero: bool = False,
        sparse: bool | None = None,
        **kwargs: Any,
    ) -> None:
        check_mode(mode)
        super().__init__(**kwargs)
        self.input_dim = _as_size("input_dim", input_dim)
        self.output_dim = _as_size("output_dim", output_dim)
        self.mode, self.mask_zero, self.sparse = mode, bool(mask_zero), sparse
        self.embeddings_initializer = keras.initializers.get(embeddings_initializer)
        self.embeddings_regularizer = keras.regularizers.get(embeddings_regularizer)
        self.embeddings_constraint = keras.constraints.get(embeddings_constraint)
        self.supports_masking = True
        self.autocast = False  # half precision would round ids that arrive as floats

    def build(self, input_shape: Any = None) -> None:
        """Make the table."""
        self.embeddings = self.add_weight(
            shape=(self.input_dim, self.output_dim),
            initializer=self.embeddings_initializer,
            regularizer=self.embeddings_regularizer,
            constraint=self.embeddings_constraint,
            autocast=False,  # casting the result is far cheaper than casting the table
            name="embeddings",
        )

    def call(self, inputs: Any, per_sample_weights: Any = None, mask: Any = None) -> Any:
        """`per_sample_weights` and `mask` have the shape of `inputs`."""
        self._check_shapes(inputs, per_sample_weights=per_sample_weights, mask=mask)
        *batch, length = inputs.shape
        shape, offsets = (math.prod(batch), length), None
        is_float = keras.backend.is_float_dtype(inputs.dtype)  # as `keras.Input` makes by default
        ids = (ops.cast(inputs, "int32") if is_float else inputs).reshape(shape)
        weights = None if per_sample_weights is None else per_sample_weights.reshape(shape)
        if mask is not None and self.mask_zero:
            ids = ids * (mask != 0).reshape(shape)
        elif mask is not None:  # what is masked moves behind the last bag, where it is ignored
            kept = ops.cast(mask != 0, "int32").reshape(shape)
            ends, counted = ops.cumsum(ops.sum(kept, 1)), ops.cumsum(kept.reshape(-1))
            places = ops.searchsorted(counted, ops.arange(1, math.prod(shape) + 1))
            order = ops.minimum(places, math.prod(shape) - 1)
            ids, weights = (None if x is None else x.reshape(-1)[order] for x in (ids, weights))
            offsets = ops.pad(ends, [[1, 0]])
        bags = embedding_bag(
            ids, leading(self.embeddings), offsets, mode=self.mode, per_sample_weights=weights,
            padding_idx=0 if self.mask_zero else None, include_last_offset=offsets is not None,
            sparse=self._has_sparse_gradient(),
        )  # fmt: skip
        return ops.cast(bags.reshape((*batch, self.output_dim)), self.compute_dtype)

    def _has_sparse_gradient(self) -> bool:
        if IS_JAX or self.sparse is not None:
            return bool(self.sparse)
        # Keras's own optimisers fail on a sparse gradient, so ask the model that is being called.
        model = self._get_call_context().entry_layer
        optimizer = getattr(model, "optimizer", None)
        is_plain = not getattr(model, "jit_compile", False) and not getattr(
            model, "ddp_model", None
        )
        return is_plain and getattr(optimizer, "_takes_sparse_gradients", False)

    def _check_shapes(self, inputs: Any, **others: Any) -> None:
        shape = tuple(inputs.shape)
        if not shape:
            raise ValueError(
                "inputs is a scalar; it must have the ids of a bag along its last axis"
            )
        for name, other in others.items():
            if other is not None and tuple(other.shape) != shape:
                raise ValueError(f"{name} has shape {tuple(other.shape)}; it must be {shape}")

    def compute_output_shape(self, input_shape: Any) -> tuple[Any, ...]:
        """The last axis becomes `output_dim`."""
        return (*input_shape[:-1], self.output_dim)

    def compute_mask(self, inputs: Any, mask: Any = None) -> Any:
        """For a sequence of bags, which of them hold anything."""
        if len(inputs.shape) < 3 or (mask is None and not self.mask_zero):
            return None
        kept = ops.not_equal(inputs if self.mask_zero else mask, 0)
        return ops.any(kept if mask is None else ops.logical_and(kept, ops.not_equal(mask, 0)), -1)

    def get_config(self) -> dict[str, Any]:
        """The arguments that make this layer again."""
        return {
            **super().get_config(),
            "input_dim": self.input_dim,
            "output_dim": self.output_dim,
            "mode": self.mode,
            "embeddings_initializer": keras.initializers.serialize(self.embeddings_initializer),
            "embeddings_regularizer": keras.regularizers.serialize(self.embeddings_regularizer),
            "embeddings_constraint": keras.constraints.serialize(self.embeddings_constraint),
            "mask_zero": self.mask_zero,
            "sparse": self.sparse,
        }


def _as_size(name: str, value: Any) -> int:
    if (size := as_integer(name, value)) < 1:
        raise ValueError(f"{name} is {size}; it must be 1 or more")
    return size
