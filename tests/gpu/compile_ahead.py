"""Compile, for a GPU that need not be here, what the real dispatch code would launch.

Prints the PTX or assembly facts of each launch as JSON. It needs a process of its own, because
nothing compiles while Triton's interpreter is on.
"""

import json
import re
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

import leantensor as lt
from leantensor.dispatch import devices
from leantensor.torch import optim

TARGETS = {"sm_80": ("cuda", 80, 32), "sm_90": ("cuda", 90, 32), "gfx942": ("hip", "gfx942", 64)}
launches = []


class AbsentGpu:
    def get_current_target(self):
        return GPUTarget(*TARGETS[sys.argv[1]])

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_only(kernel, grid):
    def record(*arguments, **constants):
        assembly = kernel.warmup(*arguments, grid=grid, **constants).asm
        text = assembly.get("ptx") or assembly["amdgcn"]
        wide = re.findall(r"ld\.global\S*\.(?:v4\.[bf]32|v2\.[bf]64)|_load_dwordx4", text)
        atomics = re.findall(r"\b(?:atom|red)\.|_atomic_", text)
        launches.append([label, kernel.fn.__name__, len(wide), len(atomics)])

    return record


triton.runtime.driver.set_active(AbsentGpu())
triton.JITFunction.__getitem__ = compile_only
devices._cpu_route = "gpu"

ids = torch.zeros(64, 32, dtype=torch.int64)
for dtype, width in ((torch.float32, 128), (torch.bfloat16, 128), (torch.float32, 300)):
    label = f"sum {dtype} {width}"
    lt.embedding_bag(ids, torch.ones(9, width, dtype=dtype), mode="sum")

label = "others"
table, weights = torch.ones(9, 16, requires_grad=True), torch.ones(2, 32, requires_grad=True)
lt.embedding_bag(ids[:2], table, mode="sqrt_n", per_sample_weights=weights).sum().backward()
lt.embedding_bag(ids[:2], table, mode="max").sum().backward()
lt.segment_min(ids, ids[:, 0], 1)
for make, gradient in ((optim.Adam, table.grad), (optim.RowwiseAdagrad, table.grad.to_sparse(1))):
    table.grad = gradient
    make([table], weight_decay=0.1).step()
optim.Adam([table], lazy=True).step()
for dtype in (torch.bfloat16, torch.float64):
    x, mask = torch.ones(4, 64, 128, dtype=dtype, requires_grad=True), torch.ones(4, 64, 1) > 0
    lt.masked.softmax(x, mask, 1).sum().backward()
lt.masked.batch_norm(x.float(), mask, None, None, axis=2, training=True).sum().backward()
lt.compare(x, x.mT.contiguous().mT)
lt.compare(ids, ids.to(torch.uint64), symmetric=True)
print(json.dumps(launches))
