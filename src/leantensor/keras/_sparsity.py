"""Whether a table's gradient can be sparse, and if it is not, why."""

import sys
from collections.abc import Collection
from typing import Any

import keras

from leantensor.dispatch.sparsity_warning import warn_of_dense_gradient
from leantensor.keras._internals import may_update, outermost_layer, planned_optimizer

IS_JAX = keras.backend.backend() == "jax"


def register_table(layer: Any, table: Any) -> None:
    """So that an optimiser, which sees only variables, can tell what was asked for."""
    table._leantensor_owner = _Owner(layer.sparse)


class _Owner:
    def __init__(self, sparse: bool | None) -> None:
        self.sparse = sparse


def is_sparse_now(layer: Any, table: Any) -> bool:
    """For the call of `layer` that is under way."""
    if table._leantensor_owner.sparse is not layer.sparse:  # it was set after the layer was built
        table._leantensor_owner.sparse = layer.sparse
    if not (table.trainable and (layer.sparse or layer.sparse is None)):
        return False
    if IS_JAX:
        if layer.sparse:
            _warn(table, "Keras's JAX backend takes only dense gradients")
        return False
    torch = sys.modules["torch"]
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return bool(layer.sparse)
    training = _model_running({"train_step"})
    # In `compute_loss`, and in a step of one's own, the outermost layer is not the model.
    model = outermost_layer(layer) if training is None else training
    optimizer = _optimizer_of(table, getattr(model, "optimizer", None))
    if layer.sparse is None:
        is_plain = _obstacle_in(model) is None
        return is_plain and getattr(optimizer, "_takes_sparse_gradients", False)
    if training is None or type(training).train_step is not keras.Model.train_step:
        return True  # the gradient may be meant for any optimiser
    if training.ddp_model is not None:
        _warn(table, _DISTRIBUTED)
    elif type(optimizer).__module__.startswith("keras."):
        name = type(optimizer).__name__
        _warn(table, f"Keras's {name} needs one; compile with one of leantensor.keras.optimizers")
    else:
        return True
    return False


def check_gradient(table: Any, is_sparse: bool, obstacle: str | None) -> None:
    """For our optimisers. `obstacle` is why the optimiser itself would make the gradient dense."""
    owner = getattr(table, "_leantensor_owner", None)
    if owner is None or owner.sparse is False or (is_sparse and obstacle is None):
        return
    if table.regularizer is not None:
        _warn(table, "its regulariser uses every row, so none is left out of a step")
    elif IS_JAX:
        return  # the layer has said so, if it was asked
    elif obstacle := obstacle or _obstacle_in(model := _model_running(_TRAINING)):
        _warn(table, obstacle)
    elif model is None and owner.sparse is None:
        _warn(table, "no model is training it; in a loop of your own, pass sparse=True")
    else:
        _warn(table, "something besides its layer uses it, which may put every row in use")


_TRAINING = {"train_step", "train_on_batch", "fit"}
_DISTRIBUTED = "distributed training needs one"


def _warn(table: Any, cause: str) -> None:
    message = f"{table.path} gets a dense gradient: {cause}. The layer's sparse=False silences this"
    warn_of_dense_gradient(table._leantensor_owner, message)


def _obstacle_in(model: Any) -> str | None:
    if getattr(model, "ddp_model", None) is not None:
        return _DISTRIBUTED
    return "the model has jit_compile=True" if getattr(model, "jit_compile", False) else None


def _model_running(methods: Collection[str]) -> Any:
    """The innermost model that is in one of these methods. Keras keeps no record of it."""
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        if frame.f_code.co_name in methods and isinstance(
            model := frame.f_locals.get("self"), keras.Model
        ):
            return model
    return None


def _optimizer_of(table: Any, optimizer: Any) -> Any:
    """The one that updates the table, out of any wrappers; None if none does."""
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return _optimizer_of(table, optimizer.inner_optimizer)
    if isinstance(optimizer, keras.optimizers.MultiOptimizer):
        if not optimizer.built:
            return planned_optimizer(optimizer, table)
        return next((x for x in optimizer.optimizers if may_update(x, table)), None)
    is_foreign = getattr(optimizer, "built", False) and not may_update(optimizer, table)
    return None if is_foreign else optimizer
