"""Each public function and class once, held to NumPy or PyTorch. `make check-oldest` runs this."""

import copy
import importlib
import re
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import leantensor as lt
from leantensor.torch import distributed, nn, optim
from tests.graph.building import dense_layer
from tests.portability import public_calls
from tests.test_public_api import MODULES

close = torch.testing.assert_close
torch.manual_seed(0)
X, KEPT = torch.randn(4, 6), torch.tensor([True, True, True, True, False, False])
ROWS, IDS = torch.tensor([3, 0, 3]), torch.tensor([0, 0, 1])
REDUCTIONS = {
    "sum": lambda x: x.sum(0), "mean": lambda x: x.mean(0), "max": lambda x: x.amax(0),
    "min": lambda x: x.amin(0), "sqrt_n": lambda x: x.sum(0) / len(x) ** 0.5,
}  # fmt: skip
MASKED = {
    "sum": torch.sum, "mean": torch.mean, "max": torch.amax, "min": torch.amin,
    "logsumexp": torch.logsumexp, "softmax": torch.softmax, "log_softmax": torch.log_softmax,
}  # fmt: skip
OPTIMISERS = ["SGD", "Adagrad", "Adam", "AdamW", "RMSprop", "RowwiseAdagrad"]
NORMS = [f"Masked{kind}Norm{n}d" for kind in ("Batch", "Instance") for n in (1, 2, 3)]


def same_with_gradient(ours, theirs, x=X):
    x = x.clone().requires_grad_()
    results = [function(x) for function in (ours, theirs)]
    close(*results)
    close(*(torch.autograd.grad(y.square().sum(), x) for y in results), rtol=1e-4, atol=1e-4)


def test_no_name_is_left_out():
    used = {*re.findall(r"\w+", Path(__file__).read_text()), *NORMS, *lt.ops.__all__}
    used |= {*re.findall(r"\w+", Path(public_calls.__file__).read_text())}
    used |= {f"{sparse}segment_{mode}" for sparse in ("", "sparse_") for mode in REDUCTIONS}
    modules = [x for x in map(importlib.import_module, MODULES) if x is not lt.backends]
    assert {name for x in modules for name in x.__all__} <= used


@pytest.mark.parametrize(
    "call", [*public_calls.WHILE_TRAINING, *public_calls.AUDITS, "audit_an_export"]
)
def test_training_and_the_audits_of_a_module(call):
    getattr(public_calls, call)()


def test_an_audit_of_inductor():
    assert lt.torch.audit_compile(public_calls.Wave(), (X[:, :4],)).verdict == "clean"


@pytest.mark.parametrize("mode", REDUCTIONS)
def test_segments(mode):
    def theirs(x):
        return torch.stack([REDUCTIONS[mode](part) for part in x.split([2, 1])])

    same_with_gradient(
        lambda x: getattr(lt, f"segment_{mode}")(x[:3], IDS), lambda x: theirs(x[:3])
    )
    sparse = getattr(lt, f"sparse_segment_{mode}")
    same_with_gradient(lambda x: sparse(x, ROWS, IDS), lambda x: theirs(x[ROWS]))


def test_other_segment_functions():
    same_with_gradient(
        lambda x: lt.segment_softmax(x, torch.zeros(4).long()), lambda x: x.softmax(0)
    )
    grad, data, rows, ids = (x.numpy() for x in (X[:2], X, ROWS, IDS))
    found = lt.sparse_segment_grad(grad, data, rows, ids, sparse=True)
    assert isinstance(found, lt.IndexedSlices)
    close(found.to_dense(), torch.zeros(4, 6).index_add(0, ROWS, X[IDS]).numpy())
    dots = lt.sparse_segment_weights_grad(grad, data, rows, ids, np.ones(3, np.float32))
    close(dots, (data[rows] * grad[ids]).sum(1))


@pytest.mark.parametrize("name", MASKED)
def test_masked_reductions(name):
    same_with_gradient(
        lambda x: getattr(lt.masked, name)(x, KEPT[None], 1)[..., :4],
        lambda x: MASKED[name](x[:, :4], 1),
    )


def test_other_masked_functions():
    masked, mask = lt.masked, KEPT.expand(4, 6)
    close(masked.apply(X, mask, 2), X.where(mask, 2))
    close(masked.non_neg(X), X.relu())
    close(masked.reduce_loss(X, mask, reduction="sum"), X[mask].sum())
    close(masked.moments(X, mask, 1)[1], X[:, :4].var(1, correction=0))
    counts = masked.confusion_counts(X > 0, X.sigmoid(), [0.5], mask=mask)
    assert isinstance(counts, masked.ConfusionCounts)
    assert (counts.tp.item(), counts.fp.item()) == ((X[mask] > 0).sum(), 0)
    x, steps = X.reshape(2, 2, 6), KEPT.expand(2, 1, 6)
    kept = x[..., :4]
    close(masked.group_norm(x, steps, 1)[..., :4], F.group_norm(kept, 1))
    close(masked.instance_norm(x, steps)[..., :4], F.instance_norm(kept))
    normed = masked.batch_norm(x, steps, None, None, axis=1, training=True)
    close(normed[..., :4], F.batch_norm(kept, None, None, training=True))


