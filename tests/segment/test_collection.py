import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import leantensor as lt
from leantensor.dispatch import devices
from leantensor.kernels.cpu.base.launch import events
from leantensor.torch import nn, optim

SIZES, WIDTHS = [5, 9, 3, 7], [4, 2, 4, 4]


def draw(sizes, batch, longest=3):
    lengths = torch.randint(longest + 1, (len(sizes), batch))
    ids = [torch.randint(size, (int(own.sum()),)) for size, own in zip(sizes, lengths, strict=True)]
    return torch.cat(ids), torch.cat([torch.zeros(1).long(), lengths.view(-1).cumsum(0)])


def torchs_bags(mode, widths=WIDTHS):
    torch.manual_seed(0)
    shapes = zip(SIZES, widths, strict=True)
    return [torch.nn.EmbeddingBag(*shape, mode=mode, dtype=torch.float64) for shape in shapes]


def one_by_one(bags, ids, offsets, weights=None):
    batch, pooled = (len(offsets) - 1) // len(bags), []
    for table, bag in enumerate(bags):
        own = offsets[table * batch : (table + 1) * batch + 1]
        part = slice(own[0], own[-1])
        pooled.append(bag(ids[part], own[:-1] - own[0], None if weights is None else weights[part]))
    return torch.cat(pooled, 1)


@pytest.fixture(params=["cpu", "portable"])
def route(request, monkeypatch):
    monkeypatch.setattr(devices, "_cpu_route", request.param)


@settings(max_examples=40)
@given(
    st.sampled_from(["sum", "weighted", "mean", "max"]),
    st.sampled_from([WIDTHS, [4] * 4]),
    st.integers(1, 5),
    st.integers(0, 3),
    st.sampled_from(["cpu", "portable"]),
    st.integers(0, 99),
)
def test_results_and_gradients_are_those_of_torchs_bags(mode, widths, batch, longest, route, seed):
    bags = torchs_bags(mode.replace("weighted", "sum"), widths)
    ours = nn.EmbeddingBagCollection.from_embedding_bags(bags)
    torch.manual_seed(seed)
    ids, offsets = draw(SIZES, batch, longest)
    weights = [torch.rand(len(ids)).double().requires_grad_()] * (mode == "weighted")
    expected = one_by_one(bags, ids, offsets, *weights)
    upstream = torch.randn_like(expected)
    gradients = torch.autograd.grad(expected, [*(x.weight for x in bags), *weights], upstream)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "_cpu_route", route)
        got = ours(ids, offsets, *weights)
        got.backward(upstream)
    for parameter in ours.parameters():
        parameter.data = parameter.grad
    found = [*map(ours.table, range(4)), *(x.grad for x in weights)]
    lt.assert_close((got, found), (expected, gradients))


def test_even_bags_empty_batches_and_many_tasks(route, threads):
    threads(2)
    bags = torchs_bags("sum")
    ours = nn.EmbeddingBagCollection.from_embedding_bags(bags)
    ids = torch.stack([torch.randint(size, (5000, 3)) for size in SIZES])
    expected = torch.cat([bag(own) for bag, own in zip(bags, ids, strict=True)], 1)
    events.clear()
    lt.assert_close(ours(ids.int()), expected)
    assert events["_move_bags", "openmp"] + events["_move_bags", "pool"] == (
        devices._cpu_route == "cpu"
    )
    assert ours(ids[:, :0]).shape == (0, 14)
    assert ours(ids[:, :2, :0]).tolist() == [[0] * 14] * 2


@pytest.mark.parametrize("name", ["SGD", "Adagrad", "RowwiseAdagrad", "Adam"])
def test_it_trains_as_separate_tables_do(name):
    ours = nn.EmbeddingBagCollection(SIZES, WIDTHS, sparse=True, dtype=torch.float64)
    bags = torch.nn.ModuleList(ours.to_embedding_bags())
    optimisers = [getattr(optim, name)(x.parameters(), lr=0.1, lazy=True) for x in (ours, bags)]
    for _ in range(3):
        batch = draw(SIZES, 2)
        for out, optimiser in zip(
            (ours(*batch), one_by_one(bags, *batch)), optimisers, strict=True
        ):
            optimiser.zero_grad()
            out.sin().sum().backward()
            optimiser.step()
    assert all(x.grad.is_sparse for x in ours.parameters())
    lt.assert_close([x.weight for x in ours.to_embedding_bags()], [x.weight for x in bags])


@pytest.mark.parametrize("dynamic", [False, True])
def test_plain_compile_has_no_graph_break(dynamic):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.many = nn.EmbeddingBagCollection(SIZES, WIDTHS, sparse=True)
            self.bag, self.rows = (
                nn.EmbeddingBag(9, 4, sparse=True),
                nn.Embedding(9, 4, sparse=True),
            )

        def forward(self, ids, offsets):
            parts = self.many(ids, offsets), self.bag(ids, offsets), self.rows(ids)
            return sum(x.sin().sum() for x in parts)

    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    eager = Model()
    compiled = torch.compile(copy.deepcopy(eager), backend="aot_eager", dynamic=dynamic)
    for batch in (draw(SIZES, 3), draw(SIZES, 4)):
        for model in (eager, compiled):
            model.zero_grad()
            model(*batch).backward()
        lt.assert_close(*([x.grad for x in model.parameters()] for model in (eager, compiled)))
    assert all(x.grad.is_sparse for x in compiled.parameters())
    assert not torch._dynamo.utils.counters["graph_break"]
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] <= 2


def test_an_id_never_reaches_the_next_table(route):
    ours, ids = nn.EmbeddingBagCollection(SIZES, WIDTHS), torch.zeros(4, 2, 1).long()
    for bad in (3, -1):
        ids[2, 1] = bad
        with pytest.raises(IndexError, match=rf"input\[2, 1, 0\] is {bad}.*\[0, 3\).* table 2"):
            ours(ids)
    for offsets in ([1, 1, 1, 1, 1], [0, 2, 1, 2, 2], [0, 1, 1, 1, 3]):
        with pytest.raises(ValueError, match=r"offsets\[\d\] is"):
            ours(torch.zeros(2).long(), torch.tensor(offsets))


def test_bad_arguments():
    ours, ids, Many = (
        nn.EmbeddingBagCollection(SIZES, 2),
        torch.zeros(4, 2, 1).long(),
        nn.EmbeddingBagCollection,
    )
    shared = torch.nn.EmbeddingBag(2, 2)
    for message, call in {
        "must be a list": lambda: Many(5, 2),
        "positive sizes": lambda: Many([5, 0], 2),
        "has 1 widths": lambda: Many([5, 5], [2]),
        "mode is 'median'": lambda: Many([5], 2, mode="median"),
        r"must be \(4, batch, length\)": lambda: ours(ids[:3]),
        "must be 3-D": lambda: ours(ids.view(-1)),
        r"4 × batch \+ 1": lambda: ours(ids.view(-1), torch.arange(8)),
        "must hold integers": lambda: ours(ids.float()),
        "one per id": lambda: ours(ids, None, torch.ones(8)),
        r"number is 4": lambda: ours.table(4),
        r"bags\[1\].mode is sum": lambda: Many.from_embedding_bags([shared, *torchs_bags("sum")]),
        "shares its weight": lambda: Many.from_embedding_bags([shared, shared]),
        "padding_idx": lambda: Many.from_embedding_bags([nn.EmbeddingBag(2, 2, padding_idx=0)]),
    }.items():
        with pytest.raises((TypeError, ValueError, IndexError), match=message):
            call()
