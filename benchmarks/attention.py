"""Graph attention over 1M edges between 100,000 nodes, against the same in torch operations."""

from collections.abc import Callable, Iterator
from functools import partial

import torch

import leantensor as lt
from benchmarks.harness import Row, alternate, extra_mib

NODES, EDGES, HEADS, WIDTH = 100_000, 1_000_000, 4, 16
PEER = "`scatter_reduce` and `index_add`"
Tensor = torch.Tensor


def plain_softmax(scores: Tensor, targets: Tensor) -> Tensor:
    places = targets.view(-1, *[1] * (scores.ndim - 1)).expand_as(scores)
    blank = scores.new_zeros(NODES, *scores.shape[1:])
    largest = blank.scatter_reduce(0, places, scores.detach(), "amax", include_self=False)
    powers = (scores - largest.index_select(0, targets)).exp()
    return powers / blank.index_add(0, targets, powers).index_select(0, targets)


def plain_attention(scores: Tensor, values: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
    messages = values.index_select(0, sources) * plain_softmax(scores, targets)[..., None]
    return torch.zeros_like(values).index_add(0, targets, messages)


def our_attention(scores: Tensor, values: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
    weights = lt.segment_softmax(scores, targets, NODES)
    return lt.sparse_segment_sum(values, sources, targets, NODES, weights=weights)


def race(work: str, ours: Callable[[], object], theirs: Callable[[], object]) -> Row:
    return Row(work, PEER, *alternate(ours, theirs, rounds=5), "ms", 2, extra_mib(ours))


def rows() -> Iterator[Row]:
    torch.manual_seed(0)
    sources, shuffled = torch.randint(NODES, (2, EDGES))
    scores, values = torch.randn(EDGES, HEADS), torch.randn(NODES, HEADS, WIDTH)
    leaves = [x.detach().requires_grad_() for x in (scores, values)]
    upstream = torch.randn_like(values)

    def step(attention: Callable[..., Tensor], targets: Tensor) -> object:
        return torch.autograd.grad(attention(*leaves, sources, targets), leaves, upstream)

    for heads, x in (("1 head", scores[:, 0].contiguous()), (f"{HEADS} heads", scores)):
        yield race(
            f"`segment_softmax`, {heads}, unsorted",
            partial(lt.segment_softmax, x, shuffled, NODES),
            partial(plain_softmax, x, shuffled),
        )
    both = (our_attention, plain_attention)
    for order, targets in (("sorted", shuffled.sort().values), ("unsorted", shuffled)):
        work = f"graph attention, {HEADS} heads of {WIDTH}, {order}"
        yield race(work, *(partial(f, scores, values, sources, targets) for f in both))
        yield race(f"{work}, forward and backward", *(partial(step, f, targets) for f in both))
