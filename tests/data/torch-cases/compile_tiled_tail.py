"""Inductor's tiled reduction stores a whole vector in its last block, past the row and the buffer."""

import torch
from torch import nn
from torch.nn import functional as F

KIND = "compile"
REPORT = "pytorch/pytorch#196681"
GUILTY = "aten.pad.default, aten.matmul.default"
GUILTY_MODULE = "block.inner"


class Inner(nn.Module):
    def forward(self, x):
        g = F.gelu(x.contiguous(memory_format=torch.channels_last))  # guilty
        columns = F.pad(g.permute(3, 2, 1, 0), (0, 0, 0, 58), value=0.25)  # guilty
        rows = F.pad(g, (0, 0, 0, 0, 0, 58), value=0.25)  # guilty
        return (rows @ columns).squeeze(-1) / 8  # guilty


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(3, 8, 1)
        self.block = nn.ModuleDict({"inner": Inner()})
        self.last = nn.Linear(66, 3)

    def forward(self, x):
        return self.last(torch.sigmoid(self.block.inner(torch.tanh(self.first(x)))))


def build():
    torch.manual_seed(0)
    return Model().eval().requires_grad_(False), (torch.randn(1, 3, 66, 66),)
