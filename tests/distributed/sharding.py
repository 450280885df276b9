"""What each rank runs for `test_sharding`. Each also trains a whole model, on the joined batch."""

import copy
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel

from leantensor import assert_close
from leantensor.dispatch import devices
from leantensor.torch import nn, optim
from leantensor.torch.distributed import shard_tables

# Tables straddle the ranks' edges, and of three ranks one has no row of the narrow stack.
SIZES, WIDTHS = {"user": 11, "flag": 2, "item": 6}, [4, 3, 4]
FEATURES = {"seen": "item", "user": "user", "flag": "flag", "bought": "item"}


class Model(torch.nn.Module):
    def __init__(self, mode="sum", sparse=True, seed=0, sizes=SIZES):
        super().__init__()
        torch.manual_seed(seed)
        self.tables = nn.EmbeddingBagCollection(
            sizes, WIDTHS, features=FEATURES, mode=mode, sparse=sparse
        )
        self.head, self.gate = torch.nn.Linear(15, 1), torch.nn.Parameter(torch.ones(()))
        self.double()

    def forward(self, samples, weighted=False):
        ids = {x: torch.tensor([i for own in samples for i in own[x]]).long() for x in FEATURES}
        lengths = {x: torch.tensor([len(own[x]) for own in samples]).long() for x in FEATURES}
        offsets = {x: own.cumsum(0) - own for x, own in lengths.items()}
        weights = {"seen": ids["seen"] + self.gate, "user": ids["user"] + 1.0} if weighted else None
        pooled = self.tables(ids, offsets, weights)
        return (self.head(torch.cat(list(pooled.values()), 1)) * self.gate).sin().sum()


def batches(step):
    """One for each rank, of unequal sizes. The ranks take turns to have an empty one."""
    torch.manual_seed(step)

    def sample():
        lengths = torch.randint(5, (4,)).tolist()
        return {
            name: torch.randint(SIZES[table], (length,)).tolist()
            for (name, table), length in zip(FEATURES.items(), lengths, strict=True)
        }

    return [[sample() for _ in range((x + step) % 3 * 2)] for x in range(dist.get_world_size())]


def make(model, optimiser, lazy=True):
    groups = [{"params": model.parameters(), "table_options": {"item": {"lr": 0.2}}}]
    options = {"momentum": 0.5} if optimiser == "SGD" else {}
    return getattr(optim, optimiser)(groups, lr=0.05, weight_decay=0.1, lazy=lazy, **options)


def advance(model, optimiser, samples, share=1, weighted=False, norm_type=2):
    optimiser.zero_grad()
    (model(samples, weighted) * share).backward()
    norm = optim.clip_grad_norm_(model.parameters(), 1, norm_type)
    optimiser.step()
    return norm


def whole_state(model, optimiser):
    states = [{"": x} | dict(sorted(optimiser.state[x].items())) for x in model.parameters()]
    return [
        {k: getattr(x, "full_tensor", x.clone)().detach() for k, x in own.items()} for own in states
    ]


