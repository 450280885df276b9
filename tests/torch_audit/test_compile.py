"""With backends that are quick, and some that are wrong on purpose. Inductor is in `slow`."""

import copy
import operator
import os
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from leantensor.torch import audit_compile
from tests.torch_audit.modules import Around, Doing, blamed, line_of, rows

GUILTY = [("compile", "block.0")]


def replacing(replacements):
    def backend(graph, example_inputs):
        for node in graph.graph.nodes:
            node.target = replacements.get(node.target, node.target)
        graph.recompile()
        return graph

    return backend


def sine(x):
    y = x * 2
    return torch.sin(y)


SLIGHTLY_OFF = replacing({torch.sin: lambda x: torch.sin(x) * 1.001})


def test_a_right_model_is_compiled_whole_and_node_by_node_and_left_as_it_was():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.calls, self.seen = nn.BatchNorm1d(8), 0, []
            self.register_buffer("total", torch.zeros(8))

        def forward(self, x):
            self.calls += 1
            self.seen.append(1)
            self.total = self.total + x.detach().sum(0)
            return self.norm(x.mul_(self.calls + 1))

    model, args, compiled = Counting(), rows(), []
    state, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    settings = torch._dynamo.config.get_config_copy()
    report = audit_compile(model, args, backward=True, backend=lambda g, _: compiled.append(g) or g)
    assert (report.verdict, len(compiled)) == ("clean", 4)  # for each new count, and apart
    assert {x.name for x in report.outputs} == {
        *("output", "input x", "gradient of norm.weight", "gradient of norm.bias", "buffer total"),
        *(f"buffer norm.{x}" for x in ("running_mean", "running_var", "num_batches_tracked")),
    }
    assert all(torch.equal(x, state[name]) for name, x in model.state_dict().items())
    assert (model.calls, model.seen, model.norm.weight.grad) == (0, [], None)
    assert torch.equal(args[0], rows()[0])
    assert torch.equal(torch.get_rng_state(), random)
    assert torch._dynamo.config.get_config_copy() == settings
    assert not torch._dynamo.eval_frame._debug_get_cache_entry_list(Counting.forward.__code__)


def test_every_fault_is_shrunk_to_its_operation():
    backend = replacing({torch.sin: lambda x: torch.sin(x) * 1.001, torch.erf: torch.tanh})
    report = audit_compile(Around(sine, torch.relu, torch.erf), rows(), backend=backend)
    assert blamed(report) == [("compile", "block.0"), ("compile", "block.2")]
    culprit = next(x for x in report.culprits if x.module == "block.0")
    assert (culprit.op_types, culprit.source) == (["aten.sin.default"], line_of(sine, "torch.sin"))
    assert [x.name for x in report.nodes if x.name in culprit.nodes] == culprit.nodes
    assert "block.0" in report.to_html()


def test_a_function_with_keywords_and_a_graph_break():
    model = Around(lambda x: (torch._dynamo.graph_break(), sine(x))[1])

    def function(x, *, scale):
        return {"scaled": [model(x) * scale], "count": len(x)}

    options = {"kwargs": {"scale": 2.0}}
    assert audit_compile(function, rows(), backend="eager", **options).verdict == "clean"
    report = audit_compile(function, rows(), backend=SLIGHTLY_OFF, **options)
    assert blamed(report) == [("compile", "model.block.0")]


def test_a_fault_that_shows_only_in_a_changed_input():
    def function(x, y):
        y += torch.sin(x)
        return x * 2

    report = audit_compile(function, rows() + rows(), backend=SLIGHTLY_OFF)
    assert [x.name for x in report.outputs if x.status == "differs"] == ["input y"]
    assert report.culprits[0].source == line_of(function, "torch.sin")


def test_a_fault_that_shows_only_in_gradients():
    backend = replacing({torch.sin: lambda x: torch.sin(x).detach() + (x - x.detach())})
    assert audit_compile(Around(sine), rows(), backend=backend).verdict == "clean"
    report = audit_compile(Around(sine), rows(), backend=backend, backward=True)
    assert blamed(report) == GUILTY
    assert "gradient" in report.culprits[0].message


def test_the_callers_grad_mode_is_kept():
    def backend(graph, inputs):
        return graph if torch.is_grad_enabled() else SLIGHTLY_OFF(graph, inputs)

    assert audit_compile(Around(sine), rows(), backend=backend).verdict == "clean"
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert blamed(audit_compile(Around(sine), rows(), backend=backend)) == GUILTY


def extra(x):
    if torch.compiler.is_compiling():
        x = x * 2
    return x


def lacking(x):
    if not torch.compiler.is_compiling():
        x = x * 2
    return x


@pytest.mark.parametrize("function", [extra, lacking])
def test_a_fault_of_tracing(function):
    report = audit_compile(Around(function), rows(), backend="eager")
    assert blamed(report) == GUILTY
    assert "enters in Dynamo" in report.culprits[0].message
    assert report.culprits[0].source == line_of(function, "* 2")


@pytest.mark.parametrize("autocast", [False, True])
def test_other_rounding_is_no_fault_in_bfloat16(autocast):
    def widely(x, *weights):
        with torch.autocast("cpu", enabled=False):
            return F.linear(x.float(), *(w.float() for w in weights)).bfloat16()

    dtype = torch.float32 if autocast else torch.bfloat16
    model, args = Around(sine, sine).to(dtype), (rows(64)[0].to(dtype),)
    with torch.autocast("cpu", enabled=autocast):
        right = replacing({F.linear: widely, operator.mul: lambda x, y: (x.float() * y).bfloat16()})
        assert audit_compile(model, args, backend=right).verdict == "clean"
        wrong = replacing({torch.sin: lambda x: torch.sin(x) * 1.5})
        assert blamed(audit_compile(model, args, backend=wrong)) == [
            *GUILTY,
            ("compile", "block.1"),
        ]


