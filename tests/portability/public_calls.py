"""Uses of PyTorch's front end, for tests to run on another torch, or on one that lacks a name."""

import copy

import pytest
import torch
import torch.nn.functional as F

import leantensor as lt
from leantensor.kernels.cpu.base import patience
from leantensor.torch import audit_compile, audit_export, audit_modules, nn, optim

close = torch.testing.assert_close
WHILE_TRAINING = ["train", "transform", "compile_and_export"]
AUDITS = ["audit_a_compiled_module", "audit_a_port"]
IDS = torch.tensor([[0, 5], [5, 2]])


def train():
    """Enough steps to pass from the first calls' paths to the plans."""
    for sparse in (False, True):
        theirs = torch.nn.EmbeddingBag(6, 4, sparse=sparse)
        ours = nn.EmbeddingBag(6, 4, sparse=sparse)
        ours.load_state_dict(theirs.state_dict())
        for bag, make in ((theirs, torch.optim.SGD), (ours, optim.SGD)):
            optimiser, seen = make(bag.parameters(), lr=0.1), []
            for step in range(patience.CALLS + 3):
                optimiser.zero_grad()
                bag((IDS + step) % 6).square().sum().backward()
                optimiser.step()
            optimiser.register_step_post_hook(lambda *_, seen=seen: seen.append(True))
            optimiser.step()
            assert seen
        close(ours.weight, theirs.weight)
        lt.assert_close(ours.weight.bfloat16(), theirs.weight.bfloat16())
        with pytest.raises(IndexError):
            ours(IDS + 1)


def transform():
    table, mask = torch.randn(6, 4), torch.tensor([True, False])

    def ours(x):
        return lt.masked.sum(lt.embedding_bag(IDS, x).square(), mask[:, None])

    def theirs(x):
        return F.embedding(IDS, x).mean(1)[0].square().sum()

    def dual(function):
        with torch.autograd.forward_ad.dual_level():
            result = function(torch.autograd.forward_ad.make_dual(table, torch.ones(6, 4)))
            return torch.autograd.forward_ad.unpack_dual(result).tangent

    close(torch.func.grad(ours)(table), torch.func.grad(theirs)(table))
    close(torch.vmap(ours)(table.expand(2, 6, 4)), theirs(table).expand(2))
    close(dual(ours), dual(theirs))


def compile_and_export():
    model = torch.nn.Sequential(nn.EmbeddingBag(6, 4), torch.nn.ReLU())
    expected = F.embedding_bag(IDS, model[0].weight).relu()
    close(torch.compile(model, backend="aot_eager")(IDS), expected)
    close(torch.export.export(model, (IDS,)).module()(IDS), expected)


def _faulty(graph, inputs):
    for node in graph.graph.nodes:
        node.target = torch.cos if node.target is torch.sin else node.target
    graph.recompile()
    return graph


class Wave(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.bend = torch.nn.Linear(4, 4), torch.nn.Tanh()

    def forward(self, x):
        return self.bend(torch.sin(self.linear(x)))


def audit_a_compiled_module():
    x = (torch.randn(3, 4),)
    assert audit_compile(Wave(), x, backend="aot_eager", backward=True).verdict == "clean"
    (culprit,) = audit_compile(Wave(), x, backend=_faulty).culprits
    assert "sin" in repr(culprit)


def audit_a_port():
    x, original = (torch.randn(3, 4),), Wave()
    port = copy.deepcopy(original)
    assert audit_modules(port, original, x, backward=True).verdict == "clean"
    port.bend = torch.nn.Sigmoid()
    (culprit,) = audit_modules(port, original, x).culprits
    assert "bend" in repr(culprit)


def audit_an_export():
    assert audit_export(Wave().eval(), (torch.randn(3, 4),), backend="numpy").verdict == "clean"
