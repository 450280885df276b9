"""What makes one of Keras's optimisers skip the rows that are not in use."""

from typing import Any

import keras
from keras import ops

from leantensor.dispatch.front_ends import front_end_of
from leantensor.keras._internals import in_stateless_scope, require_optimiser_hooks
from leantensor.keras._sparsity import check_gradient
from leantensor.kernels.update_rules import Coefficients


class ByRows(keras.optimizers.Optimizer):
    def build(self, variables: Any) -> None:
        """Make the state."""
        require_optimiser_hooks(type(self).__name__)
        super().build(variables)

    def _rule(self, rate: float) -> tuple[int, Coefficients]:
        """Keras's formula for this step, in the terms of our kernels."""
        raise NotImplementedError

    def _slots(self) -> list[list[Any]]:
        """Each state in the rule's order, for all variables."""
        raise NotImplementedError

    @property
    def _takes_sparse_gradients(self) -> bool:
        return not self.gradient_accumulation_steps

    def _obstacle(self, variable: Any) -> str | None:
        """Why this optimiser would make a sparse gradient dense."""
        if not self._takes_sparse_gradients:
            return "gradient_accumulation_steps needs one"
        if in_stateless_scope():
            return "a stateless step needs one"
        return None if _fits_kernel(variable) else f"a table of {variable.dtype} needs one"

    def _backend_apply_gradients(self, grads: Any, trainable_variables: Any) -> None:
        for gradient, variable in zip(grads, trainable_variables, strict=True):
            check_gradient(variable, _is_sparse(gradient), self._obstacle(variable))
        if not self._takes_sparse_gradients:  # the accumulators are dense
            grads = [_dense(x) for x in grads]
        super()._backend_apply_gradients(grads, trainable_variables)

    def _clip_gradients(self, grads: Any) -> Any:
        if not (self.clipnorm or self.global_clipnorm or self.clipvalue):
            return grads
        summed = [x.coalesce() if _is_sparse(x) else x for x in grads]
        clipped = super()._clip_gradients([x.values() if _is_sparse(x) else x for x in summed])
        return [
            front_end_of(x).sparse_rows(x.indices()[0], new, x.shape) if _is_sparse(x) else new
            for x, new in zip(summed, clipped, strict=True)
        ]

    def _apply_weight_decay(self, variables: Any) -> None:
        """It is part of the update, which knows the rows."""

    def _backend_update_step(
        self, grads: Any, trainable_variables: Any, learning_rate: Any
    ) -> None:
        updates = []
        for gradient, variable in zip(grads, trainable_variables, strict=True):
            states = [slot[self._get_variable_index(variable)] for slot in self._slots()]
            decay = self.weight_decay if self._use_weight_decay(variable) else None
            if _fits_kernel(variable):
                updates.append((variable, gradient, states, decay or 0.0))
            else:
                self._update_by_keras(variable, gradient, states, decay, learning_rate)
        if updates:
            from leantensor.keras.optimizers._torch import update  # it imports torch

            update(updates, self._rule, learning_rate, is_table)

    def _update_by_keras(
        self, variable: Any, gradient: Any, states: list[Any], decay: float | None, rate: Any
    ) -> None:
        """The same result, at the cost of a dense step."""
        by_rows, gradient = _is_sparse(gradient) or is_table(variable), _dense(gradient)
        before = [(x, ops.copy(x.value)) for x in (variable, *states)] if by_rows else []
        if decay:
            variable.assign(variable * (1 - decay * ops.cast(rate, variable.dtype)))
        self.update_step(gradient, variable, rate)
        for each, old in before:
            used = ops.any(gradient != 0, tuple(range(1, gradient.ndim)), keepdims=True)
            each.assign(ops.where(used, each.value, old))


def is_table(variable: Any) -> bool:
    return bool(variable.name == "embeddings" and len(variable.shape) == 2)


def _fits_kernel(variable: Any) -> bool:
    """The kernels write in place, and keep the states of half precision in a wider type."""
    is_torch = keras.backend.backend() == "torch" and not in_stateless_scope()
    return is_torch and variable.dtype in ("float32", "float64")


def _is_sparse(gradient: Any) -> bool:
    return getattr(gradient, "is_sparse", False)


def _dense(gradient: Any) -> Any:
    return gradient.to_dense() if _is_sparse(gradient) else gradient
