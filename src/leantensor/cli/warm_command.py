"""`warm`: fill the kernel cache, by making the calls that most programs make."""

import importlib.util
import itertools
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np

import leantensor as lt
from leantensor.arrays.dtypes import named_dtype
from leantensor.cli.demo_model import build_encoder
from leantensor.cli.terminal import say
from leantensor.comparison.dense import MOST_UNCOMPILED
from leantensor.kernels.cpu.base import cache, patience
from leantensor.kernels.cpu.base.host import host
from leantensor.kernels.cpu.base.launch import events
from leantensor.program.plain_text import count_of

_COMPARED = ("float16", "bfloat16", "float32", "float64", "int32", "int64", "bool")
_WIDTHS = (16, 32, 64, 128, 256)  # the last stands for all wider rows
_FEW_BAGS, _MANY_BAGS = 4, 2**14  # for one thread, and for several
_LONG = 512


def warm_cache() -> None:
    folder = cache.folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise OSError(
            f"the kernel cache {folder} cannot be written ({error.strerror}); "
            "set LEANTENSOR_CACHE_DIR to a folder that can"
        ) from None
    jobs: dict[str, Callable[[], None]] = {"comparisons": _compare, "the audit": _audit}
    jobs["segments and optimisers"] = _reduce_and_update
    if importlib.util.find_spec("torch"):
        jobs["training under PyTorch"] = _train
    for name, job in jobs.items():
        before = _compiled()
        job()
        say(f"{name}: compiled {count_of(_compiled() - before, 'kernel')}")
    say(("warm: ", "green"), f"{folder}, for the processor {host().cpu}")


def _compiled() -> int:
    return sum(count for (_, event), count in events.items() if event == "compiled")


def _until_specialised() -> range:
    return range(patience.CALLS + 2)


def _compare() -> None:
    for name in _COMPARED:
        values = np.ones(MOST_UNCOMPILED + 1, named_dtype(name))
        lt.assert_close(values, values)
        lt.compare(values, values)


def _audit() -> None:
    lt.audit(build_encoder(faulty=True), original=build_encoder(faulty=False), backend="numpy")
    ids = np.arange(8 * _LONG).reshape(8, _LONG) % 100  # for the kernels of large tensors
    lt.audit(build_encoder(faulty=False), {"input_ids": ids}, backend="numpy")


def _reduce_and_update() -> None:
    ids = np.arange(2 * _FEW_BAGS).reshape(_FEW_BAGS, 2)
    for width, mode in itertools.product(_WIDTHS, ("sum", "mean")):
        table = np.ones((ids.size, width), np.float32)
        for _ in _until_specialised():
            lt.embedding_bag(ids, table, mode=mode)
            getattr(lt, f"segment_{mode}")(table, ids.ravel())
    for name in ("SGD", "Adagrad", "Adam", "AdamW", "RMSprop", "RowwiseAdagrad"):
        getattr(lt.optim, name)([table], lr=0.1).step([np.ones_like(table)])


def _train() -> None:
    import torch

    from leantensor.torch import nn, optim

    makers: list[Callable[..., Any]] = [nn.Embedding, nn.EmbeddingBag]
    makers.append(lambda *sizes, sparse: nn.EmbeddingBag(*sizes, mode="sum", sparse=sparse))
    for width, make, sparse in itertools.product(_WIDTHS, makers, (False, True)):
        table, head = make(1000, width, sparse=sparse), torch.nn.Linear(width, 1)
        optimiser = optim.AdamW([*table.parameters(), *head.parameters()], lazy=sparse)
        for bags in [_FEW_BAGS for _ in _until_specialised()] + [_MANY_BAGS]:
            optimiser.zero_grad()
            losses = head(table(torch.randint(1000, (bags, 5))))
            lt.masked.mean(losses, torch.ones_like(losses, dtype=torch.bool)).backward()
            optimiser.step()
    scores = torch.ones(4, 32, requires_grad=True)
    for mask in (scores > 0, (scores > 0).long()):  # Tokenizers give integers.
        for function in (lt.masked.sum, lt.masked.mean, lt.masked.softmax):
            function(scores, mask, axis=-1).square().sum().backward()
        lt.masked.mean(scores[:, :1] * 1, mask[:, :1].contiguous()).backward()
