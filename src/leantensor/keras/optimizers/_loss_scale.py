"""Let Keras's loss scaling look at sparse gradients.

`compile` wraps an optimiser in Keras's own `LossScaleOptimizer`, so no subclass can stand in. Its
test for overflow raises on a sparse tensor; for any other, nothing changes.
"""

import functools
from typing import Any

import keras


def accept_sparse_gradients() -> None:
    check = keras.optimizers.LossScaleOptimizer.check_finite

    @functools.wraps(check)
    def check_finite(self: Any, grads: Any) -> Any:
        # Summed first, since finite parts can add up to an overflow.
        stored = [x.coalesce().values() if getattr(x, "is_sparse", False) else x for x in grads]
        return check(self, stored)

    keras.optimizers.LossScaleOptimizer.check_finite = check_finite
