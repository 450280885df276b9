"""The optimisers for NumPy parameters, with torch's options and defaults."""

from leantensor.optim import _methods
from leantensor.optim._base import Optimizer, Parameters


class SGD(Optimizer):
    """Stochastic gradient descent, with optional momentum, as `torch.optim.SGD`.

    A sparse gradient acts as its dense form would. With `lazy=True` only its rows are updated.
    With `rounding="stochastic"`, half precision keeps small updates on average.
    """

    _method = _methods.SGD

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        lazy: bool = False,
        rounding: str = "nearest",
    ) -> None:
        super().__init__(
            params, lr=lr, momentum=momentum, dampening=dampening, weight_decay=weight_decay,
            nesterov=nesterov, maximize=maximize, lazy=lazy, rounding=rounding,
        )  # fmt: skip


class Adagrad(Optimizer):
    """Adagrad, as `torch.optim.Adagrad`.

    A sparse gradient acts as its dense form would. With `lazy=True` only its rows are updated.
    With `rounding="stochastic"`, half precision keeps small updates on average.
    """

    _method = _methods.ADAGRAD

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        *,
        maximize: bool = False,
        lazy: bool = False,
        rounding: str = "nearest",
    ) -> None:
        super().__init__(
            params, lr=lr, lr_decay=lr_decay, weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value, eps=eps, maximize=maximize,
            lazy=lazy, rounding=rounding,
        )  # fmt: skip


class RowwiseAdagrad(Adagrad):
    """Adagrad with one accumulator for each row, which grows by the row's mean squared gradient.

    Rows lie along the first axis. The arguments are `Adagrad`'s.
    """

    _method = _methods.ROWWISE_ADAGRAD


class RMSprop(Optimizer):
    """RMSprop, as `torch.optim.RMSprop`.

    A sparse gradient acts as its dense form would. With `lazy=True` only its rows are updated.
    With `rounding="stochastic"`, half precision keeps small updates on average.
    """

    _method = _methods.RMSPROP

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        *,
        maximize: bool = False,
        lazy: bool = False,
        rounding: str = "nearest",
    ) -> None:
        super().__init__(
            params, lr=lr, alpha=alpha, eps=eps, weight_decay=weight_decay, momentum=momentum,
            centered=centered, maximize=maximize, lazy=lazy, rounding=rounding,
        )  # fmt: skip


class Adam(Optimizer):
    """Adam, as `torch.optim.Adam`.

    A sparse gradient acts as its dense form would. With `lazy=True` only its rows are updated.
    With `rounding="stochastic"`, half precision keeps small updates on average.
    """

    _method = _methods.ADAM

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
        lazy: bool = False,
        rounding: str = "nearest",
    ) -> None:
        super().__init__(
            params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad,
            maximize=maximize, decoupled_weight_decay=decoupled_weight_decay, lazy=lazy,
            rounding=rounding,
        )  # fmt: skip


class AdamW(Optimizer):
    """Adam with decoupled weight decay, as `torch.optim.AdamW`.

    A sparse gradient acts as its dense form would. With `lazy=True` only its rows are updated.
    With `rounding="stochastic"`, half precision keeps small updates on average.
    """

    _method = _methods.ADAMW

    def __init__(
        self,
        params: Parameters,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        lazy: bool = False,
        rounding: str = "nearest",
    ) -> None:
        super().__init__(
            params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad,
            maximize=maximize, lazy=lazy, rounding=rounding, decoupled_weight_decay=True,
        )  # fmt: skip
