"""A handler written for torch's modules and optimisers catches our errors, as old ones do."""

import pickle

import pytest
import torch

from leantensor.torch import nn, optim

T = torch.tensor
IDS, OFFSETS = T([0, 1, 2, 3]), T([0, 2])


def bag(library, *arguments, **options):
    return library.EmbeddingBag(5, 3, **options)(*arguments)


def norm(library, name, sizes, x, **options):
    if library is torch.nn:
        return getattr(library, name)(*sizes, **options)(x)
    return getattr(library, f"Masked{name}")(*sizes, **options)(x, x[:, 0] == 1)


def stepped(library, change=lambda optimiser, parameter: None, **options):
    parameter = torch.nn.Parameter(torch.ones(3, 2))
    parameter.grad = torch.ones(3, 2)
    optimiser = library.Adam([parameter], **options)
    optimiser.step()
    change(optimiser, parameter)
    optimiser.step()


def loading(state):
    return lambda optimiser, _: optimiser.load_state_dict(optimiser.state_dict() | {"state": state})


def holding(data):
    return lambda _, parameter: setattr(parameter, "data", data)


MODULES = {
    "row id": (IndexError, lambda m: m.Embedding(5, 3)(T([5]))),
    "float row id": (TypeError, lambda m: m.Embedding(5, 3)(T([1.0]))),
    "id": (IndexError, lambda m: bag(m, T([[5]]))),
    "negative id": (IndexError, lambda m: bag(m, T([[-1]]), mode="max")),
    "id with max_norm": (IndexError, lambda m: bag(m, T([[5]]), max_norm=1.0)),
    "float id": (TypeError, lambda m: bag(m, IDS.float(), OFFSETS)),
    "no offsets": (ValueError, lambda m: bag(m, IDS)),
    "first offset": (ValueError, lambda m: bag(m, IDS, OFFSETS + 1)),
    "last offset": (ValueError, lambda m: bag(m, IDS, T([0, 9]))),
    "weights for max": (ValueError, lambda m: bag(m, IDS, OFFSETS, torch.ones(4), mode="max")),
    "weights' dtype": (TypeError, lambda m: bag(m, IDS, OFFSETS, IDS > 0, mode="sum")),
    "batch channels": (ValueError, lambda m: norm(m, "BatchNorm1d", [4], torch.ones(2, 6, 3))),
    "batch dtype": (TypeError, lambda m: norm(m, "BatchNorm1d", [4], torch.ones(2, 4, 3).long())),
    "group channels": (ValueError, lambda m: norm(m, "GroupNorm", [2, 4], torch.ones(2, 5, 3))),
    "item dtype": (TypeError, lambda m: norm(m, "InstanceNorm1d", [4], torch.ones(2, 4, 3).long())),
}
OPTIMISERS = {
    "two rates": (TypeError, lambda m: stepped(m, lr=torch.ones(2))),
    "two decays": (TypeError, lambda m: stepped(m, weight_decay=torch.ones(2))),
    "one beta": (TypeError, lambda m: stepped(m, betas=(0.5,))),
    "capturable": (ValueError, lambda m: stepped(m, capturable=True)),
    "no keys": (ValueError, lambda m: stepped(m, lambda x, _: x.load_state_dict({}))),
    "no moments": (ValueError, lambda m: stepped(m, loading({0: {"step": T(1.0)}}))),
    "resized": (ValueError, lambda m: stepped(m, holding(torch.ones(4, 2)))),
    "expanded": (ValueError, lambda m: stepped(m, holding(torch.ones(2).expand(3, 2)))),
}


@pytest.mark.parametrize("name", MODULES | OPTIMISERS)
def test_an_error_is_of_torchs_type_and_of_the_releases(name):
    released, call = (MODULES | OPTIMISERS)[name]
    theirs, ours = (torch.nn, nn) if name in MODULES else (torch.optim, optim)
    with pytest.raises(Exception, match=r".") as expected:
        call(theirs)
    with pytest.raises(expected.type) as raised:
        call(ours)
    for error in (raised.value, pickle.loads(pickle.dumps(raised.value))):
        assert isinstance(error, expected.type)
        assert isinstance(error, released)
        assert str(error) == raised.value.args[0]


def test_adagrad_shares_its_memory_before_and_after_a_step():
    found = []
    for library in (optim, torch.optim):
        parameters = [torch.nn.Parameter(torch.ones(3, 2)) for _ in range(2)]
        optimiser = library.Adagrad(parameters, initial_accumulator_value=0.5)
        for parameter in parameters:
            parameter.grad = torch.ones(3, 2)
            optimiser.step()
            optimiser.share_memory()
            assert all(optimiser.state[x]["sum"].is_shared() for x in parameters)
        found.append([parameters, [optimiser.state[x] for x in parameters]])
    torch.testing.assert_close(*found)
