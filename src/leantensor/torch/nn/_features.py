"""A collection's input, by position or by name, as the flat ids and closed offsets of all bags."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from leantensor.arrays.views import as_numpy
from leantensor.dispatch.front_ends import as_array, as_kind_of
from leantensor.segment.checks import check_ids, check_weights
from leantensor.segment.request import OFFSETS, check_offsets, check_rows
from leantensor.torch.nn._embedding import unnested

Tensor = torch.Tensor
Flat = tuple[Tensor, Tensor, Tensor | None]  # the ids, the offsets and the weights


def by_position(ids: Any, offsets: Any, factors: Any, count: int) -> Flat:
    if not isinstance(ids, Tensor):
        raise TypeError(f"input is a {type(ids).__name__}; it must be a tensor or a dict of them")
    check_ids("input", as_array(ids, "input"), (3,) if offsets is None else (1,))
    if offsets is None:
        if ids.shape[0] != count:
            raise ValueError(
                f"input has shape {tuple(ids.shape)}; it must be ({count}, batch, length)"
            )
        offsets = torch.arange(count * ids.shape[1] + 1, device=ids.device) * ids.shape[2]
    else:
        offsets = as_kind_of(ids, offsets, "offsets")
        check_ids("offsets", offsets)
        if offsets.shape[0] == 0 or (offsets.shape[0] - 1) % count != 0:
            raise ValueError(
                f"offsets has {offsets.shape[0]} entries; it must have {count} × batch + 1"
            )
    return ids, offsets, _checked_factors(factors, ids, "per_sample_weights")


def by_name(input: Mapping[str, Any], offsets: Any, factors: Any, closed: dict[str, bool]) -> Flat:
    """`closed` says, for each feature in turn, whether its offsets hold the last bag's end."""
    if missing := [name for name in closed if name not in input]:
        raise ValueError(f"input lacks {missing}; it must have all of the features {list(closed)}")
    for label, given in (("input", input), ("offsets", offsets), ("per_sample_weights", factors)):
        if given is not None and not isinstance(given, Mapping):
            raise TypeError(f"{label} is a {type(given).__name__}; it must be a dict, as input is")
        if unknown := [name for name in given or {} if name not in closed]:
            raise ValueError(f"{label} has {unknown}; the features are {list(closed)}")
    each = [_feature(name, input, offsets, factors, closed[name]) for name in closed]
    for name, (_, own, _) in zip(closed, each, strict=True):
        if own.shape[0] != each[0][1].shape[0]:
            raise ValueError(
                f"input[{name!r}] has {own.shape[0] - 1} bags; it must have "
                f"{each[0][1].shape[0] - 1}, as input[{next(iter(closed))!r}] has"
            )
    ids, bounds = torch.cat([x[0].reshape(-1) for x in each]), torch.stack([x[1] for x in each])
    edges = torch.tensor([0, *itertools.accumulate(x[0].numel() for x in each)], device=ids.device)
    bounds = bounds + edges[:-1, None]
    # Offsets that would reach another feature's ids make the first one bad, without waiting.
    faults = ((bounds[:, 0] != edges[:-1]) | (bounds[:, -1] != edges[1:])).sum()
    bounds = torch.cat([bounds[:, :-1].reshape(-1), edges[-1:]]) + faults
    if not factors:
        return ids, bounds, None
    ones = torch.ones((), device=ids.device)
    weights = [ones.expand(x.numel()) if own is None else own.reshape(-1) for x, _, own in each]
    return ids, bounds, torch.cat(weights)


def check_values_by_name(
    input: Mapping[str, Any], offsets: Any, closed: dict[str, bool], sizes: Sequence[int]
) -> None:
    """Word the error of a bad id or offset in terms of the feature that has it."""
    for name, size in zip(closed, sizes, strict=True):
        own = _feature(name, input, offsets, None, closed[name])
        ids, bounds = (as_numpy(x.cpu(), "input") for x in own[:2])
        try:
            check_offsets(bounds, ids.size)
            if bounds[-1] != ids.size:
                raise ValueError(f"offsets ends at {bounds[-1]}; it must end at {ids.size}")
            check_rows(ids, size, OFFSETS)
        except (IndexError, ValueError) as error:
            raise type(error)(f"for the feature {name!r}, {error}") from None


def _feature(name: str, input: Any, offsets: Any, factors: Any, is_closed: bool) -> Flat:
    """One feature, given as an `EmbeddingBag` takes it."""
    label, ids = f"input[{name!r}]", input[name]
    bounds, weights = (None if x is None else x.get(name) for x in (offsets, factors))
    if not isinstance(ids, Tensor):
        raise TypeError(f"{label} is a {type(ids).__name__}; it must be a tensor")
    if ids.is_nested:
        ids, bounds, weights = unnested(ids, bounds, weights, label)
        is_closed = True
    check_ids(label, as_array(ids, label), (2,) if bounds is None else (1,))
    if bounds is None:
        bounds = torch.arange(ids.shape[0] + 1, device=ids.device) * ids.shape[1]
    else:
        bounds = as_kind_of(ids, bounds, f"offsets[{name!r}]")
        check_ids(f"offsets[{name!r}]", bounds)
        if not is_closed:
            bounds = torch.nn.functional.pad(bounds.long(), (0, 1), value=ids.shape[0])
        elif bounds.shape[0] == 0:
            raise ValueError(f"offsets[{name!r}] is empty; it needs the end of the last bag")
    weights = _checked_factors(weights, ids, f"per_sample_weights[{name!r}]")
    return ids.long(), bounds.long(), weights


def _checked_factors(factors: Any, ids: Tensor, name: str) -> Any:
    if factors is not None:
        factors = as_kind_of(ids, factors, name)
        check_weights(name, factors, tuple(ids.shape), factors, "sum")
    return factors
