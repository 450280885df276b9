"""The private names of Keras that we call or override, and what stands in for one that is gone."""

from collections.abc import Callable
from typing import Any

import keras

# An optimiser of ours that Keras called only in part would skip the decay, or apply it twice.
_OPTIMISER_HOOKS = (
    "_apply_weight_decay",
    "_backend_apply_gradients",
    "_backend_update_step",
    "_clip_gradients",
    "_get_variable_index",
    "_use_weight_decay",
)


def _scope_probe() -> Callable[[], bool]:
    probe = keras.Variable(0, dtype="int32", trainable=False, name="leantensor_probe")

    def is_assignment_deferred() -> bool:
        """Only torch's variables change in place, and only there does the answer matter."""
        before = probe.value
        probe.assign(0)
        return probe.value is not before

    return is_assignment_deferred if keras.backend.backend() == "torch" else lambda: False


try:
    from keras.src.backend.common.stateless_scope import in_stateless_scope as in_stateless_scope
except ImportError:
    in_stateless_scope = _scope_probe()


def require_optimiser_hooks(name: str) -> None:
    if missing := [x for x in _OPTIMISER_HOOKS if not hasattr(keras.optimizers.Optimizer, x)]:
        raise ImportError(
            f"leantensor's {name} needs Optimizer.{missing[0]}, which Keras {keras.__version__} "
            "lacks; use Keras's own optimiser, or an earlier release of Keras"
        )


def outermost_layer(layer: Any) -> Any:
    """The layer whose call has led to this one's; None if that cannot be told."""
    try:
        return layer._get_call_context().entry_layer
    except AttributeError:
        return None


def planned_optimizer(multi_optimizer: Any, variable: Any) -> Any:
    """The one that will update the variable, once they are built; None if that cannot be told."""
    choose = getattr(multi_optimizer, "_optimizer_map", None)
    return choose(variable) if choose else None


def may_update(optimizer: Any, variable: Any) -> bool:
    try:
        return optimizer._var_key(variable) in optimizer._trainable_variables_indices
    except AttributeError:
        return True
