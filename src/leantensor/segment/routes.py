"""Cut bags into pieces, one for each rank that owns some of a bag's rows. This imports torch."""

from typing import NamedTuple

import torch

from leantensor.arrays.dtypes import INT32, INT64
from leantensor.arrays.views import as_numpy, as_tensor
from leantensor.dispatch.devices import on_host
from leantensor.kernels.cpu.routes import route_bags

Tensor = torch.Tensor


class Routes(NamedTuple):
    """Ids and pieces are in the order of their ranks, and otherwise as they were."""

    counts: Tensor  # [2, ranks]: of ids, and of pieces
    ids: Tensor  # as rows of their rank's part
    positions: Tensor  # where each id stood, if that was asked for
    lengths: Tensor  # of each piece
    bags: Tensor  # of each piece


def route(
    rows: Tensor, starts: Tensor, rows_per_rank: int, ranks: int, with_positions: bool
) -> Routes:
    """For checked int64 rows and their closed offsets."""
    dtype = INT32 if rows_per_rank < 2**31 else INT64  # half as much to send
    if on_host(rows):
        arrays = as_numpy(rows, "rows"), as_numpy(starts, "starts")
        found = route_bags(*arrays, rows_per_rank, ranks, dtype, with_positions)
        return Routes(*map(as_tensor, found))
    bags, count = torch.repeat_interleave(starts.diff()), max(1, len(starts) - 1)
    owners, positions = (rows[: len(bags)] // rows_per_rank).sort(stable=True)
    pieces, lengths = (owners * count + bags[positions]).unique_consecutive(return_counts=True)
    counts = torch.stack([x.bincount(minlength=ranks) for x in (owners, pieces // count)])
    ids = (rows[positions] - owners * rows_per_rank).to(getattr(torch, dtype.name))
    return Routes(counts, ids, positions, lengths, pieces % count)
