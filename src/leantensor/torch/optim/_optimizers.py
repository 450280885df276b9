"""The optimisers for tensors, with torch's arguments in torch's order."""

from torch import Tensor
from torch.optim.optimizer import ParamsT

from leantensor.optim import _methods
from leantensor.optim._step import new_state, parameter_name
from leantensor.torch.optim._for_tables import TableOptimizer
from leantensor.torch.optim._tensors import TENSORS


class SGD(TableOptimizer):
    """Stochastic gradient descent, with optional momentum, as `torch.optim.SGD`.

    A sparse gradient acts as its dense form would. With `lazy=True` only its rows are updated.
    With `rounding="stochastic"`, half precision keeps small updates on average.
    """

    _method = _methods.SGD

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        lazy: bool = False,
        rounding: str = "nearest",
    ) -> None:
        super().__init__(
            params, lr=lr, momentum=momentum, dampening=dampening, weight_decay=weight_decay,
            nesterov=nesterov, maximize=maximize, foreach=foreach, differentiable=differentiable,
            fused=fused, lazy=lazy, rounding=rounding,
        )  # fmt: skip


class Adagrad(TableOptimizer):
    """Adagrad, as `torch.optim.Adagrad`.

    A sparse gradient acts as its dense form would. With `lazy=True` only its rows are updated.
    With `rounding="stochastic"`, half precision keeps small updates on average.
    """

    _method = _methods.ADAGRAD

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        lazy: bool = False,
        rounding: str = "nearest",
    ) -> None:
        super().__init__(
            params, lr=lr, lr_decay=lr_decay, weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value, eps=eps, foreach=foreach,
            maximize=maximize, differentiable=differentiable, fused=fused, lazy=lazy,
            rounding=rounding,
        )  # fmt: skip

    def share_memory(self) -> None:
        """Move the accumulators to shared memory, making those that no step has made yet."""
        for number, group in enumerate(self.param_groups):
            recipe = self._method.recipe(group, 1)
            for position, parameter in enumerate(group["params"]):
                if "sum" not in (state := self.state[parameter]):
                    name = parameter_name(group, number, position)
                    state["sum"] = new_state(TENSORS, recipe, parameter, name)
                    state.setdefault("step", TENSORS.counter(0))
                state["sum"].share_memory_()


class RowwiseAdagrad(Adagrad):
    """Adagrad with one accumulator for each row, which grows by the row's mean squared gradient.

    Rows lie along the first axis. The arguments are `Adagrad`'s.
    """

    _method = _methods.ROWWISE_ADAGRAD


class RMSprop(TableOptimizer):
    """RMSprop, as `torch.optim.RMSprop`.

    A sparse gradient acts as its dense form would. With `lazy=True` only its rows are updated.
    With `rounding="stochastic"`, half precision keeps small updates on average.
    """

    _method = _methods.RMSPROP

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        *,
        lazy: bool = False,
        rounding: str = "nearest",
    ) -> None:
        super().__init__(
            params, lr=lr, alpha=alpha, eps=eps, weight_decay=weight_decay, momentum=momentum,
            centered=centered, capturable=capturable, foreach=foreach, maximize=maximize,
            differentiable=differentiable, lazy=lazy, rounding=rounding,
        )  # fmt: skip


class Adam(TableOptimizer):
    """Adam, as `torch.optim.Adam`.

    A sparse gradient acts as its dense form would. With `lazy=True` only its rows are updated.
    With `rounding="stochastic"`, half precision keeps small updates on average.
    """

    _method = _methods.ADAM

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        lazy: bool = False,
        rounding: str = "nearest",
    ) -> None:
        super().__init__(
            params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad,
            foreach=foreach, maximize=maximize, capturable=capturable,
            differentiable=differentiable, fused=fused,
            decoupled_weight_decay=decoupled_weight_decay, lazy=lazy, rounding=rounding,
        )  # fmt: skip


class AdamW(TableOptimizer):
    """Adam with decoupled weight decay, as `torch.optim.AdamW`.

    A sparse gradient acts as its dense form would. With `lazy=True` only its rows are updated.
    With `rounding="stochastic"`, half precision keeps small updates on average.
    """

    _method = _methods.ADAMW

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        lazy: bool = False,
        rounding: str = "nearest",
    ) -> None:
        super().__init__(
            params, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, amsgrad=amsgrad,
            maximize=maximize, foreach=foreach, capturable=capturable,
            differentiable=differentiable, fused=fused, lazy=lazy, rounding=rounding,
            decoupled_weight_decay=True,
        )  # fmt: skip
