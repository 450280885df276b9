import copy
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import leantensor as lt
from leantensor.torch import optim
from tests.optim.cases import NAMES, assert_same, parameters_from, step

SAMPLE = Path(__file__).parents[1] / "data" / "formats" / "optimiser-1.json"
GRADIENTS = np.random.default_rng(0).normal(size=(3, 1, 3, 4))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("source", "target"), [(optim, torch.optim), (torch.optim, optim)])
def test_state_is_interchangeable_with_torchs(name, source, target, tmp_path):
    options = {"momentum": 0.9} if name in ("SGD", "RMSprop") else {}
    if source is torch.optim:
        options["foreach" if name == "RMSprop" else "fused"] = True
    original = parameters_from([np.ones((3, 4))])
    first = getattr(source, name)(original, lr=0.2, weight_decay=0.1, **options)
    step(first, GRADIENTS[0])
    torch.save(first.state_dict(), tmp_path / "state.pt")
    resumed = copy.deepcopy(original)
    second = getattr(target, name)(resumed)
    second.load_state_dict(torch.load(tmp_path / "state.pt", weights_only=True))
    for gradients in GRADIENTS[1:]:
        step(first, gradients)
        step(second, gradients)
    assert_same(resumed, original)


@pytest.mark.parametrize("name", ["Adam", "RowwiseAdagrad"])
def test_float32_state_of_half_parameters_survives_as_a_copy(name):
    (table,) = parameters_from([np.ones((3, 4))], torch.bfloat16)
    first, second = getattr(optim, name)([table]), getattr(optim, name)([table])
    step(first, GRADIENTS[0])
    expected = copy.deepcopy(first.state[table])
    second.load_state_dict(first.state_dict())
    step(first, GRADIENTS[1])
    torch.testing.assert_close(second.state[table], expected, rtol=0, atol=0)


def test_lazy_outlasts_a_state_that_does_not_mention_it():
    optimizer = optim.Adam(parameters := [torch.ones(4)], lazy=True)
    optimizer.load_state_dict(torch.optim.Adam(parameters).state_dict())
    assert optimizer.param_groups[0]["lazy"]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_go_on_alike(duplicate):
    for optimizer, advance in [
        (optim.Adam(parameters_from([np.ones((3, 4))])), step),
        (lt.optim.Adam([np.ones((3, 4))]), lambda x, grads: x.step(list(grads))),
    ]:
        advance(optimizer, GRADIENTS[0])
        pair = [optimizer, duplicate(optimizer)]
        for each in pair:
            advance(each, GRADIENTS[1])
        assert_same(*(each.param_groups[0]["params"] for each in pair), 0)


def test_format_1_is_read_and_still_written():
    saved = json.loads(SAMPLE.read_text())
    table, tensors = np.ones((3, 4)), parameters_from([np.ones((3, 4))])
    on_arrays, on_tensors = lt.optim.Adam([table]), optim.Adam(tensors)
    on_arrays.load_state_dict(saved)
    on_tensors.load_state_dict(saved)
    assert json.loads(json.dumps(on_arrays.state_dict(), default=np.ndarray.tolist)) == saved
    on_arrays.step([np.ones((3, 4))])
    step(on_tensors, [np.ones((3, 4))])
    assert_same([table, tensors[0]], [np.full((3, 4), 0.9)] * 2, 1e-7)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda x: x.update(leantensor_format=3), "format 3.*upgrade"),
        (lambda x: x["param_groups"][0]["params"].append(1), r"groups of \[2\]"),
        (lambda x: x["state"][0].update(exp_avg=[1.0]), r"'exp_avg' .* has shape \(1,\)"),
        (lambda x: x["state"][0].pop("exp_avg"), "this optimiser needs"),
    ],
)
def test_bad_state_is_refused_whole(spoil, message):
    saved = json.loads(SAMPLE.read_text())
    saved["state"] = {0: saved["state"]["0"]}
    spoil(saved)
    for optimizer in (lt.optim.Adam([np.ones((3, 4))]), optim.Adam([torch.ones(3, 4)])):
        before = optimizer.state_dict()
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict(saved)
        assert optimizer.state_dict() == before
