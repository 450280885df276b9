"""Modules that leave padding out. They take a mask without the channel axis, or lengths."""

import functools
from typing import Any, cast

import torch

from leantensor import masked
from leantensor.arrays.checks import INTEGERS
from leantensor.arrays.tensors import check_not_freed
from leantensor.arrays.torch_internals import AnyBatchNorm, assert_later
from leantensor.arrays.views import as_tensor_like, dtype_name
from leantensor.dispatch.torch_errors import RUNTIME, raising_also
from leantensor.dispatch.torch_transforms import layers_of
from leantensor.masked._normalisation import normalise, update_running
from leantensor.masked._synchronised import batch_norm_across_ranks, has_other_ranks

Tensor = torch.Tensor
NORM_ERRORS = {**RUNTIME, TypeError: NotImplementedError}  # as torch's norms raise
_normalise = raising_also(NORM_ERRORS, normalise)
# What a batch norm's `forward` reads, besides `training`.
_ATTRIBUTES = (
    "weight", "bias", "running_mean", "running_var", "num_batches_tracked",
    "track_running_stats", "momentum", "eps", "sync", "process_group",
)  # fmt: skip


class _MaskedBatchNorm(AnyBatchNorm):
    # For modules that were converted or unpickled, which `__init__` never saw.
    sync: bool = False
    process_group: Any = None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: Any = None,
        *,
        bias: bool = True,
        sync: bool = False,
        process_group: Any = None,
    ) -> None:
        _check_sync(sync, process_group)
        newer = {} if bias else {"bias": bias}  # an argument that torch 2.8 lacks
        super().__init__(
            num_features, eps, momentum, affine, track_running_stats, device, dtype, **newer
        )
        self.sync, self.process_group = sync, process_group

    def forward(self, input: Tensor, mask: Tensor | None = None, *, lengths: Any = None) -> Tensor:
        """`mask` is `input`'s shape without the channels; `lengths` counts along axis 2."""
        if isinstance(input, torch.fx.Proxy):
            return self._recorded(input, mask, lengths)
        across_ranks = None
        if self.sync and self.training and has_other_ranks(self.process_group):
            across_ranks = functools.partial(batch_norm_across_ranks, group=self.process_group)
        is_masked = mask is not None or lengths is not None
        if not is_masked and across_ranks is None:
            return super().forward(input)
        self._check_input_dim(input)  # type: ignore[no-untyped-call]
        mask = _with_channel_axis(input, 1, mask, lengths) if is_masked else None
        from_batch = self.training or self.running_mean is None
        running = (self.running_mean, self.running_var)
        out, batch = _normalise(
            input, mask, *running, self.weight, self.bias, 1, from_batch, self.eps, across_ranks
        )
        if self.training and self.track_running_stats and self.num_batches_tracked is not None:
            self.num_batches_tracked.add_((batch[2] > 0).any())
            seen = self.num_batches_tracked.clamp(min=1).double()
            update_running(*running, batch, 1 / seen if self.momentum is None else self.momentum, 1)
        return cast(Tensor, out)

    def _recorded(self, input: Any, mask: Any, lengths: Any) -> Any:
        """One node for `fx.symbolic_trace`, which still follows `train()` and `eval()`."""
        tracer = input.tracer
        path = [tracer.path_of_module(self)] * (self is not tracer.root)
        attributes = {name: getattr(self, name) for name in _ATTRIBUTES}
        attributes["training"] = tracer.create_proxy(
            "get_attr", ".".join([*path, "training"]), (), {}
        )
        rank = next(n for n, kind in enumerate(MASKED_TYPES) if isinstance(self, kind))
        return tracer.create_proxy(
            "call_function", _replay, (input, mask, lengths, rank, attributes), {}
        )

    def extra_repr(self) -> str:
        settings: str = super().extra_repr()  # type: ignore[no-untyped-call]
        return f"{settings}, sync=True" if self.sync else settings


def _check_sync(sync: bool, process_group: Any) -> None:
    if not isinstance(sync, bool):
        raise TypeError(f"sync is {sync!r}; it must be True or False")
    if process_group is not None and not sync:
        raise ValueError("process_group was given, but sync is False; pass sync=True as well")


