"""Sharded tables on two and three processes give what one gives. The checks are in `sharding`."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import leantensor as lt
from leantensor.dispatch import devices
from leantensor.segment.routes import route
from leantensor.torch import nn
from leantensor.torch.distributed import shard_tables
from tests.distributed import sharding
from tests.distributed.ranks import Ranks

TRAININGS = [
    {"optimiser": "AdamW"},
    {"optimiser": "SGD", "mode": "mean", "lazy": False, "norm_type": "inf"},
    {"optimiser": "RowwiseAdagrad", "mode": "sqrt_n"},
    {"optimiser": "Adagrad", "mode": "max"},
    {"optimiser": "Adagrad", "weighted": True},
    {"optimiser": "AdamW", "mode": "mean", "weighted": True, "route": "portable"},
    {"optimiser": "AdamW", "mode": "sqrt_n", "weighted": True, "sparse": False, "lazy": False},
]
SCENARIOS = [
    "accumulation_and_half_precision",
    "bad_input_on_one_rank",
    "from_the_meta_device",
    "from_rank_0",
    "plain_checkpoints",
    "beside_fsdp",
]


@pytest.fixture(scope="module")
def worlds(tmp_path_factory):
    found = {count: Ranks(tmp_path_factory, count, "sharding") for count in (2, 3)}
    yield found
    for ranks in found.values():
        ranks.stop()


# One test, so that a parallel run starts the five processes only once.
def test_two_and_three_ranks_against_one(worlds, tmp_path):
    for ranks in worlds.values():
        for options in TRAININGS:
            ranks.run("training", **options)
        for scenario in SCENARIOS:
            ranks.run(scenario)
    for optimiser, saving, loading in (("AdamW", 2, 3), ("RowwiseAdagrad", 3, 2)):
        worlds[saving].run("save", optimiser=optimiser, folder=tmp_path / optimiser)
        worlds[loading].run("load", optimiser=optimiser, folder=tmp_path / optimiser)
        alone = sharding.Model(seed=1)
        sharding.resume(alone, ours := sharding.make(alone, optimiser), tmp_path / optimiser)
        expected = sharding.whole_state(*sharding.reference(optimiser))
        lt.assert_close(sharding.whole_state(alone, ours), expected)


@given(
    st.lists(st.lists(st.integers(0, 11), max_size=6), max_size=6),
    st.sampled_from([(12, 1), (6, 2), (5, 3), (4, 4)]),
    st.sampled_from(["cpu", "portable"]),
)
def test_routes_against_a_loop(bags, cut, path):
    height, ranks = cut
    pieces = [
        (rank, number, own)
        for rank in range(ranks)
        for number, bag in enumerate(bags)
        if (own := [row for row in bag if row // height == rank])
    ]
    rows = torch.tensor([row for bag in bags for row in bag] + [0])  # one lies past the last bag
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "_cpu_route", path)
        found = route(rows, torch.tensor(np.cumsum([0, *map(len, bags)])), height, ranks, True)
    ordered = [row for *_, own in pieces for row in own]
    assert rows[found.positions].tolist() == ordered
    assert found.ids.tolist() == [row % height for row in ordered]
    assert found.lengths.tolist() == [len(own) for *_, own in pieces]
    assert found.bags.tolist() == [number for _, number, _ in pieces]
    by_rank = [[len(own) for at, _, own in pieces if at == rank] for rank in range(ranks)]
    assert found.counts.tolist() == [list(map(sum, by_rank)), list(map(len, by_rank))]


def test_bad_arguments():
    tied = torch.nn.Sequential(nn.EmbeddingBagCollection([3], 2), torch.nn.Linear(2, 3))
    tied[1].weight = tied[0].stacks[0].weight
    for message, call in {
        "must be a Module": lambda: shard_tables([]),
        "has no EmbeddingBagCollection": lambda: shard_tables(tied[1]),
        "is tied": lambda: shard_tables(tied),
        "mesh is 2": lambda: shard_tables(tied[0], 2),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()
