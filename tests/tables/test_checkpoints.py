import copy
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load, load_file, save

import leantensor as lt
from leantensor.torch import nn, optim

FORMATS = Path(__file__).parents[1] / "data" / "formats"
Many = nn.EmbeddingBagCollection
SIZES, WIDTHS = {"user": 3, "item": 2, "shop": 4}, [2, 1, 2]
TABLES = {
    name: torch.arange(rows * width).view(rows, width) + 100.0 * number
    for number, ((name, rows), width) in enumerate(zip(SIZES.items(), WIDTHS, strict=True))
}
OTHERS = [
    (([100, 20], 4), ([20, 100], 4)),
    (([100, 20], 4), ([120], 4)),
    (({"a": 5, "b": 5}, 4), ({"b": 5, "a": 5}, 4)),
    (([5, 5, 5], [4, 2, 4]), ([5, 5, 5], [4, 4, 2])),
]


def tables_of(collection):
    return {name: collection.table(number) for number, name in enumerate(SIZES)}


def trained(collection, **options):
    optimiser = optim.Adam(collection.parameters(), **options)
    collection(torch.ones(len(collection.num_embeddings), 2, 1).long()).sum().backward()
    optimiser.step()
    return optimiser


@pytest.mark.parametrize(("saved", "other"), OTHERS)
@pytest.mark.parametrize("strict", [True, False])
def test_other_tables_are_refused_and_nothing_changes(saved, other, strict):
    source, target = (torch.nn.Sequential(Many(*x)) for x in (saved, other))
    before = copy.deepcopy(target.state_dict())
    with pytest.raises(RuntimeError, match=r"is of the tables .*would be mixed"):
        target.load_state_dict(load(save(source.state_dict())), strict)
    lt.assert_close(target.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(("saved", "other"), OTHERS[:3])
def test_the_optimiser_state_of_other_tables_is_refused(saved, other):
    state = trained(Many(*saved)).state_dict()
    target, alike = Many(*other), Many(*saved)
    for optimiser in (x := optim.Adam(target.parameters()), copy.deepcopy(x)):
        with pytest.raises(ValueError, match=r"saved state of parameter 0 .* is of the tables"):
            optimiser.load_state_dict(state)
        assert not optimiser.state
    optim.Adam(alike.parameters()).load_state_dict(state)
    del state["param_groups"][0]["table_layouts"]  # as 0.1.0 saved it
    (optimiser := optim.Adam(alike.parameters())).load_state_dict(state)
    assert optimiser.state_dict()["param_groups"][0]["table_layouts"]


@pytest.mark.parametrize("sizes", [SIZES, list(SIZES.values())])
@pytest.mark.parametrize("sample", ["collection-0", "collection-1"])
def test_stored_checkpoints_load(sample, sizes):
    ours = Many(sizes, WIDTHS)
    assert ours.load_state_dict(load_file(FORMATS / f"{sample}.safetensors")) == ([], [])
    lt.assert_close(tables_of(ours), TABLES)


def test_format_1_is_still_written_and_later_ones_are_refused():
    saved, ours = load_file(FORMATS / "collection-1.safetensors"), Many(SIZES, WIDTHS)
    assert torch.equal(ours.state_dict()["_extra_state"], saved["_extra_state"])
    for text, message in ((b'{"format":2}', "format 2.*upgrade"), (b"{", "damaged")):
        with pytest.raises(RuntimeError, match=message):
            ours.load_state_dict(saved | {"_extra_state": torch.tensor(list(text))})


def test_what_the_first_release_pickled_works():
    """A collection after a step, its optimiser, its other forms, and functions that have moved."""
    old = torch.load(FORMATS / "pickled-modules-0.pt", weights_only=False)
    many, ids = old["many"], old["ids"]
    for form in (many, old["plain"], torch.jit.script(old["plain"]), old["traced"]):
        lt.assert_close(form(ids), old["pooled"])
        lt.assert_close(form(ids.view(-1), torch.arange(7) * 2), old["pooled"])
    many(ids).sum().backward()
    old["optimiser"].step()
    assert [x["step"] for x in old["optimiser"].state.values()] == [2, 2]
    moved = [lt.masked.softmax, lt.optim.clip_grad_norm, optim.clip_grad_norm_, nn.to_torch]
    assert old["functions"] == moved


def test_an_average_of_checkpoints_loads():
    states = [Many(SIZES, WIDTHS).state_dict() for _ in range(7)]
    mean = {key: sum(x[key] / 7 for x in states) for key in states[0]}
    (ours := Many(SIZES, WIDTHS)).load_state_dict(mean)
    assert torch.equal(ours.stacks[0].weight, mean["stacks.0.weight"])


@pytest.mark.parametrize("key", ["{name}", "{number}", "embedding_bags.{name}", "bags.{number}"])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_separate_tables_load(key, device):
    model = torch.nn.ModuleDict({"many": Many(SIZES, WIDTHS, device=device)})
    saved = {
        f"many.{key.format(name=name, number=number)}.weight": TABLES[name]
        for number, name in enumerate(TABLES)
    }
    assert model.load_state_dict(saved, assign=device == "meta") == ([], [])
    lt.assert_close(tables_of(model.many), TABLES)
    assert all(x.requires_grad for x in model.parameters())


def test_some_separate_tables_or_wrong_ones():
    ours = Many(SIZES, WIDTHS)
    before = {name: x.clone() for name, x in tables_of(ours).items()}
    saved = {f"{name}.weight": x for name, x in TABLES.items()}
    with pytest.raises(RuntimeError, match=r"shop.weight has shape \(3, 2\)"):
        ours.load_state_dict(saved | {"shop.weight": TABLES["user"]})
    lt.assert_close(tables_of(ours), before)
    saved["other.weight"] = saved.pop("user.weight")
    assert ours.load_state_dict(saved, strict=False) == (["user.weight"], ["other.weight"])
    lt.assert_close(tables_of(ours), TABLES | {"user": before["user"]})


def test_optimiser_format_2_is_read_and_still_written():
    saved, ours = json.loads((FORMATS / "optimiser-2.json").read_text()), Many(SIZES, 1).bfloat16()
    optimiser = optim.Adagrad(ours.parameters())
    optimiser.load_state_dict(saved)
    assert json.loads(json.dumps(optimiser.state_dict(), default=torch.Tensor.tolist)) == saved
    with pytest.raises(ValueError, match="saved with table_options"):
        optim.Adagrad([torch.ones(9, 1)]).load_state_dict(saved)
