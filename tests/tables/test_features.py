"""Named features, which may share tables, against a loop over torch's bags."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import leantensor as lt
from leantensor.dispatch import devices
from leantensor.torch import nn

SHAPES = {"user": (5, 4), "item": (9, 2), "shop": (3, 4)}
FEATURES = {"seller": "shop", "user": "user", "seen": "item", "friends": "user", "bought": "item"}
Many = nn.EmbeddingBagCollection


def torchs_bags(mode="sum", closed=()):
    torch.manual_seed(0)
    return torch.nn.ModuleDict(
        {
            name: torch.nn.EmbeddingBag(*shape, mode=mode, include_last_offset=name in closed)
            for name, shape in SHAPES.items()
        }
    ).double()


def draw(features, batch, closed=()):
    """The first feature has even bags, and the others ragged ones."""
    ids, offsets = {}, {}
    for name, table in features.items():
        lengths = torch.randint(4, (batch,))
        if ids:
            bounds = torch.cat([torch.zeros(1).long(), lengths.cumsum(0)])
            offsets[name] = bounds if table in closed else bounds[:-1]
        ids[name] = torch.randint(SHAPES[table][0], (int(lengths.sum()),) if ids else (batch, 2))
    return ids, offsets


@settings(max_examples=30)
@given(
    st.sampled_from(["sum", "weighted", "mean", "max"]),
    st.permutations(list(FEATURES)),
    st.sampled_from([(), ("item",), tuple(SHAPES)]),
    st.integers(1, 4),
    st.sampled_from(["cpu", "portable"]),
    st.integers(0, 99),
)
def test_results_and_gradients(mode, order, closed, batch, route, seed):
    bags, features = (
        torchs_bags(mode.replace("weighted", "sum"), closed),
        {x: FEATURES[x] for x in order},
    )
    ours = Many.from_embedding_bags(bags, features=features)
    torch.manual_seed(seed)
    ids, offsets = draw(features, batch, closed)
    weights = {x: torch.rand(ids[x].shape).double() for x in order[:3] if mode == "weighted"}
    expected = {x: bags[features[x]](ids[x], offsets.get(x), weights.get(x)) for x in order}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(devices, "_cpu_route", route)
        got = ours(dict(sorted(ids.items())), offsets, weights)
        for results in (got, expected):
            sum(x.sin().sum() for x in results.values()).backward()
    assert list(got) == order
    lt.assert_close((got, nn.to_torch(ours)(ids, offsets, weights)), (expected, expected))
    for parameter in ours.parameters():
        parameter.data = parameter.grad
    lt.assert_close([ours.table(x) for x in SHAPES], [x.weight.grad for x in bags.values()])


def test_positions_jagged_tensors_and_every_way_out():
    bags = torchs_bags(closed=["item"])
    ours, ids = Many.from_embedding_bags(bags, features=FEATURES), torch.randint(3, (5, 6, 2))
    expected = {x: bags[FEATURES[x]](own) for x, own in zip(FEATURES, ids, strict=True)}
    joined, named = torch.cat(list(expected.values()), 1), dict(zip(FEATURES, ids, strict=True))
    lt.assert_close([ours(ids), torch.jit.script(nn.to_torch(ours))(ids)], [joined] * 2)
    jagged = torch.nested.nested_tensor(list(ids[0]), layout=torch.jagged)
    lt.assert_close(ours(named | {"seller": jagged}), expected)
    for form in (
        torch.compile(copy.deepcopy(ours), backend="eager", fullgraph=True),
        torch.export.export(ours, ({x: y.clone() for x, y in named.items()},)).module(),
        torch.fx.symbolic_trace(ours),
    ):
        lt.assert_close(form(named), expected)


@pytest.mark.parametrize("route", ["cpu", "portable"])
def test_a_feature_never_reads_anothers_ids_or_rows(route, monkeypatch):
    monkeypatch.setattr(devices, "_cpu_route", route)
    ours = Many.from_embedding_bags(torchs_bags(closed=["item"]), features=FEATURES)
    good = dict.fromkeys(FEATURES, torch.zeros(2, 1).long())
    for name, ids, offsets, message in [
        ("seller", [0, 3], [0, 1], r"'seller', input\[1\] is 3.*\[0, 3\)"),
        ("friends", [0, 0], [1, 1], r"'friends', offsets\[0\] is 1"),
        ("user", [0, 0], [0, 3], r"'user', offsets\[1\] is 3"),
        ("seen", [0, 0], [0, 1, 1], "'seen', offsets ends at 1"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            ours(good | {name: torch.tensor(ids)}, {name: torch.tensor(offsets)})
    with pytest.raises(IndexError, match=r"input\[0, 0, 0\] is 4.* table shop"):
        ours(torch.full((5, 1, 1), 4))


def test_options_reach_the_lookups_and_come_back():
    ours, ids = Many([5, 3], [2, 1]), torch.ones(2, 1, 4).long()
    mean = ours(ids)
    ours.sparse, ours.mode, ours.check_indices = True, "sum", False
    lt.assert_close(ours(ids), 4 * mean)
    ours(ids).sum().backward()
    assert all(x.grad.is_sparse for x in ours.parameters())
    assert {(x.sparse, x.mode, x.check_indices) for x in ours.to_embedding_bags()} == {
        (True, "sum", False)
    }
    back = Many.from_embedding_bags(torchs_bags(closed=["item"])).to_embedding_bags()
    assert [x.include_last_offset for x in back] == [False, True, False]
    assert Many([2], 2, include_last_offset=True).to_embedding_bags()[0].include_last_offset


def test_bad_arguments():
    ours, ids = Many({"a": 5, "b": 3}, {"b": 1, "a": 2}), torch.zeros(2, 1).long()
    assert ours.embedding_dim == (2, 1)
    for message, call in {
        "names must be strings": lambda: Many({1: 5}, 2),
        r"embedding_dim has \['b'\]": lambda: Many({"a": 5}, {"b": 2}),
        r"features\['x'\] is 'c'": lambda: Many({"a": 5}, 2, features={"x": "c"}),
        r"leaves out the tables \['1'\]": lambda: Many([5, 5], 2, features={"x": 0}),
        "must be a dict from names": lambda: Many([5], 2, features=["x"]),
        r"input lacks \['b'\]": lambda: ours({"a": ids}),
        r"offsets has \['c'\]": lambda: ours({"a": ids, "b": ids}, {"c": ids}),
        "must be a dict, as input is": lambda: ours({"a": ids, "b": ids}, ids),
        r"input\['b'\] has 1 bags": lambda: ours({"a": ids, "b": ids[:1]}),
        r"input\['b'\] has shape \(2,\)": lambda: ours({"a": ids, "b": ids[:, 0]}),
        "the tables are": lambda: ours.table("c"),
        "mode is 'median'": lambda: setattr(ours, "mode", "median"),
    }.items():
        with pytest.raises((TypeError, ValueError), match=message):
            call()


@settings(max_examples=25)
@given(st.lists(st.tuples(st.integers(1, 3), st.integers(1, 2), st.booleans()), max_size=3))
def test_a_planned_stacking_follows_each_calls_shapes_and_dtypes(calls):
    bags = torchs_bags()
    ours = Many.from_embedding_bags(bags, features=FEATURES)
    for batch, length, is_narrow in calls:
        ids = torch.stack([torch.randint(SHAPES[x][0], (batch, length)) for x in FEATURES.values()])
        expected = torch.cat([bags[x](y) for x, y in zip(FEATURES.values(), ids, strict=True)], 1)
        ids, offsets = ids.int() if is_narrow else ids, torch.arange(5 * batch + 1) * length
        strided = ids.repeat_interleave(2, 2)[..., ::2]
        for given_ in ((ids,), (ids.view(-1), offsets), (strided,), (ids.view(-1), offsets.int())):
            lt.assert_close(ours(*given_), expected)


def test_a_planned_stacking_leaves_bad_input_to_the_checks(monkeypatch):
    ours, ids, offsets = Many([5, 3], 2), torch.tensor([4, 4, 2, 2]), torch.arange(5)
    with monkeypatch.context() as patch:
        patch.setattr("leantensor.torch.nn._arrangement.STACK_IDS", None)  # it is not needed
        assert torch.equal(ours(ids, offsets), ours(ids.view(2, 2, 1)))
    freed = ids.clone()
    freed.untyped_storage().resize_(0)
    for message, call in {
        r"input\[2\] is 4": lambda: ours(ids.flip(0), offsets),
        r"offsets\[0\] is 1": lambda: ours(ids, offsets.clamp(min=1)),
        r"offsets\[3\] is 6": lambda: ours(ids, offsets * 2),
        "offsets has 4 entries": lambda: ours(ids, offsets[:4]),
        r"must be \(2, batch": lambda: ours(ids.view(4, 1, 1)),
        "storage": lambda: ours(freed, offsets),
    }.items():
        with pytest.raises(RuntimeError, match=message):
            call()