def test_random_operations_are_unchecked_and_hide_nothing():
    model = Around(sine, nn.Dropout()).train()
    report = audit_compile(model, rows(), backend="eager")
    assert (report.verdict, [x.op_type for x in report.unchecked]) == ("incomplete", ["dropout"])
    assert blamed(audit_compile(model, rows(), backend=SLIGHTLY_OFF)) == GUILTY


def test_state_that_cannot_be_restored_is_no_fault():
    calls = iter(range(1, 99))
    count = torch.compiler.disable(lambda: next(calls))
    assert audit_compile(lambda x: x * count(), rows(), backend="eager").verdict == "incomplete"


def test_a_failing_backend_is_shrunk_too():
    def backend(graph, example_inputs):
        if any(node.target is torch.sin for node in graph.graph.nodes):
            raise NotImplementedError("no sine")
        return graph

    (culprit,) = audit_compile(Around(sine), rows(), backend=backend).culprits
    assert (culprit.module, culprit.source) == ("block.0", line_of(sine, "torch.sin"))
    assert "no sine" in culprit.message


def test_a_failure_to_trace_names_its_line():
    def branch(x):
        if x.sum() > 0:
            return x * 2
        return x

    (culprit,) = audit_compile(Around(branch), rows(), backend="eager", fullgraph=True).culprits
    assert (culprit.module, culprit.source) == ("block.0", line_of(branch, "if"))


def test_nothing_compiled_is_not_clean():
    assert not audit_compile(Around(), rows(), disable=True).ok


def test_bad_arguments():
    with pytest.raises(TypeError, match="module is a str"):
        audit_compile("model", rows())
    with pytest.raises(TypeError, match="no option 'modus'"):
        audit_compile(Around(), rows(), modus="default")
    with pytest.raises(RuntimeError, match="Invalid backend"):
        audit_compile(Around(), rows(), backend="none")


def remembering(target):
    """That function keeps the last of its arguments from the first call of each graph."""

    def backend(graph, example_inputs):
        kept = []

        def stale(*args):
            kept.append(args[-1])
            return target(*args[:-1], kept[0])

        return replacing({target: stale})(graph, example_inputs)

    return backend


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Doing(lambda pair: torch.mul(*pair))

    def forward(self, x, gain):
        return self.block((x.sin(), gain)).cos()


def test_a_value_that_is_frozen_after_the_first_call():
    args, backend = (*rows(), torch.full((8,), 2.0)), remembering(torch.mul)
    assert audit_compile(Scaled(), args, calls=[], backend=backend).verdict == "clean"
    for calls, name in ((None, "call 3"), ([args, args, (args[0], args[1] + 1)], "call 4")):
        (culprit,) = audit_compile(Scaled(), args, calls=calls, backend=backend).culprits
        assert (culprit.module, culprit.cause) == ("block", "stale_value")
        assert f"output in {name}" in culprit.message


def test_later_calls_may_have_other_shapes_and_find_the_earlier_state():
    model = Around(nn.BatchNorm1d(8)).train()
    report = audit_compile(model, rows(), calls=[rows(9), rows(4)], backend="aot_eager")
    assert (report.verdict, model.block[0].num_batches_tracked) == ("clean", 0)
    assert "output in call 3" in [x.name for x in report.outputs]
    with pytest.raises(TypeError, match=r"calls\[0\] is a Tensor"):
        audit_compile(model, rows(), calls=list(rows()))


def test_a_result_that_shares_memory_with_a_buffer(tmp_path):
    class Prior(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("prior", torch.ones(8))

        def forward(self, x):
            return x.view(-1), torch.mul(self.prior, 1.0)

    model = nn.Sequential(Prior())
    assert audit_compile(model, rows(), backend="aot_eager").verdict == "clean"
    report = audit_compile(model, rows(), backend=replacing({torch.mul: lambda x, _: x}))
    assert [(x.module, x.cause) for x in report.culprits] == [("0", "shared_memory")]
    assert "shares memory with buffer 0.prior" in report.outputs[1].reason
    # Inside the model it does no harm.
    inner = Around(lambda x: torch.mul(x, 1.0))
    assert audit_compile(inner, rows(), backend=replacing({torch.mul: lambda x, _: x})).ok


@pytest.mark.skipif(sys.platform != "linux", reason="it needs fork")
def test_a_kernel_that_crashes_is_a_culprit():
    backend = replacing({torch.sin: lambda x: os.abort()})
    (culprit,) = audit_compile(Around(sine), rows(), backend=backend).culprits
    assert (culprit.module, culprit.cause, "SIGABRT" in culprit.message) == ("block.0", "crash", 1)


def test_the_backward_pass_runs_outside_autocast():
    def product(x):
        with torch.autocast("cpu", enabled=False):
            return x.float() @ torch.eye(8).cumsum(0).sin()

    with torch.autocast("cpu", torch.bfloat16):
        report = audit_compile(Around(product), rows(), backward=True, backend="aot_eager")
    assert blamed(report) == GUILTY


def test_a_backend_that_gives_the_same_memory_in_each_call():
    def backend(graph, _):
        kept = {}
        return lambda *xs: [kept.setdefault(n, y).copy_(y) for n, y in enumerate(graph(*xs))]

    with torch.no_grad():
        (culprit,) = audit_compile(Around(), rows(), backend=backend).culprits
    assert (culprit.module, culprit.cause) == ("last", "shared_memory")
