"""Shard a table by rows, and say which rows of a DTensor this rank holds."""

from typing import Any

import torch

from leantensor.arrays.pages import prefer_huge_pages
from leantensor.arrays.tensors import is_sharded, plain_address
from leantensor.arrays.torch_internals import local_part_of

_BLOCK_ELEMENTS = 2**18


@torch.no_grad()
def shard_by_rows(weight: torch.Tensor, mesh: Any) -> torch.nn.Parameter:
    """With rank 0's values or, if its are on the meta device, with a standard normal's."""
    from torch.distributed.tensor import Shard, empty

    group, shape = mesh.get_group(), weight.shape
    sharded = empty(*shape, dtype=weight.dtype, device_mesh=mesh, placements=[Shard(0)])
    own, local = own_rows(sharded), local_part_of(sharded)
    if address := plain_address(local):
        prefer_huge_pages(address, local.nbytes)
    drawn = int(torch.randint(2**62, (), device="cpu")) if weight.is_meta else -1
    if (seed := from_each_rank(drawn, mesh)[0]) >= 0:
        _draw_rows(local, own, len(weight), seed)
    else:
        ranks, is_first = mesh.size(), mesh.get_local_rank() == 0
        sent = weight.to(local.device).contiguous() if is_first else local[:0].clone()
        count = rows_per_rank(len(sent), ranks)
        outgoing = [len(sent[rank * count : (rank + 1) * count]) for rank in range(ranks)]
        incoming = [len(own)] + [0] * (ranks - 1)
        torch.distributed.all_to_all_single(local, sent, incoming, outgoing, group)
    return torch.nn.Parameter(sharded, weight.requires_grad)


def from_each_rank(number: int, mesh: Any) -> list[int]:
    own = torch.tensor([number], device=mesh.device_type)
    numbers = [torch.empty_like(own) for _ in range(mesh.size())]
    torch.distributed.all_gather(numbers, own, mesh.get_group())
    return torch.cat(numbers).tolist()


def _draw_rows(local: torch.Tensor, own: range, rows: int, seed: int) -> None:
    """Each block has its own seed, so that the table does not depend on the number of ranks."""
    height = max(1, _BLOCK_ELEMENTS // local.shape[1])
    generator = torch.Generator(local.device)
    for start in range(own.start - own.start % height, own.stop, height):
        block = range(start, min(start + height, rows))
        generator.manual_seed(seed + start // height)
        drawn = local.new_empty(len(block), local.shape[1]).normal_(generator=generator)
        shared = overlap(own, block)
        local[within(own, shared)] = drawn[within(block, shared)]


def rows_per_rank(rows: int, ranks: int) -> int:
    """As `torch.chunk` cuts: the last ranks may have fewer, or none."""
    return -(-rows // ranks)


def own_rows(tensor: Any) -> range:
    """All of them, for a plain tensor."""
    rows = range(tensor.shape[0])
    if not is_sharded(tensor):
        return rows
    from torch.distributed.tensor import Replicate, Shard

    mesh = tensor.device_mesh
    for axis, placement in enumerate(tensor.placements):
        if type(placement) not in (Shard, Replicate):
            raise ValueError(
                f"a table has the placements {tensor.placements}; each must be Shard or Replicate"
            )
        if placement.is_shard(0):
            count, rank = rows_per_rank(len(rows), mesh.size(axis)), mesh.get_local_rank(axis)
            rows = rows[rank * count : (rank + 1) * count]
    return rows


def overlap(a: range, b: range) -> range:
    start = max(a.start, b.start)
    return range(start, max(start, min(a.stop, b.stop)))


def within(whole: range, part: range) -> slice:
    """Where `part` lies in an array that holds the rows `whole`."""
    return slice(part.start - whole.start, part.stop - whole.start) if part else slice(0, 0)
