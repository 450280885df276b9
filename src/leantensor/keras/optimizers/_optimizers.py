"""Each optimiser's formula, as Keras has it, in the terms of our update rules."""

import math
from typing import Any

import keras
from keras import ops

from leantensor.keras.optimizers._base import ByRows
from leantensor.kernels import update_rules as rules
from leantensor.kernels.update_rules import Coefficients

_register = keras.saving.register_keras_serializable("leantensor")


@_register
class SGD(ByRows, keras.optimizers.SGD):
    """`keras.optimizers.SGD`. A table's rows that are not in use keep their values and momentum."""

    def _rule(self, rate: float) -> tuple[int, Coefficients]:
        # Keras's momentum holds the step itself: the gradient times minus the rate.
        nesterov = float(bool(self.nesterov))
        return rules.SGD, Coefficients(-1.0, -rate, momentum_keep=self.momentum, nesterov=nesterov)

    def _slots(self) -> list[list[Any]]:
        return [self.momentums] if self.momentum else []


@_register
class Adagrad(ByRows, keras.optimizers.Adagrad):
    """`keras.optimizers.Adagrad`, which leaves out a table's rows that are not in use."""

    def _rule(self, rate: float) -> tuple[int, Coefficients]:
        return rules.ADAGRAD, Coefficients(rate, inner_eps=self.epsilon)

    def _slots(self) -> list[list[Any]]:
        return [self._accumulators]


@_register
class RMSprop(ByRows, keras.optimizers.RMSprop):
    """`keras.optimizers.RMSprop`. A table's unused rows keep their values and state."""

    def _rule(self, rate: float) -> tuple[int, Coefficients]:
        return rules.CENTERED_RMSPROP if self.centered else rules.RMSPROP, Coefficients(
            lr=1.0 if self.momentum else rate,  # Keras's momentum holds the rate
            momentum_keep=self.momentum,
            momentum_take=rate,
            square_keep=self.rho,
            square_take=1 - self.rho,
            inner_eps=self.epsilon,
        )

    def _slots(self) -> list[list[Any]]:
        return [x for x in (self._velocities, self._average_gradients, self._momentums) if x]


class _Moments(ByRows):
    def _rule(self, rate: float) -> tuple[int, Coefficients]:
        step = int(ops.convert_to_tensor(self.iterations)) + 1
        return rules.ADAM, Coefficients(
            lr=rate * math.sqrt(1 - self.beta_2**step) / (1 - self.beta_1**step),
            eps=self.epsilon,
            momentum_keep=self.beta_1,
            momentum_take=1 - self.beta_1,
            square_keep=self.beta_2,
            square_take=1 - self.beta_2,
        )

    def _slots(self) -> list[list[Any]]:
        return [self._momentums, self._velocities, *([self._velocity_hats] if self.amsgrad else [])]


@_register
class Adam(_Moments, keras.optimizers.Adam):
    """`keras.optimizers.Adam`. A table's rows that are not in use keep their values and moments."""


@_register
class AdamW(_Moments, keras.optimizers.AdamW):
    """`keras.optimizers.AdamW`. A table's rows that are not in use neither move nor decay."""
