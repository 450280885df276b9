"""What a collection saves besides its weights, and the other checkpoints that it can load."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from leantensor.arrays.tensors import is_sharded
from leantensor.torch._shards import overlap, own_rows, within
from leantensor.torch._tables import (
    TableShape,
    check_layout,
    decode_layout,
    encode_layout,
    rows_by_name,
)
from leantensor.torch.nn._arrangement import Arrangement

Tensor = torch.Tensor
# What stands before a table's name: in a ModuleDict or ModuleList, TorchRec, and `to_torch`.
_CONTAINERS = ("", "embedding_bags.", "bags.")


def saved_layout(tables: Sequence[TableShape]) -> Tensor:
    """Bytes in a tensor, which every format of checkpoint can hold."""
    return torch.tensor(list(encode_layout(tables).encode()), dtype=torch.uint8, device="cpu")


def check_saved_layout(saved: Any, tables: Sequence[TableShape]) -> None:
    name = "the checkpoint's '_extra_state'"
    if not isinstance(saved, Tensor):
        raise TypeError(f"{name} is a {type(saved).__name__}; it must be a tensor")
    if not saved.is_meta:  # such a checkpoint has no rows to mix
        # Casting or averaging whole checkpoints leaves floats here.
        text = bytes(saved.reshape(-1).float().round().to(torch.uint8).tolist())
        check_layout(decode_layout(text, name), tables, "the checkpoint")


def adapt(
    saved: dict[str, Any], prefix: str, arrangement: Arrangement, stacks: Iterable[Any],
    in_place: bool,
) -> tuple[list[str], list[str]]:  # fmt: skip
    """Put in `saved` what the stacks can load. Gives separate tables' keys: used, and absent."""
    separate, used, absent = _find_separate_tables(saved, prefix, arrangement.tables), [], []
    for number, (stack, tables) in enumerate(zip(stacks, arrangement.stacks, strict=True)):
        key, rows, weight = f"{prefix}stacks.{number}.weight", rows_by_name(tables), stack.weight
        if key in saved:
            whole = saved[key]
            if is_sharded(weight) and not is_sharded(whole) and whole.shape == weight.shape:
                saved[key] = _with_rows(weight, [(range(len(whole)), whole)], in_place)
        elif own := [name for name in rows if name in separate]:
            saved[key] = _with_rows(weight, [(rows[x], saved[separate[x]]) for x in own], in_place)
            used += [separate[name] for name in own]
            absent += [f"{prefix}{name}.weight" for name in rows if name not in separate]
    return used, absent


def _find_separate_tables(
    saved: Mapping[str, Any], prefix: str, tables: Sequence[TableShape]
) -> dict[str, str]:
    """The key of each table that is saved by itself, once all their shapes are known to fit."""
    found = {}
    for number, (name, *shape) in enumerate(tables):
        keys = (f"{prefix}{x}{label}.weight" for label in (name, number) for x in _CONTAINERS)
        if key := next((key for key in keys if key in saved), None):
            if list(given := getattr(saved[key], "shape", ())) != shape:
                raise ValueError(
                    f"{key} has shape {tuple(given)}; for the table {name!r} it must be "
                    f"{tuple(shape)}"
                )
            found[name] = key
    return found


@torch.no_grad()
def _with_rows(weight: Any, parts: Sequence[tuple[range, Any]], in_place: bool) -> Tensor:
    """`weight`, or a new tensor like it, with these rows replaced. A rank reads only its own."""
    if not in_place:  # as `assign=True` asks, it takes the checkpoint's dtype and device
        source = parts[0][1]
        device = weight.device if is_sharded(weight) and not weight.is_meta else source.device
        if weight.is_meta:
            weight = torch.zeros_like(weight, dtype=source.dtype, device=device)
        else:
            weight = weight.to(device, source.dtype, copy=True)
    elif weight.is_meta:
        raise ValueError("the collection is on the meta device; load it with assign=True")
    own, target = own_rows(weight), weight.to_local() if is_sharded(weight) else weight
    for rows, values in parts:
        shared = overlap(own, rows)
        values = values.full_tensor() if is_sharded(values) else values
        target[within(own, shared)].copy_(values[within(rows, shared)])
    return weight.detach()  # type: ignore[no-any-return]
