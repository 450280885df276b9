"""Options by table do what a parameter group for each separate table does."""

import copy
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import leantensor as lt
from leantensor.torch import nn, optim
from tests.optim.cases import NAMES

SIZES = {"a": 5, "b": 9, "c": 3, "d": 7}
CHOICES = [{}, {"lr": 0.3}, {"lr": 0.0}, {"weight_decay": 0.2}, {"lazy": True, "weight_decay": 0.1}]


@settings(max_examples=25)
@given(
    st.sampled_from([*NAMES, "RowwiseAdagrad"]),
    st.lists(st.sampled_from(CHOICES), min_size=4, max_size=4),
    st.booleans(),
)
def test_against_a_group_for_each_table(name, choices, sparse):
    torch.manual_seed(0)
    ours = nn.EmbeddingBagCollection(SIZES, [4, 2, 4, 4], sparse=sparse, dtype=torch.float64)
    bags, by_table = ours.to_embedding_bags(), dict(zip(SIZES, choices, strict=True))
    make, options = getattr(optim, name), {"lr": 0.1} | ({"momentum": 0.5} if name == "SGD" else {})
    optimisers = [
        make([{"params": ours.parameters(), "table_options": by_table}], **options),
        make(
            [{"params": [x.weight]} | own for x, own in zip(bags, choices, strict=True)], **options
        ),
    ]
    schedules = [torch.optim.lr_scheduler.ExponentialLR(x, 0.5) for x in optimisers]
    for _ in range(3):
        ids = torch.stack([torch.randint(size, (2, 2)) for size in SIZES.values()])
        outs = ours(ids), torch.cat([bag(own) for bag, own in zip(bags, ids, strict=True)], 1)
        for out, optimiser, schedule in zip(outs, optimisers, schedules, strict=True):
            optimiser.zero_grad()
            out.sin().sum().backward()
            optimiser.step()
            schedule.step()
        optimisers[0].load_state_dict(copy.deepcopy(optimisers[0].state_dict()))
    lt.assert_close([ours.table(x) for x in SIZES], [x.weight for x in bags])


def test_bad_options():
    ours = nn.EmbeddingBagCollection(SIZES, 2)
    for message, options in {
        "names no table": {"e": {}},
        r"has \['betas'\]": {"a": {"betas": (0, 0)}},
        r"\['a'\]\['lr'\] is -1": {"a": {"lr": -1}},
        "weight_decay is -1": {"a": {"weight_decay": -1}},
        r"needs the state \['momentum_buffer'\]": {"a": {"momentum": 0.9}},
        "must have a dict for each": {"a": 0.1},
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            optim.SGD([{"params": ours.parameters(), "table_options": options}])


def warnings_of(table, *uses_whole, others=(), **options):
    optimiser = optim.AdamW([*table.parameters(), *others], **options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for is_dense in uses_whole:
            optimiser.zero_grad()
            loss = table(torch.ones(1, 1, 1).long()).sum() + sum(x.sum() for x in others)
            (loss + next(table.parameters()).square().sum() if is_dense else loss).backward()
            optimiser.step()
    return [str(x.message) for x in caught]


def test_a_dense_use_of_a_sparse_table_is_reported_once():
    bias = [torch.nn.Parameter(torch.ones(3, 3))]
    for table in (
        nn.Embedding(5, 2, sparse=True),
        copy.deepcopy(nn.EmbeddingBagCollection([5], 2, sparse=True)),
    ):
        assert warnings_of(table, False, False, others=bias, lazy=True) == []
        assert warnings_of(table, True, lr=0) == []
        (message,) = warnings_of(table, True, False, True, others=bias, lazy=True)
        assert "parameter 0 of group 0" in message
        assert "lazy=True is ignored" in message
    (message,) = warnings_of(nn.Embedding(5, 2, sparse=True), True)
    assert "tied layer" in message
    (message,) = warnings_of(torch.nn.Embedding(5, 2, sparse=True), False, True, True, lazy=True)
    assert "had a sparse gradient before" in message
    for table, use in ((torch.nn.Embedding(5, 2, sparse=True), True), (nn.Embedding(5, 2), False)):
        (message,) = warnings_of(table, use, use, lazy=True)
        assert "lazy=True has no effect" in message
    assert warnings_of(nn.Embedding(5, 2), True) == []
    with pytest.warns(UserWarning, match="dropped for mode 'max'"):
        nn.to_torch(nn.EmbeddingBag(5, 2, mode="max", sparse=True))