class MaskedBatchNorm1d(_MaskedBatchNorm, torch.nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d` whose `forward` takes `mask` or `lengths=`. Masked outputs are 0.

    With `sync`, it trains on the statistics of all ranks of `process_group` (by default, of all).
    """


class MaskedBatchNorm2d(_MaskedBatchNorm, torch.nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d` whose `forward` takes `mask` or `lengths=`. Masked outputs are 0.

    With `sync`, it trains on the statistics of all ranks of `process_group` (by default, of all).
    """


class MaskedBatchNorm3d(_MaskedBatchNorm, torch.nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d` whose `forward` takes `mask` or `lengths=`. Masked outputs are 0.

    With `sync`, it trains on the statistics of all ranks of `process_group` (by default, of all).
    """


MASKED_TYPES: dict[type, type[torch.nn.Module]] = {
    torch.nn.BatchNorm1d: MaskedBatchNorm1d,
    torch.nn.BatchNorm2d: MaskedBatchNorm2d,
    torch.nn.BatchNorm3d: MaskedBatchNorm3d,
}


def _replay(input: Tensor, mask: Any, lengths: Any, rank: int, attributes: dict[str, Any]) -> Any:
    module: Any = object.__new__(list(MASKED_TYPES.values())[rank])
    vars(module).update(attributes)
    return module.forward(input, mask, lengths=lengths)


def convert_batch_norm(
    module: torch.nn.Module, *, sync: bool = False, process_group: Any = None
) -> torch.nn.Module:
    """Make each `BatchNorm1d`, `2d` and `3d` in `module` its masked form, in place; return it.

    Parameters, buffers and hooks stay the same objects, so an existing optimiser still works.
    Subclasses, which may have a `forward` of their own, are left alone. With `sync`, every masked
    batch norm in `module`, new or not, trains on the statistics of all ranks of `process_group`.
    """
    _check_sync(sync, process_group)
    for each in module.modules():
        each.__class__ = MASKED_TYPES.get(type(each), type(each))
        if sync and isinstance(each, _MaskedBatchNorm):
            each.sync, each.process_group = sync, process_group
    return module


class MaskedAvgPool1d(torch.nn.Module):
    """The mean over the kept time steps: of (batch, channels, time), or with `channels_last` of
    (batch, time, channels). The result is (batch, channels), unless `keepdim`."""

    def __init__(self, *, channels_last: bool = False, keepdim: bool = False) -> None:
        super().__init__()
        self.channels_last = channels_last
        self.keepdim = keepdim

    def forward(self, input: Tensor, mask: Tensor | None = None, *, lengths: Any = None) -> Tensor:
        """`mask` is (batch, time), and `lengths` has one for each item of the batch."""
        return _average(input, mask, lengths, self.channels_last, self.keepdim)

    def extra_repr(self) -> str:
        return f"channels_last={self.channels_last}, keepdim={self.keepdim}"


@torch.fx.wrap  # so that `fx.symbolic_trace` records one call
def _average(input: Tensor, mask: Any, lengths: Any, channels_last: bool, keepdim: bool) -> Tensor:
    if input.ndim != 3:
        raise ValueError(f"input has shape {tuple(input.shape)}; it must be 3-D")
    channel, time = (2, 1) if channels_last else (1, 2)
    if mask is not None or lengths is not None:
        mask = _with_channel_axis(input, channel, mask, lengths)
    pooled: Tensor = masked.mean(input, mask, time, keepdims=keepdim)
    return pooled


def _with_channel_axis(input: Tensor, channel: int, mask: Any, lengths: Any) -> Tensor:
    shape = tuple(size for axis, size in enumerate(input.shape) if axis != channel)
    if lengths is not None:
        if mask is not None:
            raise ValueError("both mask and lengths were given; give one")
        return _from_lengths(
            lengths if torch.is_tensor(lengths) else torch.as_tensor(lengths), shape, input.device
        ).unsqueeze(channel)
    given: Tensor = as_tensor_like(input, mask, "mask")
    if given.ndim != len(shape) or any(
        a not in (1, b) for a, b in zip(given.shape, shape, strict=True)
    ):
        raise ValueError(
            f"mask has shape {tuple(given.shape)}; without the channels it must be {shape}"
        )
    return given.unsqueeze(channel)


def _from_lengths(lengths: Tensor, shape: tuple[int, ...], device: torch.device) -> Tensor:
    if len(shape) < 2:
        raise ValueError("lengths were given, but the input has no time axis")
    if dtype_name(lengths) not in INTEGERS or tuple(lengths.shape) != shape[:1]:
        given = f"{dtype_name(lengths)} {tuple(lengths.shape)}"
        raise ValueError(f"lengths is {given}; it must be integers of shape {shape[:1]}")
    check_not_freed(lengths, "lengths")
    lengths = lengths.long()
    if torch.compiler.is_compiling() or not lengths.is_cpu:
        bad = (lengths < 0) | (lengths > shape[1])
        assert_later(~bad.any(), "lengths must lie between 0 and the input's time steps")
    else:
        _check_lengths([*layers_of(lengths)][-1], shape[1])  # `vmap` lets no item be looked at
    kept = torch.arange(shape[1], device=device) < lengths.to(device)[:, None]
    return kept.reshape(*kept.shape, *[1] * (len(shape) - 2))


def _check_lengths(lengths: Tensor, steps: int) -> None:
    if (bad := (lengths < 0) | (lengths > steps)).any():
        place = tuple(bad.nonzero()[0].tolist())
        raise ValueError(
            f"lengths[{', '.join(map(str, place))}] is {int(lengths[place])}; it must be in "
            f"[0, {steps}]"
        )
