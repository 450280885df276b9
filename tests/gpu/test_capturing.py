"""What a CUDA graph needs, and what happens where Triton cannot run."""

import copy

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import leantensor as lt
from leantensor.dispatch import devices
from leantensor.torch import nn, optim
from leantensor.torch.optim._tensors import TENSORS


class Recorder(TorchDispatchMode):
    """Notes what would block on a GPU, and can repeat all operations on the same tensors."""

    def __init__(self):
        super().__init__()
        self.calls, self.blocking = [], []

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        if function.namespace == "leantensor":
            with self:
                return function.redispatch(
                    torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *arguments
                )
        if any(
            x in function.__name__
            for x in ("_local_scalar", "item", "lift_fresh", "nonzero", "unique")
        ):
            self.blocking.append(function.__name__)
        result = function(*arguments, **(options or {}))
        self.calls.append((function, arguments, options or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for function, arguments, options, result in self.calls:
            if function.namespace == "aten" and not function.is_view:
                result.copy_(function(*arguments, **options))


@pytest.fixture
def portable(monkeypatch):
    monkeypatch.setattr(devices, "_cpu_route", "portable")


def test_unchecked_modules_and_masked_operations_never_wait(portable):
    ids, x = torch.ones(2, 3, 4).long(), torch.ones(2, 3, requires_grad=True)
    for check in (True, False):
        for module, given in (
            (nn.Embedding(5, 2, check_indices=check), ids),
            (nn.EmbeddingBag(5, 2, check_indices=check), ids[0]),
        ):
            with Recorder() as recorded:
                module(given).sum().backward()
            assert bool(recorded.blocking) == check
    with Recorder() as recorded:
        kept = lt.masked.softmax(lt.masked.apply(x, x > 0, 2.0), None, 1)
        (lt.masked.reduce_loss(kept, sample_weight=0.5) + lt.masked.max(x, None)).backward()
    assert recorded.blocking == []


@pytest.mark.parametrize("name", ["Adam", "RMSprop"])
def test_a_replayed_step_counts_and_follows_its_rate(name, portable, monkeypatch):
    ours = torch.rand(4, 3, dtype=torch.float64)
    theirs, rate = ours.clone(), torch.tensor(0.1, dtype=torch.float64)
    ours.grad = theirs.grad = torch.rand_like(ours)
    captured = getattr(optim, name)([ours], lr=rate, capturable=True)
    reference = getattr(torch.optim, name)([theirs], lr=rate)
    captured.step(), reference.step()
    monkeypatch.setattr(TENSORS, "is_capturing", lambda: True)
    with Recorder() as recorded:
        captured.step()
    reference.step()
    assert recorded.blocking == []
    for _ in range(3):
        rate /= 2
        ours.grad.normal_()
        recorded.replay(), reference.step()
    lt.assert_close(ours, theirs)
    assert captured.state[ours]["step"] == 5


@pytest.mark.parametrize("capturable", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_device_draws_what_the_cpu_draws(device, dtype, capturable):
    """The steps are powers of two, so that only the rounding could differ."""
    start = (torch.randn(9, 1030) * 2.0 ** torch.arange(-16, 2, 2)[:, None]).to(dtype)
    gradient = torch.ones_like(start).index_fill(0, torch.tensor(4), 0).to_sparse(1)
    options = {"lr": 2**-18, "alpha": 0, "eps": 0, "lazy": True, "rounding": "stochastic"}
    ours, theirs = device.put(start), start.clone()
    ours.grad, theirs.grad = gradient.to(device.name), gradient
    optim.RMSprop([theirs], **options).step()
    with device.running("_update"):
        optim.RMSprop([ours], capturable=capturable, **options).step()
    assert torch.equal(ours.cpu(), theirs)
    assert not torch.equal(theirs, (start.float() - 2**-18 * gradient.to_dense()).to(dtype))


def test_the_kernel_reads_a_capturable_steps_coefficients(device):
    ours = device.put(torch.rand(4, 3))
    ours.grad = torch.rand_like(ours)
    theirs = copy.deepcopy(ours)
    torch.optim.AdamW([theirs]).step()
    with device.running("_update"):
        optim.AdamW([ours], capturable=True).step()
    lt.assert_close(ours, theirs)


def test_a_step_that_a_replay_would_get_wrong_is_refused(portable, monkeypatch):
    parameter = torch.ones(3)
    parameter.grad = torch.ones(3)
    warm, fine = optim.Adam([parameter]), optim.Adagrad([parameter])
    warm.step(), fine.step()
    monkeypatch.setattr(TENSORS, "is_capturing", lambda: True)
    fine.step()
    with pytest.raises(RuntimeError, match="capturable=True"):
        warm.step()
    with pytest.raises(RuntimeError, match="no state yet"):
        optim.SGD([parameter], momentum=0.9).step()
    half = torch.ones(3).bfloat16()
    half.grad = half.clone()
    with pytest.raises(RuntimeError, match="draws by the step count"):
        optim.SGD([half], rounding="stochastic").step()


def test_where_triton_cannot_run_torch_serves(interpreter, monkeypatch):
    class OnGpu:
        is_cpu, is_cuda = False, True
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")

    def fail(*_):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(devices, "_triton_runs_on", devices._triton_runs_on.__wrapped__)
    assert devices.kernels_for(OnGpu, "segment").__name__ == "leantensor.kernels.gpu.segment"
    monkeypatch.setattr("leantensor.kernels.gpu.probe.launch", fail)
    with pytest.warns(UserWarning, match="Triton cannot run.*C compiler"):
        assert devices.kernels_for(OnGpu, "segment").__name__.endswith("portable.segment")
