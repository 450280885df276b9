"""Embedding tables. DistributedDataParallel takes sparse gradients only from torch's subclasses."""

import functools
from typing import Any

import torch

from leantensor.arrays.pages import prefer_huge_pages
from leantensor.arrays.tensors import check_not_freed
from leantensor.arrays.views import as_numpy
from leantensor.segment.bags import embedding_bag, look_up
from leantensor.segment.checks import check_mode
from leantensor.segment.request import LOOKUP, check_rows


class Embedding(torch.nn.Embedding):
    """`torch.nn.Embedding` whose sparse gradient is coalesced, and whose half-precision gradient
    accumulates in float32. `scale_grad_by_freq` is not supported."""

    @functools.wraps(torch.nn.Embedding.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        _refuse_frequency_scaling(self)

    def reset_parameters(self) -> None:
        """As torch's, after asking for huge pages."""
        _advise(self.weight)
        super().reset_parameters()

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """The row of each id."""
        _prepare(self, input)
        result: torch.Tensor = look_up(input, self.weight, self.padding_idx, self.sparse)
        return result


class EmbeddingBag(torch.nn.EmbeddingBag):
    """`torch.nn.EmbeddingBag` on `leantensor.embedding_bag`.

    It adds the modes "sqrt_n" and "min", weights for "mean" and "sqrt_n", and coalesced sparse
    gradients in every mode. `scale_grad_by_freq` is not supported.
    """

    @functools.wraps(torch.nn.EmbeddingBag.__init__, assigned=())  # type: ignore[misc]
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        _refuse_frequency_scaling(self)
        check_mode(self.mode)

    def reset_parameters(self) -> None:
        """As torch's, after asking for huge pages."""
        _advise(self.weight)
        super().reset_parameters()

    def forward(
        self,
        input: torch.Tensor,
        offsets: torch.Tensor | None = None,
        per_sample_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """One row for each bag; see `leantensor.embedding_bag`."""
        closed = self.include_last_offset
        if input.is_nested:
            if offsets is not None:
                raise ValueError("offsets were given with a nested input, which has its own")
            input, offsets, closed = input.values(), input.offsets(), True  # type: ignore[attr-defined]
            per_sample_weights = None if per_sample_weights is None else per_sample_weights.values()
        _prepare(self, input)
        result: torch.Tensor = embedding_bag(
            input,
            self.weight,
            offsets,
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            padding_idx=self.padding_idx,
            include_last_offset=closed,
            sparse=self.sparse,
        )
        return result


def _advise(table: torch.Tensor) -> None:
    if type(table) is torch.nn.Parameter and table.is_cpu and table.is_contiguous():
        prefer_huge_pages(table.data_ptr(), table.nbytes)


def _refuse_frequency_scaling(module: Embedding | EmbeddingBag) -> None:
    if module.scale_grad_by_freq:
        raise NotImplementedError("scale_grad_by_freq is True; leantensor supports only False")


def _prepare(module: Embedding | EmbeddingBag, ids: torch.Tensor) -> None:
    _refuse_frequency_scaling(module)
    if module.max_norm is None:
        return
    check_not_freed(module.weight, "weight")
    check_not_freed(ids, "input")
    # torch's renormalisation takes negative ids, and stops halfway at one that is too large.
    if not torch.compiler.is_compiling() and ((ids < 0) | (ids >= module.num_embeddings)).any():
        check_rows(as_numpy(ids.cpu(), "input"), module.num_embeddings, LOOKUP)
    torch.embedding_renorm_(
        module.weight.detach(), ids.contiguous(), module.max_norm, module.norm_type
    )
