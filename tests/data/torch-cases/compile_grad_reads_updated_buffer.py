"""The backward pass recomputes a scale from a buffer that the forward pass has since updated."""

import torch
from torch import nn

KIND = "compile"
REPORT = "pytorch/pytorch#197039"
GUILTY = "aten.mul.Tensor, aten.mul_.Tensor"
GUILTY_MODULE = "block.inner"
BACKWARD = True


class Inner(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.rand(8) + 0.5)

    def forward(self, x):
        y = x * (self.level * 2 + 1)  # guilty
        with torch.no_grad():
            self.level.mul_(0.5).add_(x.abs().mean(0))  # guilty
        return y


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(8, 8)
        self.block = nn.ModuleDict({"inner": Inner()})
        self.last = nn.Linear(8, 3)

    def forward(self, x):
        return self.last(torch.sigmoid(self.block.inner(torch.tanh(self.first(x)))))


def build():
    torch.manual_seed(0)
    return Model().train(), (torch.randn(6, 8),)
