"""One use of each part, held to NumPy or PyTorch. `make check-oldest` runs this too."""

import importlib.util
import pkgutil
import re
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch

import leantensor as lt
import leantensor.torch.nn
import leantensor.torch.optim
from leantensor.kernels.cpu.addresses import tensor_reader
from tests.graph.building import RUNTIMES, dense_layer

ROOT = Path(__file__).parents[1]
TABLE = np.random.default_rng(0).standard_normal((6, 2, 5), np.float32)


def test_the_oldest_pins_are_the_lower_bounds():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [x for each in project["optional-dependencies"].values() for x in each]
    bounds = dict(re.findall(r"(\w+)>=([\d.]+)", " ".join(project["dependencies"] + extras)))
    for name, pin in re.findall(r"(\w+)==([\d.]+)", (ROOT / ".ci/oldest.txt").read_text()):
        assert f"{pin}.".startswith(f"{bounds[name]}."), name


def test_every_module_imports():
    optional = re.compile(r"leantensor\.(keras|__main__|.*jax|.*xla)")
    if not importlib.util.find_spec("triton"):  # which is only for Linux
        optional = re.compile(rf"{optional.pattern}|leantensor\.kernels\.gpu")
    if not importlib.util.find_spec("gguf"):
        optional = re.compile(rf"{optional.pattern}|leantensor\.\w+\.gguf\b")
    for module in pkgutil.walk_packages(lt.__path__, "leantensor.", onerror=lambda _: None):
        if not optional.match(module.name):
            assert importlib.import_module(module.name).__name__ == module.name


@pytest.mark.parametrize("table", [TABLE, TABLE[:, :, ::2], TABLE.transpose(0, 2, 1)])
def test_segments_and_comparisons(table):
    sums = lt.segment_sum(table, np.int64([0, 0, 1, 1, 2, 2]))
    np.testing.assert_array_equal(sums, table[::2] + table[1::2])
    with pytest.raises(AssertionError):
        lt.assert_close(sums, table[::2])


def test_a_training_step_under_torch():
    theirs = torch.nn.EmbeddingBag(6, 4, mode="mean")
    ours = lt.torch.nn.EmbeddingBag(6, 4, mode="mean")
    ours.load_state_dict(theirs.state_dict())
    for bag, optim in ((theirs, torch.optim), (ours, lt.torch.optim)):
        bag(torch.tensor([[0, 5], [5, 2]])).square().sum().backward()
        optim.Adam(bag.parameters(), lr=0.1).step()
    torch.testing.assert_close(ours.weight, theirs.weight)


def test_sparse_steps_that_follow_a_plan():
    theirs = torch.nn.EmbeddingBag(6, 4, mode="sum", sparse=True)
    ours = lt.torch.nn.EmbeddingBag(6, 4, mode="sum", sparse=True)
    ours.load_state_dict(theirs.state_dict())
    for bag, optim in ((theirs, torch.optim), (ours, lt.torch.optim)):
        optimiser = optim.SGD(bag.parameters(), lr=0.1)
        for ids in torch.tensor([[[0, 5], [5, 2]], [[1, 1], [1, 3]], [[4, 3], [2, 1]]]):
            optimiser.zero_grad()
            bag(ids).square().sum().backward()
            optimiser.step()
    torch.testing.assert_close(ours.weight, theirs.weight)
    assert tensor_reader() is not None


def test_compiled_code_keeps_our_operators():
    def pooled(x, ids):
        return lt.masked.mean(lt.segment_sum(x, ids, 2), ids[:2, None] == 0, axis=0)

    compiled, x = torch.compile(pooled, fullgraph=True, backend="aot_eager"), torch.ones(3, 4)
    assert compiled(x, torch.tensor([0, 0, 1])).tolist() == [1.5] * 4
    with pytest.raises(ValueError, match=r"segment_ids\[2\] is 2"):
        compiled(x, torch.tensor([0, 0, 2]))


def test_a_training_step_under_numpy():
    table = TABLE.copy()
    lt.optim.SGD([table], lr=0.5).step([np.ones_like(table)])
    np.testing.assert_array_equal(table, TABLE - 0.5)


def test_a_masked_softmax_and_its_gradient_under_torch():
    x, mask = torch.tensor(TABLE, requires_grad=True), torch.tensor([1, 0, 1, 1, 0]).bool()
    ours = lt.masked.softmax(x, mask.expand_as(x), axis=-1)
    theirs = x.masked_fill(~mask, -torch.inf).softmax(-1)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in (ours, theirs)))


@pytest.mark.parametrize("backend", RUNTIMES)
def test_an_audit(backend):
    assert lt.audit(dense_layer(256), backend=backend).verdict == "clean"