def training(rank, optimiser, mode="sum", sparse=True, lazy=True, route="cpu", **options):
    whole = Model(mode, sparse)
    own = DistributedDataParallel(shard_tables(Model(mode, sparse, seed=rank)))
    ours, theirs, ranks = (
        make(own, optimiser, lazy),
        make(whole, optimiser, lazy),
        dist.get_world_size(),
    )
    for step in range(3):
        parts = batches(step)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(devices, "_cpu_route", route)
            norm = advance(own, ours, parts[rank], **options)
        joined = [sample for part in parts for sample in part]
        assert_close(norm, advance(whole, theirs, joined, 1 / ranks, **options))
    assert_close(whole_state(own, ours), whole_state(whole, theirs))
    for stack in own.module.tables.stacks:
        assert stack.weight.grad.is_sparse == sparse
        held = [stack.weight, *(x for x in ours.state[stack.weight].values() if x.ndim)]
        assert all(len(x.to_local()) <= -(-len(x) // ranks) for x in held)


def accumulation_and_half_precision(rank):
    torch.manual_seed(0)
    whole = nn.EmbeddingBagCollection([40, 25], 16, mode="sum", sparse=True, dtype=torch.bfloat16)
    own, ids = shard_tables(copy.deepcopy(whole)), torch.randint(25, (2, 6, 1))
    for model in (own, whole):
        for _ in range(2):  # sums of powers of two are exact, so the bits must agree
            model(ids).backward(torch.full((6, 32), 3.0).bfloat16())
        optim.Adagrad(model.parameters(), rounding="stochastic").step()
    assert torch.equal(own.stacks[0].weight.full_tensor(), whole.stacks[0].weight)


def bad_input_on_one_rank(rank):
    tables, good = shard_tables(Model()).tables, torch.zeros(4, 1, 1).long()
    for route in ("cpu", "portable"):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(devices, "_cpu_route", route)
            message = "is 7; it must be in" if rank == 1 else "rank 1 had a bad input"
            with pytest.raises(RuntimeError, match=message):
                tables(good + 7 * (rank == 1))
    with torch.set_grad_enabled(rank != 1), pytest.raises(RuntimeError, match="gradients off"):
        tables(good)
    with pytest.raises(RuntimeError, match="has no view"):
        tables.table("user")
    # They are still in step, and only some of them need have weights.
    weights = torch.full((4, 1, 1), 2.0) if rank else None
    assert_close(tables(good, None, weights), Model().tables(good) * (2 if rank else 1))


def from_the_meta_device(rank):
    found = []
    for mesh in (
        None,
        dist.init_device_mesh("cpu", (dist.get_world_size(), 1), mesh_dim_names=("a", "b"))["b"],
    ):
        torch.manual_seed(rank if mesh is None else 0)
        tables = shard_tables(nn.EmbeddingBagCollection([9001, 5000], 64, device="meta"), mesh)
        found.append(torch.cat([x.weight for x in tables.to_embedding_bags()]).detach())
    assert torch.equal(*found)  # on all ranks and on one
    assert len(found[0][:, :2].unique(dim=0)) == len(found[0])
    assert abs(found[0].std() - 1) < 0.01


def from_rank_0(rank):
    torch.manual_seed(0)
    tables = nn.EmbeddingBagCollection([5, 3], 2, sparse=True, device="meta" if rank else "cpu")
    too_early = optim.SGD(tables.parameters())
    shard_tables(tables)
    with pytest.raises(ValueError, match="make the optimiser after"):
        too_early.step()
    torch.manual_seed(0)
    expected = nn.EmbeddingBagCollection([5, 3], 2).stacks[0].weight.detach()
    assert_close(tables.stacks[0].weight.full_tensor(), expected)
    with pytest.raises(ValueError, match="every rank must have the same"):
        shard_tables(nn.EmbeddingBagCollection([5, 3] if rank else [3, 5], 2))


def plain_checkpoints(rank):
    source = Model(seed=1).tables
    expected = [x.weight for x in source.to_embedding_bags()]
    separate = {f"{name}.weight": source.table(name) for name in SIZES}
    for saved, assign in ((source.state_dict(), False), (separate, False), (separate, True)):
        tables = shard_tables(Model()).tables
        tables.load_state_dict(saved, assign=assign)
        assert_close([x.weight for x in tables.to_embedding_bags()], expected)
        assert len(tables.stacks[0].weight.to_local()) < 17


def resume(model, optimiser, folder, **options):
    state = dict(zip(("model", "optimiser"), get_state_dict(model, optimiser), strict=True))
    checkpoint.load(state, checkpoint_id=folder, **options)
    set_state_dict(
        model, optimiser, model_state_dict=state["model"], optim_state_dict=state["optimiser"]
    )


def reference(optimiser):
    whole = Model()
    theirs = make(whole, optimiser)
    advance(whole, theirs, [dict.fromkeys(FEATURES, (0, 1)) | {"user": (3, 10)}])
    return whole, theirs


def save(rank, optimiser, folder):
    own = DistributedDataParallel(shard_tables(Model()))
    ours = make(own, optimiser)
    advance(own, ours, [dict.fromkeys(FEATURES, (0, 1)) | {"user": (3, 10)}])
    state = dict(zip(("model", "optimiser"), get_state_dict(own, ours), strict=True))
    checkpoint.save(state, checkpoint_id=folder)


def load(rank, optimiser, folder):
    own, (whole, theirs) = (
        DistributedDataParallel(shard_tables(Model(seed=1))),
        reference(optimiser),
    )
    ours = make(own, optimiser)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*dense gradient")
        resume(own, ours, folder)
    for pair in ((own, ours), (whole, theirs)):
        advance(*pair, batches(1)[0])
    assert_close(whole_state(own, ours), whole_state(whole, theirs))
    other = shard_tables(Model(sizes={"user": 10, "flag": 2, "item": 7}))
    with pytest.raises((RuntimeError, ValueError), match="would be mixed"):
        resume(other, make(other, optimiser), folder)


def beside_fsdp(rank):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
    whole, own = Model(), shard_tables(Model(), mesh)
    fully_shard(own, mesh=mesh, ignored_params={*own.tables.parameters(), own.gate})
    for model in (own.requires_grad_(), whole):
        advance(model, make(model, "Adagrad"), batches(1)[0])
    assert own.tables.stacks[0].weight.grad.is_sparse
    assert_close(own.tables.stacks[0].weight.full_tensor(), whole.tables.stacks[0].weight)

    whole, own = Model(), Model()
    fully_shard(own, mesh=mesh, ignored_params={own.gate})
    with pytest.warns(UserWarning, match="ignored under fully_shard") as caught:
        advance(own, make(own, "Adagrad"), batches(1)[0])
    assert sum("fully_shard" in str(x.message) for x in caught) == len(own.tables.stacks)
    advance(whole, make(whole, "Adagrad", lazy=False), batches(1)[0])
    assert_close(own.tables.stacks[0].weight.full_tensor(), whole.tables.stacks[0].weight)
