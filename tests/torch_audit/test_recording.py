"""The recorded graph must compute what the eager run did, however it shares and changes memory."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from leantensor.auditor.walk import outputs_of
from leantensor.torch.audits.eager.invocation import Invocation, Modes
from leantensor.torch.audits.values import Arguments

STEPS = {
    "transpose": lambda a, b: a.t(),
    "flip": lambda a, b: a.flip(0),
    "add": lambda a, b: a + b,
    "product": lambda a, b: a @ b / 4,
    "scale": lambda a, b: a.mul_(1.5),
    "scale a row": lambda a, b: (a[1].mul_(-2), a)[1],
    "set a column": lambda a, b: (a[:, 2].copy_(b[0].clone()), b)[1],
    "fill the diagonal": lambda a, b: (a.diagonal().fill_(0.25), a)[1],
    "transpose in place": lambda a, b: a.t_(),
    "restride": lambda a, b: a.as_strided((4, 4), (1, 4)),
    "out": lambda a, b: torch.add(a, b, out=torch.empty(0)),
    "change its bits": lambda a, b: (a.view(torch.int32).bitwise_and_(0x7FFFFFFF), a)[1],
    "spectrum": lambda a, b: torch.fft.ifft(torch.fft.fft(a).conj()).real.clone(),
}


def replayed(function, args, *, is_exact=False):
    run = Invocation(function, Arguments(args, {}), Modes.now(), with_state=True).record()
    return run.results, outputs_of(run.subject(is_exact=is_exact))


@given(st.lists(st.tuples(st.sampled_from(list(STEPS)), st.integers(0, 9), st.integers(0, 9))))
def test_any_mix_of_views_and_changes_replays(steps):
    def function(x, y):
        values = [x, y]
        for name, *chosen in steps[:8]:
            values.append(STEPS[name](*(values[at % len(values)] for at in chosen)))
        return values

    args = tuple(torch.randn(4, 4, generator=torch.Generator().manual_seed(n)) for n in (0, 1))
    before = [x.clone() for x in args]
    eager, again = replayed(function, args)
    assert again.keys() == eager.keys()
    for name, value in eager.items():
        np.testing.assert_allclose(again[name], value, rtol=1e-4, atol=1e-4)
    assert all(map(torch.equal, args, before))


def test_the_reference_is_float64_rounded_once():
    x = torch.randn(3, 4096, generator=torch.Generator().manual_seed(0)) + 100
    eager, exact = replayed(lambda x: F.layer_norm(x, (4096,)), (x,), is_exact=True)
    wide = x.double().numpy()
    right = (wide - wide.mean(1, keepdims=True)) / np.sqrt(wide.var(1, keepdims=True) + 1e-5)
    assert exact["output"] == pytest.approx(right, rel=1e-7, abs=1e-9)
    assert eager["output"] != pytest.approx(right, rel=1e-7, abs=1e-9)


def test_a_kernel_that_keeps_more_for_its_gradient_replays():
    eager, again = replayed(torch.nn.LSTM(4, 4), (torch.ones(3, 1, 4),), is_exact=True)
    assert again["output.0"] == pytest.approx(eager["output.0"], abs=1e-6)
