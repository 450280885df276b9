"""Compile, for GPUs that need not be here, what the real dispatch code would launch.

Prints the facts of each launch as JSON. It needs a process of its own, because
nothing compiles while Triton's interpreter is on.
"""

import json
import re

import torch
import triton
from triton.backends.compiler import GPUTarget

import leantensor as lt
from leantensor.dispatch import devices
from leantensor.kernels import update_rules
from leantensor.kernels.gpu.update import prepare_update
from leantensor.torch import optim

TARGETS = {"sm_80": ("cuda", 80, 32), "sm_90": ("cuda", 90, 32), "gfx942": ("hip", "gfx942", 64)}
WIDE_LOAD = r"ld\.global\S*\.(?:v4\.[bf]32|v2\.[bf]64)|(?:global|buffer)_load_dwordx4"


class AbsentGpu:
    def __init__(self, name):
        self.name = name

    def get_current_target(self):
        return GPUTarget(*TARGETS[self.name])

    def get_current_device(self):
        return list(TARGETS).index(self.name)

    def get_current_stream(self, device):
        return 0


def compiled_launches(work):
    """The compiled kernel of each launch that `work` makes. None of them runs."""
    kernels = []
    triton.JITFunction.__getitem__ = lambda kernel, grid: (
        lambda *arguments, **constants: kernels.append(
            kernel.warmup(*arguments, grid=grid, **constants)
        )
    )
    work()
    return kernels


def facts(kernel):
    assembly = kernel.asm.get("ptx") or kernel.asm["amdgcn"]
    return {
        "kernel": kernel.name,
        "wide_loads": len(re.findall(WIDE_LOAD, assembly)),
        "atomics": re.findall(r"\b(?:atom|red)\.|_atomic_", assembly),
        "narrow_arithmetic": re.findall(
            r"arith\.(?:add|sub|mul)i [^:]*: (\S*i32>?) ", kernel.asm["ttir"]
        ),
        "thread_orders": re.findall(r"#ttg\.blocked<.*order = \[([\d, ]+)\]", kernel.asm["ttgir"]),
    }


def segment_sums():
    ids = torch.zeros(64, 32, dtype=torch.int64)
    for dtype, width in ((torch.float32, 128), (torch.bfloat16, 128), (torch.float32, 300)):
        lt.embedding_bag(ids, torch.ones(9, width, dtype=dtype), mode="sum")


def training():
    ids = torch.zeros(64, 32, dtype=torch.int64)
    table, weights = torch.ones(9, 16, requires_grad=True), torch.ones(2, 32, requires_grad=True)
    lt.embedding_bag(ids[:2], table, mode="sqrt_n", per_sample_weights=weights).sum().backward()
    lt.embedding_bag(ids[:2], table, mode="max").sum().backward()
    lt.segment_min(ids, ids[:, 0], 1)
    dense = table.grad
    for make, gradient in ((optim.Adam, dense), (optim.RowwiseAdagrad, dense.to_sparse(1))):
        table.grad = gradient
        make([table], weight_decay=0.1).step()
    optim.Adam([table], lazy=True).step()
    coefficients = update_rules.Coefficients(lr=torch.tensor(0.1))
    prepare_update(
        update_rules.SGD, coefficients, dense.double(), [], dense.double(), None, False
    )()


def rounding():
    for dtype, key in ((torch.bfloat16, 5), (torch.float16, torch.tensor(5))):
        table, coefficients = torch.ones(9, 16, dtype=dtype), update_rules.Coefficients(lr=0.1)
        prepare_update(update_rules.SGD, coefficients, table, [], table, None, False, key)()


def masked_rows():
    mask = torch.ones(4, 64, 1) > 0
    for dtype in (torch.bfloat16, torch.float64):
        x = torch.ones(4, 64, 128, dtype=dtype, requires_grad=True)
        lt.masked.softmax(x, mask, 1).sum().backward()
    lt.masked.apply(x.float(), mask)


def masked_others():
    x, mask = torch.ones(4, 256, 128, requires_grad=True), torch.ones(4, 256, 1) > 0
    lt.masked.batch_norm(x, mask, None, None, axis=2, training=True).sum().backward()
    lt.masked.apply(torch.ones(4, 256, 3), mask)
    lt.masked.sum(torch.ones(4, 256, 3), mask, 1)


def comparisons():
    x, ids = torch.ones(4, 64, 128, dtype=torch.float64), torch.zeros(64, dtype=torch.int64)
    lt.compare(x, x.mT.contiguous().mT)
    lt.compare(ids, ids.to(torch.uint64), symmetric=True)


def softmax_variants(shape_of, mask_shape_of, axis):
    """How many kernels lengths from 8 to 512 would compile."""
    keys = set()

    def every_length():
        for length in range(8, 513):
            mask = torch.empty(mask_shape_of(length), dtype=torch.bool)
            lt.masked.softmax(torch.empty(shape_of(length)), mask, axis)

    with triton.knobs.runtime.scope():
        # A hook that returns True stops the compilation.
        triton.knobs.runtime.jit_cache_hook = lambda key, **_: keys.add(key) or True
        compiled_launches(every_length)
    return len(keys)


devices._cpu_route = "gpu"
triton.runtime.driver.set_active(AbsentGpu("sm_90"))
report = {
    "softmax_variants": {
        "rows": softmax_variants(lambda n: (32, n), lambda n: (32, n), -1),
        "attention": softmax_variants(lambda n: (2, 2, n, n), lambda n: (2, 1, 1, n), -1),
        "pooling": softmax_variants(lambda n: (4, n, 64), lambda n: (4, n, 1), 1),
    }
}
for target in TARGETS:
    triton.runtime.driver.set_active(AbsentGpu(target))
    report[target] = {
        work.__name__: list(map(facts, compiled_launches(work)))
        for work in (segment_sums, training, rounding, masked_rows, masked_others, comparisons)
    }
print(json.dumps(report))
