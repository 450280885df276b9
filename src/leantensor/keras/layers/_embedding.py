"""Tables whose rows are looked up one by one, or reduced by the bag."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from leantensor.arrays.checks import as_integer
from leantensor.keras._sparsity import IS_JAX, is_sparse_now, register_table
from leantensor.keras.layers._backend import leading
from leantensor.segment.bags import embedding_bag
from leantensor.segment.checks import check_mode


@keras.saving.register_keras_serializable("leantensor")
class Embedding(keras.layers.Embedding):
    """`keras.layers.Embedding`, with its arguments and weights, whose gradient can be sparse.

    A negative id is an error. With LoRA or quantisation it is Keras's layer.

    Args:
        sparse: As in `EmbeddingBag`.
    """

    def __init__(
        self,
        input_dim: int,
        output_dim: int,
        embeddings_initializer: Any = "uniform",
        embeddings_regularizer: Any = None,
        embeddings_constraint: Any = None,
        mask_zero: bool = False,
        weights: Any = None,
        lora_rank: int | None = None,
        lora_alpha: float | None = None,
        quantization_config: Any = None,
        *,
        sparse: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            input_dim, output_dim, embeddings_initializer, embeddings_regularizer,
            embeddings_constraint, mask_zero, None, lora_rank, lora_alpha, quantization_config,
            **kwargs,
        )  # fmt: skip
        self.sparse = sparse
        _start_from(weights, self)

    def build(self, input_shape: Any = None) -> None:
        """Make the table."""
        super().build(input_shape)
        register_table(self, self._embeddings)

    def call(self, inputs: Any) -> Any:
        """Ids of any shape gain an axis of `output_dim`."""
        if self.lora_enabled:
            return super().call(inputs)
        table, ids = self._embeddings, _as_ids(inputs).reshape((math.prod(inputs.shape), 1))
        rows = embedding_bag(ids, leading(table), mode="sum", sparse=is_sparse_now(self, table))
        return ops.cast(rows.reshape((*inputs.shape, self.output_dim)), self.compute_dtype)

    def _quantization_geometry(self) -> Any:
        """Keras quantises only the class that defines this."""
        return super()._quantization_geometry()

    def get_config(self) -> dict[str, Any]:
        """The arguments that make this layer again."""
        return {**super().get_config(), "sparse": self.sparse}


@keras.saving.register_keras_serializable("leantensor")
class EmbeddingBag(keras.layers.Layer):
    """Look up ids of shape (..., length), and reduce them to (..., output_dim) without gathering.

    Its one weight is `keras.layers.Embedding`'s. An empty bag gives 0.

    Args:
        input_dim, output_dim: The table's rows and columns.
        mode: "sum", "mean", "sqrt_n", "max" or "min", as in `leantensor.embedding_bag`.
        mask_zero: Whether id 0 is padding, which is left out of its bag, count and gradient.
        weights: The table to start from: an array of (input_dim, output_dim), or a list of one.
        sparse: On the torch backend, whether the gradient holds only the rows used. By default it
            does if one of `leantensor.keras.optimizers` updates the table in a compiled model.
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
        weights: Any = None,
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
        _start_from(weights, self)

    def build(self, input_shape: Any = None) -> None:
        """Make the table."""
        if self.built:  # by `weights`
            return
        self.embeddings = self.add_weight(
            shape=(self.input_dim, self.output_dim),
            initializer=self.embeddings_initializer,
            regularizer=self.embeddings_regularizer,
            constraint=self.embeddings_constraint,
            autocast=False,  # casting the result is far cheaper than casting the table
            name="embeddings",
        )
        register_table(self, self.embeddings)

    def call(self, inputs: Any, per_sample_weights: Any = None, mask: Any = None) -> Any:
        """`per_sample_weights` and `mask` have the shape of `inputs`."""
        self._check_shapes(inputs, per_sample_weights=per_sample_weights, mask=mask)
        *batch, length = inputs.shape
        shape, offsets = (math.prod(batch), length), None
        ids = _as_ids(inputs).reshape(shape)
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
            sparse=is_sparse_now(self, self.embeddings),
        )  # fmt: skip
        return ops.cast(bags.reshape((*batch, self.output_dim)), self.compute_dtype)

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


def _as_ids(inputs: Any) -> Any:
    """They may be floats, as `keras.Input` makes by default."""
    return inputs if keras.backend.is_int_dtype(inputs.dtype) else ops.cast(inputs, "int32")


def _start_from(weights: Any, layer: Any) -> None:
    if weights is None:
        return
    shape = (layer.input_dim, layer.output_dim)
    is_listed = isinstance(weights, list | tuple) and len(weights) == 1
    table = weights[0] if is_listed and np.ndim(weights[0]) == 2 else weights
    if (given := tuple(np.shape(table))) != shape:
        raise ValueError(f"weights has shape {given}; it must be {shape}, (input_dim, output_dim)")
    layer.build()
    layer.weights[0].assign(np.array(table) if IS_JAX else table)  # JAX would share its memory


def _as_size(name: str, value: Any) -> int:
    if (size := as_integer(name, value)) < 1:
        raise ValueError(f"{name} is {size}; it must be 1 or more")
    return size