@pytest.mark.parametrize("name", NORMS)
def test_masked_norms(name):
    x = X.reshape(2, 2, 6, *[1] * (int(name[-2]) - 1))
    ours, theirs = getattr(nn, name)(2), getattr(torch.nn, name.removeprefix("Masked"))(2)
    lengths = torch.tensor([4, 4])
    mask = (torch.arange(6) < lengths[:, None]).reshape(2, *x.shape[2:])
    same_with_gradient(lambda x: ours(x, mask)[:, :, :4], lambda x: theirs(x[:, :, :4]), x)


def test_other_modules():
    x, lengths = X.reshape(2, 2, 6), [4, 4]
    close(nn.MaskedGroupNorm(1, 2)(x, lengths=lengths)[..., :4], F.group_norm(x[..., :4], 1))
    close(nn.MaskedAvgPool1d()(x, lengths=lengths), x[..., :4].mean(2))
    close(nn.MaskedMaxPool1d()(x, lengths=lengths), x[..., :4].amax(2))
    assert isinstance(nn.convert_batch_norm(torch.nn.BatchNorm1d(2)), nn.MaskedBatchNorm1d)
    jagged = torch.nested.nested_tensor([ROWS, IDS[:2]], layout=torch.jagged)
    table = nn.Embedding(4, 3)
    close(table(jagged).values(), nn.to_torch(table)(jagged.values()))


@pytest.mark.parametrize("name", OPTIMISERS)
def test_optimisers(name):
    column = X.reshape(-1, 1)  # on which row-wise Adagrad is Adagrad
    ours, theirs, plain = (
        *(column.clone().requires_grad_() for _ in range(2)),
        column.numpy().copy(),
    )
    ours.grad, theirs.grad = column.cos(), column.cos()
    optim.clip_grad_value_([ours], 0.9), torch.nn.utils.clip_grad_value_([theirs], 0.9)
    optim.clip_grad_norm_([ours], 1.0), torch.nn.utils.clip_grad_norm_([theirs], 1.0)
    clipped = lt.optim.clip_grad_value([column.cos().numpy()], 0.9)
    gradients = lt.optim.clip_grad_norm(clipped, 1.0)[0]
    getattr(optim, name)([ours], lr=0.1).step()
    getattr(lt.optim, name)([plain], lr=0.1).step(gradients)
    getattr(torch.optim, name.removeprefix("Rowwise"))([theirs], lr=0.1).step()
    close(ours, theirs)
    close(plain, theirs.detach().numpy())


def test_tables_in_a_group_of_one_rank(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        plain, ids = nn.EmbeddingBagCollection([4, 4], 3, sparse=True), ROWS.expand(2, 2, 3)
        parallel = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(plain))
        distributed.register_sparse_hook(parallel)  # which calls sparse_hook
        models = [plain, parallel, distributed.shard_tables(copy.deepcopy(plain))]
        for model in models:
            model(ids).square().sum().backward()
            optim.Adam(model.parameters(), lr=0.1).step()
        for model in models[1:]:
            close(model(ids), plain(ids))
    finally:
        torch.distributed.destroy_process_group()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", lt.ops.__all__)
def test_sparse_operations(name):
    sparse = lt.SparseTensor([[0, 1], [1, 0]], np.float32([0.5, 2]), (2, 2))
    is_binary = getattr(getattr(np, name), "nin", 1) == 2
    others = [np.float32([[1, 2], [3, 4]])] * is_binary
    found = getattr(lt.ops, name)(sparse, *others)
    dense = found.to_dense() if hasattr(found, "to_dense") else found
    lt.assert_allclose(dense, getattr(np, name)(sparse.to_dense(), *others), rtol=1e-6)


def test_models(tmp_path, threads):
    threads(2)  # which is set_num_threads
    assert lt.get_num_threads() == 2
    report = lt.repair(dense_layer(), output=tmp_path / "half.onnx", to="float16")
    assert isinstance(report, lt.RepairReport)
    assert isinstance(lt.audit(dense_layer()), lt.AuditReport)
    assert report.ok
    model = lt.GraphModel(dense_layer())
    with lt.keep_tensors() as dumps:
        model.execute({"x": np.ones((2, 4), np.float32)})
    assert isinstance(dumps[0], lt.TensorDump)
    found = lt.compare(X, X + 1)
    assert isinstance(found, lt.Comparison)
    assert found.mismatched == X.numel()
