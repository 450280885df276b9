import copy
import subprocess
import sys

import pytest
import torch

import leantensor as lt
from leantensor import masked
from leantensor.torch import nn
from tests.support import golden_cases

MASK = torch.tensor([[1, 1, 0, 1], [0, 0, 0, 0], [1, 0, 1, 0]], dtype=torch.bool)[..., None]
F64 = {"dtype": torch.float64}
RUNNING = (torch.tensor([0.5, 1], **F64), torch.tensor([2.0, 3], **F64))
FUNCTIONS = {
    "apply": lambda x, w: masked.apply(x, MASK, 2.5),
    **{
        name: lambda x, w, name=name: getattr(masked, name)(x, MASK, 1)
        for name in ("sum", "mean", "max", "min")
    },
    "moments": lambda x, w: torch.stack(masked.moments(x, MASK, (1, 2), correction=1)),
    "softmax": lambda x, w: masked.softmax(x, MASK, 1),
    "log_softmax": lambda x, w: masked.log_softmax(x, MASK, 1, fill=-3),
    "logsumexp": lambda x, w: masked.logsumexp(x, MASK, (1, 2)),
    "group_norm": lambda x, w: masked.group_norm(x, MASK, 1, w, w * w, axis=-1),
    "instance_norm": lambda x, w: masked.instance_norm(x, MASK, None, w, axis=-1),
    "training": lambda x, w: masked.batch_norm(
        x, MASK, None, None, w, w * w, axis=-1, training=True
    ),
    "inference": lambda x, w: masked.batch_norm(x, MASK, *RUNNING, w, axis=2, training=False),
    **{
        f"loss {how}": lambda x, w, how=how: masked.reduce_loss(x, MASK, w[None, None], how)
        for how in ("none", "mean", "mean_with_sample_weight")
    },
}


def leaves():
    torch.manual_seed(0)
    return torch.randn(3, 4, 2, **F64).requires_grad_(), (torch.rand(2, **F64) + 1).requires_grad_()


def with_gradients(function, x, w):
    out = function(x, w)
    return out, *torch.autograd.grad(out.sin().sum(), (x, w), materialize_grads=True)


@pytest.mark.parametrize("case", golden_cases("masked"))
def test_keras_results(case):
    given = {name: torch.tensor(x) for name, x in case["inputs"].items()}
    expected, options = case["expected"], case["params"]
    if case["op"] == "batch_norm":
        x, gamma, beta = (given[name].requires_grad_() for name in ("x", "gamma", "beta"))
        got = {name: given[name] for name in ("moving_mean", "moving_variance")}
        mask = given["mask"][..., None]
        got["output"] = masked.batch_norm(
            x, mask, *got.values(), gamma, beta, axis=options["axis"], training=options["training"],
            momentum=1 - options["momentum"], eps=options["epsilon"], correction=0,
        )  # fmt: skip
        got["output"].backward(given["upstream"])
        got |= {"grad_x": x.grad, "grad_gamma": gamma.grad, "grad_beta": beta.grad}
        expected = expected | {
            key: expected[key] * (mask != 0).numpy() for key in ("output", "grad_x")
        }
    elif case["op"] == "global_average_pooling_1d":
        last = options["data_format"] == "channels_last"
        got = {
            "output": nn.MaskedAvgPool1d(channels_last=last, keepdim=options["keepdims"])(
                given["x"], given["mask"]
            )
        }
    elif case["op"] == "reduce_loss":
        got = {
            str(how): masked.reduce_loss(**given, reduction=how) for how in options["reductions"]
        }
    elif case["op"] == "confusion_counts":
        for name in {"mask", "sample_weight"} & given.keys():
            given[name] = given[name].reshape(
                *given[name].shape, *[1] * (given["y_pred"].ndim - given[name].ndim)
            )
        got = {
            k: v.float() for k, v in masked.confusion_counts(**given, **options)._asdict().items()
        }
    else:
        got = {"output": masked.non_neg(given["w"])}
        lt.assert_close(masked.non_neg(case["inputs"]["w"]), expected["output"], equal_nan=True)
    lt.assert_close(got, expected, check_type=False, equal_nan=True)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradients_are_right_and_blind_to_the_padding(name):
    x, w = leaves()
    assert torch.autograd.gradcheck(FUNCTIONS[name], (x, w))
    clean = with_gradients(FUNCTIONS[name], x, w)
    dirty = torch.where(MASK, x, torch.tensor([torch.nan, torch.inf])).detach().requires_grad_()
    lt.assert_close(with_gradients(FUNCTIONS[name], dirty, w), clean, rtol=0, atol=0)
    assert not clean[1].masked_select(~MASK).any()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_compiled_equals_eager(name):
    torch.compiler.reset()
    x, w = leaves()
    compiled = torch.compile(FUNCTIONS[name], fullgraph=True, dynamic=True, backend="aot_eager")
    lt.assert_close(with_gradients(compiled, x, w), with_gradients(FUNCTIONS[name], x, w))


