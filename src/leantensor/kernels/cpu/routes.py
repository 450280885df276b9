"""Sort the ids of bags by the rank that owns their rows, keeping their order."""

import numpy as np

from leantensor.arrays.dtypes import INT64, Array, DType
from leantensor.kernels.cpu.base.launch import kernel
from leantensor.kernels.cpu.base.memory import Pointer


def route_bags(
    rows: Array, starts: Array, rows_per_rank: int, ranks: int, dtype: DType, with_positions: bool
) -> tuple[Array, Array, Array, Array, Array]:
    """The fields of `segment.routes.Routes`, from checked int64 rows and closed offsets."""
    tally, bag_count = np.zeros((3, ranks), INT64), len(starts) - 1
    given = (tally, ranks, rows, starts, bag_count, rows_per_rank)
    _route(1, None, None, None, None, *given)
    counts = tally[:2].copy()
    tally[:2] = counts.cumsum(1) - counts
    id_count, piece_count = counts.sum(1)
    ids, positions = np.empty(id_count, dtype), np.empty(id_count * with_positions, INT64)
    lengths, bags = np.zeros(piece_count, INT64), np.empty(piece_count, INT64)
    _route(1, ids, positions if with_positions else None, lengths, bags, *given)
    return counts, ids, positions, lengths, bags


@kernel
def _route(
    task: int, ids: Pointer | None, positions: Pointer | None, lengths: Pointer | None,
    bags: Pointer | None, tally: Pointer, ranks: int, rows: Pointer, starts: Pointer,
    bag_count: int, rows_per_rank: int,
) -> None:  # fmt: skip
    """Without `ids` it only counts. `tally` has each rank's next id, next piece and latest bag."""
    next_id, next_piece, latest = tally, tally + ranks, tally + 2 * ranks
    for rank in range(ranks):
        latest[rank] = -1
    for bag in range(bag_count):
        position, stop = starts[bag], starts[bag + 1]
        while position < stop:  # a run of ids with one owner: for most tables, the whole bag
            rank = rows[position] // rows_per_rank
            low, first = rank * rows_per_rank, next_id[rank]
            place = first
            while position < stop and 0 <= rows[position] - low < rows_per_rank:
                if ids is not None:
                    ids[place] = rows[position] - low
                if positions is not None:
                    positions[place] = position
                place, position = place + 1, position + 1
            next_id[rank] = place
            next_piece[rank] += latest[rank] != bag
            latest[rank] = bag
            if lengths is not None:
                lengths[next_piece[rank] - 1] += place - first
            if bags is not None:
                bags[next_piece[rank] - 1] = bag
