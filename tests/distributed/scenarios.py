"""What each of two ranks runs. Both build the whole batch, and check their share against it."""

import contextlib
import copy
import functools
import tracemalloc
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import leantensor as lt
from leantensor.torch import nn, optim
from leantensor.torch.distributed import register_sparse_hook
from tests.distributed.ranks import TIMEOUT


@contextlib.contextmanager
def traffic():
    """The name and the bytes sent of each collective called from Python."""
    calls = []

    def spy(name, position):
        real = getattr(dist, name)

        def call(*arguments, **options):
            sent = arguments[position]
            assert not sent.is_sparse
            calls.append((name, sent.nbytes))
            return real(*arguments, **options)

        return mock.patch.object(dist, name, call)

    with spy("all_gather", 1), spy("all_reduce", 0):
        yield calls


def assert_same_on_both(value):
    both = [None, None]
    dist.all_gather_object(both, value.tolist() if torch.is_tensor(value) else value)
    assert both[0] == both[1]


def share(rank, split):
    return slice(split, None) if rank else slice(split)


def parallel(module, **options):
    return register_sparse_hook(DistributedDataParallel(module, **options))


def group_of_one(rank):
    return [dist.new_group([each], timeout=TIMEOUT) for each in range(2)][rank]


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(50, 4, sparse=True)
        self.tags = nn.EmbeddingBag(30, 4, sparse=True)
        self.norm = torch.nn.BatchNorm1d(4)
        self.pool = nn.MaskedAvgPool1d()
        self.head = torch.nn.Linear(4, 1)

    def forward(self, words, tags, lengths):
        steps = self.norm(self.words(words).transpose(1, 2), lengths=lengths).tanh()
        return self.head(self.pool(steps, lengths=lengths) + self.tags(tags)).square().sum()


def training(rank, optimiser, options, passes=1, **ddp_options):
    torch.manual_seed(0)
    whole = nn.convert_batch_norm(Model().double())
    own = nn.convert_batch_norm(copy.deepcopy(whole), sync=True)
    model = parallel(own, **ddp_options)
    optimisers = [
        getattr(optim, optimiser)(each.parameters(), lr=0.05, **options) for each in (whole, own)
    ]
    for split, masked in [(2, 0), (0, 0), (6, 0), (3, 3), (4, 0)]:
        for remaining in reversed(range(passes)):
            batch = torch.randint(50, (6, 5)), torch.randint(30, (6, 3)), torch.randint(1, 6, (6,))
            batch[2][:masked] = 0
            (whole(*batch) / 2).backward()
            with model.no_sync() if remaining else contextlib.nullcontext():
                model(*(x[share(rank, split)] for x in batch)).backward()
        for name in ("words", "tags"):
            got, expected = (getattr(each, name).weight.grad for each in (own, whole))
            assert got.is_sparse
            assert got.is_coalesced()
            assert_close(got.indices(), expected.coalesce().indices())
        for got, expected in zip(own.parameters(), whole.parameters(), strict=True):
            assert_close(got.grad.to_dense(), expected.grad.to_dense())
        for each, module in zip(optimisers, (whole, own), strict=True):
            optim.clip_grad_norm_(module.parameters(), 1.0)
            each.step()
            each.zero_grad()
        assert_close(own.state_dict(), whole.state_dict())
        assert_same_on_both({name: x.tolist() for name, x in own.state_dict().items()})