def test_opcheck():
    ours = torch.ops.leantensor
    x, w = leaves()
    x, w = (
        x.detach().permute(2, 0, 1).contiguous().permute(1, 2, 0).requires_grad_(),
        w.detach()[None, None].requires_grad_(),
    )
    for operator, *arguments in [
        (ours.masked_apply, x, MASK, 1.0),
        (ours.masked_apply_into, torch.zeros(3, 4, 2, **F64), x.detach(), MASK, 1.0),
        (ours.masked_reduce, x, MASK, [1], "mean"),
        (ours.masked_moments, x, MASK, [0], 0.0),
        (ours.masked_softmax, x, MASK, [1]),
        (ours.masked_reduce, MASK.expand(3, 4, 2), MASK, [1], "sum"),
        (ours.masked_log_softmax, x, MASK, [1], 0.0),
        (ours.masked_logsumexp, x, MASK, [1]),
        (ours.masked_group_norm, x[..., None], MASK[..., None], w[..., None], None, 2, 1e-5),
        (ours.masked_batch_norm, x, MASK, w, None, None, None, [0, 1], 1e-5),
        (ours.masked_loss, x, MASK, w, "mean"),
        (ours.masked_confusion, x.detach() > 0, x.detach(), MASK, None, RUNNING[0]),
    ]:
        torch.library.opcheck(operator.default, arguments)


def test_a_module_compiles_with_inductor_in_a_new_process():
    script = """
import torch, leantensor as lt
from leantensor.torch.nn import MaskedBatchNorm1d
norm, x = MaskedBatchNorm1d(1, momentum=1.0), torch.tensor([[[1.0, 3, 99]]], requires_grad=True)
loss = lambda x: lt.masked.mean(norm(x, lengths=torch.tensor([2])).exp(), x < 50)
torch.compile(loss, fullgraph=True)(x).backward()
print(norm.running_mean.item(), norm.running_var.item(), x.grad[0, 0, 2].item())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "2.0 2.0 0.0\n"


def test_writing_through_out_is_seen_by_autograd():
    x, _ = leaves()
    factor = torch.ones(3, 4, 2, **F64)
    product = x * factor
    masked.apply(factor, MASK, out=factor)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()
    with pytest.raises(RuntimeError, match="carries no gradient"):
        masked.apply(x, MASK, out=factor)


def test_ties_share_the_gradient():
    x = torch.tensor([2.0, 2, 2, 1], **F64, requires_grad=True)
    masked.max(x, [True, False, True, True]).backward()
    assert x.grad.tolist() == [0.5, 0, 0.5, 0]


@pytest.mark.parametrize("rank", [1, 2, 3])
@pytest.mark.parametrize(
    "options", [{}, {"momentum": None}, {"affine": False, "track_running_stats": False}]
)
def test_batch_norm_modules_equal_torchs_on_the_kept_elements(rank, options):
    torch.manual_seed(0)
    theirs = torch.nn.BatchNorm1d(3, **options, **F64)
    plain = getattr(torch.nn, f"BatchNorm{rank}d")(3, **options, **F64)
    ours = nn.convert_batch_norm(torch.nn.Sequential(copy.deepcopy(plain)))[0]
    assert type(ours) is getattr(nn, f"MaskedBatchNorm{rank}d")
    x = torch.randn(2, 3, 5, *[2] * (rank - 1), **F64)
    assert torch.equal(copy.deepcopy(ours)(x), plain(x))
    ours(x, lengths=[0, 0])
    mask = (torch.arange(5) < torch.tensor([[2], [4]])).reshape(2, 5, *[1] * (rank - 1))
    for training, keywords in (
        (True, {"lengths": [2, 4]}),
        (True, {"mask": mask}),
        (False, {"mask": mask}),
    ):
        x, kept = x * 2 + 1, mask.expand_as(x[:, 0])
        got = ours.train(training)(x, **keywords).movedim(1, -1)
        lt.assert_close(got[kept], theirs.train(training)(x.movedim(1, -1)[kept]))
        assert not got[~kept].any()
        lt.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"lengths": [1, 6]}, r"lengths\[1\] is 6; it must be in \[0, 5\]"),
        ({"lengths": [1.0, 2.0]}, "integers"),
        ({"mask": torch.ones(2, 3)}, r"must be \(2, 5\)"),
        ({"mask": torch.ones(2, 5), "lengths": [1, 1]}, "give one"),
    ],
)
def test_bad_masks_and_lengths(keywords, message):
    with pytest.raises(ValueError, match=message):
        nn.MaskedAvgPool1d()(torch.ones(2, 3, 5), **keywords)
