"""Group norm, instance norm and max pooling: each takes an item by itself, without padding."""

from typing import Any, cast

import torch

from leantensor import masked
from leantensor.arrays.torch_internals import AnyInstanceNorm
from leantensor.dispatch.torch_errors import raising_also
from leantensor.masked._normalisation import normalise_groups, update_running
from leantensor.torch.nn._masked import NORM_ERRORS, _with_channel_axis

Tensor = torch.Tensor
_by_group = raising_also(NORM_ERRORS, masked.group_norm)
_by_instance = raising_also(NORM_ERRORS, normalise_groups)
_by_running_statistics = raising_also(NORM_ERRORS, masked.batch_norm)


class MaskedGroupNorm(torch.nn.GroupNorm):
    """`torch.nn.GroupNorm` whose `forward` takes `mask` or `lengths=`. Masked outputs are 0."""

    def forward(self, input: Tensor, mask: Tensor | None = None, *, lengths: Any = None) -> Tensor:
        """`mask` is `input`'s shape without the channels; `lengths` counts along axis 2."""
        if mask is None and lengths is None:
            return super().forward(input)
        return _group_norm(input, mask, lengths, self.num_groups, self.weight, self.bias, self.eps)


@torch.fx.wrap  # so that `fx.symbolic_trace` records one call
def _group_norm(
    input: Tensor, mask: Any, lengths: Any, groups: int, weight: Any, bias: Any, eps: float
) -> Tensor:
    mask = _with_channel_axis(input, 1, mask, lengths)
    return cast(Tensor, _by_group(input, mask, groups, weight, bias, eps=eps))


class _MaskedInstanceNorm(AnyInstanceNorm):
    def forward(self, input: Tensor, mask: Tensor | None = None, *, lengths: Any = None) -> Tensor:
        """`mask` is `input`'s shape without the channels; `lengths` counts along axis 2."""
        if mask is None and lengths is None:
            return super().forward(input)
        rank = self._get_no_batch_dim() + 1  # type: ignore[no-untyped-call]
        if input.ndim != rank:
            raise ValueError(
                f"input has shape {tuple(input.shape)}; with a mask or lengths it must be "
                f"{rank}-D, with a batch axis"
            )
        kept = _with_channel_axis(input, 1, mask, lengths)
        running, affine = (self.running_mean, self.running_var), (self.weight, self.bias)
        if self.track_running_stats and not self.training:
            out = _by_running_statistics(
                input, kept, *running, *affine, axis=1, training=False, eps=self.eps
            )
            return cast(Tensor, out)
        out, means, variances = _by_instance(input, kept, None, *affine, 1, self.eps)
        if self.track_running_stats:
            counts = masked.sum((kept != 0).expand_as(input[:, :1]), None, list(range(2, rank)))
            unbiased = variances * counts / (counts - 1).clamp(min=1)
            # The batch's average, over the items that are long enough to have the statistic.
            batch = [masked.mean(means, counts > 0, 0), masked.mean(unbiased, counts > 1, 0)]
            momentum = self.momentum or 0.0
            update_running(running[0], None, [*batch, (counts > 0).any() * 1], momentum, 0)
            update_running(None, running[1], [*batch, (counts > 1).any() * 1], momentum, 0)
        return cast(Tensor, out)


class MaskedInstanceNorm1d(_MaskedInstanceNorm, torch.nn.InstanceNorm1d):
    """`torch.nn.InstanceNorm1d` whose `forward` takes `mask` or `lengths=`. Masked places are 0."""


class MaskedInstanceNorm2d(_MaskedInstanceNorm, torch.nn.InstanceNorm2d):
    """`torch.nn.InstanceNorm2d` whose `forward` takes `mask` or `lengths=`. Masked places are 0."""


class MaskedInstanceNorm3d(_MaskedInstanceNorm, torch.nn.InstanceNorm3d):
    """`torch.nn.InstanceNorm3d` whose `forward` takes `mask` or `lengths=`. Masked places are 0."""


class MaskedMaxPool1d(torch.nn.Module):
    """The maximum over the kept time steps, or 0 without any. Shapes are `MaskedAvgPool1d`'s."""

    def __init__(self, *, channels_last: bool = False, keepdim: bool = False) -> None:
        super().__init__()
        self.channels_last, self.keepdim = channels_last, keepdim

    def forward(self, input: Tensor, mask: Tensor | None = None, *, lengths: Any = None) -> Tensor:
        """`mask` is (batch, time), and `lengths` has one for each item of the batch."""
        return _maximum(input, mask, lengths, self.channels_last, self.keepdim)

    def extra_repr(self) -> str:
        return f"channels_last={self.channels_last}, keepdim={self.keepdim}"


@torch.fx.wrap
def _maximum(input: Tensor, mask: Any, lengths: Any, channels_last: bool, keepdim: bool) -> Tensor:
    if input.ndim != 3:
        raise ValueError(f"input has shape {tuple(input.shape)}; it must be 3-D")
    if mask is not None or lengths is not None:
        mask = _with_channel_axis(input, 1 + channels_last, mask, lengths)
    return cast(Tensor, masked.max(input, mask, 2 - channels_last, keepdims=keepdim))