def bytes_follow_rows(rank):
    for table in (nn.Embedding, torch.nn.Embedding):  # torch's gradient repeats rows
        for size in (100, 100_000):
            model = parallel(table(size, 8, sparse=True))
            for touched in (3, 40, 0):
                model.zero_grad()
                with traffic() as calls:
                    model(torch.arange(touched // (rank + 1)).repeat(5)).sum().backward()
                assert sum(sent for _, sent in calls) == 8 + touched * (8 + 8 * 4)
                assert {name for name, _ in calls} == {"all_gather"}
                assert model.module.weight.grad.indices().tolist() == [list(range(touched))]


def half_rows(rank, dtype):
    torch.manual_seed(0)
    grads = torch.randn(2, 3, 4).to(dtype)
    grads[:, 0] = 60_000  # their sum is beyond float16
    model = parallel(nn.Embedding(9, 4, sparse=True, dtype=dtype))
    model(torch.tensor([1, 4, 7])).backward(grads[rank])
    assert torch.equal(model.module.weight.grad.values(), grads.float().mean(0).to(dtype))


def other_groups(rank):
    group = group_of_one(rank)
    layers = torch.nn.Sequential(
        nn.Embedding(9, 4, sparse=True), nn.MaskedBatchNorm1d(4, sync=True, process_group=group)
    )
    alone, ids = copy.deepcopy(layers[0]), torch.arange(3) + rank
    model = parallel(layers, process_group=group)
    model(ids).tanh().sum().backward()
    reference = torch.nn.Sequential(alone, torch.nn.BatchNorm1d(4))
    reference(ids).tanh().sum().backward()
    for got, expected in zip(layers.parameters(), reference.parameters(), strict=True):
        assert_close(got.grad.to_dense(), expected.grad.to_dense())

    both = dist.new_group([0, 1], timeout=TIMEOUT)
    with mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gather:
        batch_norm(rank, process_group=both)
    assert gather.call_args.kwargs["group"] is both

    first = dist.new_group([0], timeout=TIMEOUT)
    if rank:
        with pytest.raises(ValueError, match="process_group lacks rank 1"):
            nn.MaskedBatchNorm1d(4, sync=True, process_group=first)(torch.ones(2, 4))


def batch_norm(
    rank, shape=(6, 3, 5), split=2, masked=0, has_mask=True, needs_gradient=(0, 1), offset=0,
    dtype=torch.float64, compiled=False, process_group=None, **options,
):  # fmt: skip
    torch.manual_seed(0)
    kind = getattr(nn, f"MaskedBatchNorm{max(len(shape) - 2, 1)}d")
    options["dtype"] = torch.promote_types(dtype, torch.float32)
    whole = kind(3, **options)
    own = kind(3, **options, sync=True, process_group=process_group)
    for parameter in whole.parameters():
        torch.nn.init.normal_(parameter)
    own.load_state_dict(whole.state_dict())
    run = torch.compile(own, backend="aot_eager") if compiled else own
    part = share(rank, split)
    close = functools.partial(assert_close, **({"rtol": 1e-5, "atol": 1e-5} if offset else {}))
    for _ in range(2):
        x, grad = torch.randn(2, *shape, dtype=torch.float64).to(dtype)
        mask = torch.rand(shape[0], *shape[2:]) < (0.7 if has_mask else 2)
        mask[:masked] = False
        x, grad = (each.where(mask[:, None], torch.nan) for each in (x + offset, grad))
        expected = whole(x.requires_grad_(), mask)
        expected.backward(grad)
        own_x = x.detach()[part].requires_grad_(rank in needs_gradient)
        with traffic() as calls:
            got = run(own_x, mask[part] if has_mask else None)
            got.backward(grad[part])
        assert_same_on_both(calls)
        assert len(calls) == (2 if needs_gradient else 1)
        close(got, expected[part])
        if rank in needs_gradient:
            close(own_x.grad, x.grad[part])
        close(own.state_dict(), whole.state_dict())
    for parameter, expected in zip(own.parameters(), whole.parameters(), strict=True):
        dist.all_reduce(parameter.grad)
        close(parameter.grad, expected.grad)


def batch_norm_memory(rank):
    norm = nn.MaskedBatchNorm1d(16, sync=True)
    x, grad = torch.randn(32, 16, 4096, requires_grad=True), torch.randn(32, 16, 4096)
    mask = torch.rand(32, 4096) < 0.7
    torch.autograd.grad(norm(x, mask), x, grad)  # compiles
    with torch.profiler.profile(profile_memory=True) as profile:
        tracemalloc.start()  # sees NumPy's allocations; the profiler sees torch's
        out = norm(x, mask)
        torch.autograd.grad(out, x, grad)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    by_torch = sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())
    assert peak + by_torch < 2.2 * x.nbytes  # the result and the gradient


def evaluation_is_silent(rank):
    with traffic() as calls:
        for tracked in (True, False):
            norm = nn.MaskedBatchNorm1d(3, track_running_stats=tracked, sync=True).eval()
            x = torch.randn(2, 3, 4, requires_grad=True)
            (norm(x) + norm(x, lengths=[1, 4])).sum().backward()
    assert calls == []


def collection(rank):
    torch.manual_seed(0)
    whole = nn.EmbeddingBagCollection([7, 9, 5], [4, 2, 4], sparse=True, dtype=torch.float64)
    own, ids = parallel(copy.deepcopy(whole)), torch.randint(5, (3, 6, 2))
    whole(ids).square().mean().backward()
    own(ids[:, share(rank, 3)]).square().mean().backward()
    for ours, theirs in zip(own.parameters(), whole.parameters(), strict=True):
        assert ours.grad.is_sparse
        assert_close(ours.grad.to_dense(), theirs.grad.to_dense())


class ManyTables(Model):
    def __init__(self):
        super().__init__()
        self.many = nn.EmbeddingBagCollection([50, 51], [3, 2], sparse=True)

    def forward(self, words, tags, lengths):
        return (
            super().forward(words, tags, lengths) + self.many(words.expand(2, -1, -1)).sin().sum()
        )


def fully_sharded(rank, optimiser):
    """Sizes do not divide by two, and one rank's part of the head is empty."""
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    whole = nn.convert_batch_norm(ManyTables().double())
    own = nn.convert_batch_norm(copy.deepcopy(whole), sync=True)
    for module in (own.words, own.many, own):
        fully_shard(module, mesh=dist.init_device_mesh("cpu", (2,)))
    options = {"lr": 0.05, "weight_decay": 0.1} | ({"momentum": 0.9} if optimiser == "SGD" else {})
    make = functools.partial(getattr(optim, optimiser), **options)
    ours, theirs = make(own.parameters()), make(whole.parameters())
    for _ in range(3):
        batch = torch.randint(50, (6, 5)), torch.randint(30, (6, 2)), torch.randint(1, 6, (6,))
        (whole(*batch) / 2).backward()
        own(*(x[share(rank, 3)] for x in batch)).backward()
        norms = [optim.clip_grad_norm_(model.parameters(), 5) for model in (own, whole)]
        assert_close(norms[0].full_tensor(), norms[1])
        for model, each in ((own, ours), (whole, theirs)):
            optim.clip_grad_value_(model.parameters(), 1)
            each.step()
            each.zero_grad()
        saved, ours = ours.state_dict(), make(own.parameters())
        ours.load_state_dict(saved)
    for sharded, plain in zip(own.parameters(), whole.parameters(), strict=True):
        assert_close(sharded.full_tensor(), plain)
        for key in sorted(ours.state[sharded].keys() - {"step"}):  # one order on both ranks
            assert_close(ours.state[sharded][key].full_tensor(), theirs.state[plain][key])
    with pytest.raises(TypeError, match=r"is a DTensor.*full_tensor"):
        lt.compare(own.head.weight, own.head.weight)
