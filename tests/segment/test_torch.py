import inspect
import subprocess
import sys

import pytest
import torch

import leantensor as lt
from leantensor.torch import nn

MODES = ["sum", "mean", "sqrt_n", "max", "min"]
IDS, SEGMENTS = torch.tensor([3, 0, 3, 1, 4, 0]), torch.tensor([2, 0, 0, 3, 2, 2])
OFFSETS = torch.tensor([0, 2, 2, 5])


def leaves(mode):
    torch.manual_seed(0)
    table = torch.randn(6, 4, dtype=torch.float64, requires_grad=True)
    weights = (torch.rand(6, dtype=torch.float64) + 0.5).requires_grad_()
    return table, None if mode in ("max", "min") else weights


def forms(mode, sparse=False):
    by_ids = getattr(lt, f"sparse_segment_{mode}")
    return [
        lambda table, w: by_ids(table, IDS, SEGMENTS, weights=w, sparse=sparse),
        lambda table, w: by_ids(table, IDS, SEGMENTS, 6, weights=w, sparse=sparse),
        lambda table, w: lt.embedding_bag(
            IDS,
            table,
            OFFSETS,
            mode=mode,
            per_sample_weights=w,
            padding_idx=1,
            include_last_offset=True,
            sparse=sparse,
        ),
    ]


@pytest.mark.parametrize("mode", MODES)
def test_gradcheck_and_sparse_equals_dense(mode):
    table, weights = leaves(mode)
    for dense, sparse in zip(forms(mode), forms(mode, sparse=True), strict=True):
        assert torch.autograd.gradcheck(dense, (table, weights))
        a, b = (
            torch.autograd.grad(f(table, weights).square().sum(), table)[0] for f in (dense, sparse)
        )
        assert b.is_sparse
        assert b._indices()[0].diff().min() > 0
        assert torch.equal(a, b.to_dense())


@pytest.mark.parametrize("mode", MODES)
def test_second_derivatives_and_forward_mode(mode):
    given = leaves(mode)
    wanted = [x for x in given if x is not None]
    for dense, sparse in zip(forms(mode), forms(mode, sparse=True), strict=True):
        assert torch.autograd.gradgradcheck(dense, given, fast_mode=True)
        assert torch.autograd.gradcheck(dense, given, check_forward_ad=True, fast_mode=True)
        found = []
        for form in (dense, sparse):
            first = torch.autograd.grad(form(*given).sin().sum(), wanted, create_graph=True)
            penalty = sum(x.to_dense().square().sum() for x in first)
            found.append([x.to_dense() for x in torch.autograd.grad(penalty, wanted)])
        lt.assert_close(*found)


def test_second_derivatives_of_attention():
    def attend(scores, values):
        weights = lt.segment_softmax(scores, SEGMENTS)
        return lt.sparse_segment_sum(values, IDS, SEGMENTS, weights=weights).sin().sum()

    def by_hand(scores, values):
        own = (torch.arange(4)[:, None] == SEGMENTS).double()
        weights = scores.exp() / (own.T @ own @ scores.exp())
        return torch.einsum("se,eh,ehc->shc", own, weights, values[IDS]).sin().sum()

    given = torch.randn(6, 2).double(), torch.randn(5, 2, 3).double()
    expected = torch.autograd.functional.hessian(by_hand, given)
    lt.assert_close(torch.autograd.functional.hessian(attend, given), expected)
    lt.assert_close(torch.func.hessian(attend, (0, 1))(*given), expected)


@pytest.mark.parametrize(
    ("mode", "sparse", "segments"), [("mean", False, None), ("max", False, 5), ("sum", True, 5)]
)
def test_opcheck(mode, sparse, segments):
    table, weights = leaves(mode)
    request = (IDS, SEGMENTS, weights, segments, "ids", mode, -1, True)
    torch.library.opcheck(torch.ops.leantensor.segment_reduce.default, (table, sparse, *request))


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_equals_eager(sparse, dynamic):
    table, weights = leaves("mean")
    for form in forms("mean", sparse):
        torch.compiler.reset()
        results = []
        for function in (
            form,
            torch.compile(form, fullgraph=True, dynamic=dynamic, backend="aot_eager"),
        ):
            out = function(table, weights)
            results.append((out, *torch.autograd.grad(out.square().sum(), (table, weights))))
        lt.assert_close(*results)


def test_the_first_call_may_come_inside_torch_compile():
    script = """
import torch, leantensor as lt
table = torch.ones(5, 4, requires_grad=True)
loss = lambda t, i: (lt.embedding_bag(i, t, mode="sum", sparse=True) * 2).sum()
torch.compile(loss, fullgraph=True)(table, torch.tensor([[1, 1, 4]])).backward()
print(table.grad.is_sparse, table.grad.to_dense()[:, 0].tolist())
"""
    assert (
        subprocess.check_output([sys.executable, "-c", script], text=True)
        == "True [0.0, 4.0, 0.0, 0.0, 2.0]\n"
    )


def test_tracing_records_the_operator():
    from torch.fx.experimental.proxy_tensor import make_fx

    traced = make_fx(lambda table: lt.embedding_bag(IDS, table, OFFSETS))(torch.zeros(6, 4))
    assert traced(torch.ones(6, 4))[0].tolist() == [1] * 4


@pytest.mark.parametrize(
    ("name", "arguments", "options"),
    [
        ("Embedding", (IDS.reshape(1, 2, 3),), {"padding_idx": 3}),
        ("Embedding", (IDS[0],), {"max_norm": 0.5, "sparse": True}),
        ("EmbeddingBag", (IDS, OFFSETS), {"mode": "max", "padding_idx": 0}),
        ("EmbeddingBag", (IDS.reshape(2, 3),), {"max_norm": 0.5, "sparse": True}),
        ("EmbeddingBag", (IDS, OFFSETS, torch.arange(6.0)), {"mode": "sum"}),
        ("EmbeddingBag", (torch.nested.nested_tensor([IDS[:2], IDS], layout=torch.jagged),), {}),
    ],
)
def test_modules_match_torchs(name, arguments, options):
    ours, theirs = (getattr(x, name)(6, 4, **options) for x in (nn, torch.nn))
    assert isinstance(ours, type(theirs))
    assert inspect.signature(type(ours)) == inspect.signature(type(theirs))
    theirs.weight.data.normal_()
    ours.load_state_dict(theirs.state_dict())
    results = []
    for module in (ours, theirs):
        out = module(*arguments)
        out.add(1).square().sum().backward()
        results.append((out, module.weight, module.weight.grad.to_dense()))
    lt.assert_close(*results)


def test_modules_refuse_what_they_lack_and_change_nothing():
    with pytest.raises(NotImplementedError, match="scale_grad_by_freq"):
        nn.Embedding(2, 2, scale_grad_by_freq=True)
    with pytest.raises(ValueError, match="mode is 'median'"):
        nn.EmbeddingBag(2, 2, mode="median")
    module = nn.EmbeddingBag.from_pretrained(torch.ones(2, 4), max_norm=0.1)
    with pytest.raises(IndexError, match=r"input\[0, 1\] is 2"):
        module(torch.tensor([[0, 2]]))
    assert (module.weight == 1).all()


def test_lists_go_with_a_tensor_and_gradients_are_never_dropped():
    table = torch.ones(3, 2, dtype=torch.float64)
    assert lt.sparse_segment_sum(table, [0], [0], weights=[0.1]).tolist() == [[0.1, 0.1]]
    with pytest.raises(TypeError, match="weights requires a gradient"):
        lt.sparse_segment_sum(table.numpy(), [0], [0], weights=torch.ones(1, requires_grad=True))
