"""ExecuTorch and LiteRT, with their own converters and runtimes."""

import runpy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from leantensor.backends.phone import Phone
from leantensor.torch import audit_export
from tests.cli.conftest import command  # noqa: F401
from tests.phones.slow.operations import OPERATIONS, Sweep, image
from tests.torch_audit.modules import line_of, reproduce

VENDORS = {"executorch": ".pte", "litert": ".tflite"}
BUILD = "from tests.phones.slow.test_phones import {0} as make"


class Upsampling(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def forward(self, x):
        return F.interpolate(x, scale_factor=self.factor, mode="bilinear")


def network(factor=2.0):
    torch.manual_seed(0)
    stem = nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU())
    head = nn.Conv2d(16, 16, 3), nn.Tanh(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 5)
    return nn.Sequential(stem, Upsampling(factor), *head).eval(), (torch.randn(1, 3, 14, 14),)


def assert_clean(report):
    assert (report.verdict, report.unchecked) == ("clean", []), str(report)


@pytest.mark.parametrize(("vendor", "stage"), [("executorch", "delegate"), ("litert", "converter")])
def test_the_resize_fault_is_named_alone_and_reproduces(vendor, stage, tmp_path):
    file = tmp_path / f"model{VENDORS[vendor]}"
    reports = [audit_export(*network(1.5), backend=vendor, f=file)]
    reports += [audit_export(*network(1.5), file)] * (vendor == "litert")
    place = "1", line_of(Upsampling.forward, "return"), stage
    for report in reports:
        assert [(x.module, x.source, x.stage) for x in report.culprits] == [place], str(report)
    shown = reproduce(*reports[-1].write_reproducers(tmp_path))
    assert (shown.returncode, "The fault shows." in shown.stdout) == (1, True), shown.stderr


@pytest.mark.parametrize(("vendor", "evidence"), [("executorch", "pieces"), ("litert", "taps")])
def test_a_sound_file_is_clean_and_one_with_other_weights_is_not(vendor, evidence, command):  # noqa: F811
    file, (module, args) = Path(f"model{VENDORS[vendor]}"), network()
    assert_clean(
        report := audit_export(module, args, backend=vendor, f=file, explore=3, max_error=1e-4)
    )
    assert (report.ok, len(report.exploration.sets)) == (True, 3)
    Path("build.py").write_text(BUILD.format("network"))
    status, out, _ = command(
        "audit", file, "--module", "build.py:make", "--json", "r.json", "--html", "r.html"
    )
    assert (status, f'"evidence": "{evidence}"' in Path("r.json").read_text()) == (0, True), out
    module[2].weight.data[3] *= -1
    report = audit_export(module, args, file)
    assert report.verdict == ("faulty" if vendor == "litert" else "unexplained")
    assert [x.module for x in report.culprits] == ["2"] * (vendor == "litert")
    assert audit_export(module, args, file, time_limit=1e-6).partial


class Masked(nn.Module):
    def forward(self, x, mask):
        return (x.tanh() + mask).softmax(-1)


def test_a_delegates_fault_in_a_file_is_told_from_an_infinite_mask(tmp_path, monkeypatch):
    file, args = tmp_path / "model.tflite", (torch.randn(5, 5), torch.full((5, 5), -np.inf).triu(1))
    audit_export(Masked(), args, backend="litert:xnnpack=on", f=file)
    assert_clean(audit_export(Masked(), args, file))

    def run(self, content, inputs, kernels, *, taps=False, real=Phone.run):
        found = real(self, content, inputs, kernels, taps=taps)
        for x in found.values() if taps and kernels == "xnnpack" else ():
            x[0, 0] = -np.inf if np.isinf(x).any() and x[0, 0] else x[0, 0]
        return found

    monkeypatch.setattr(Phone, "run", run)
    report = audit_export(Masked(), args, file)
    assert (report.culprits[0].op_types, report.culprits[0].stage) == (["ADD"], "delegate")
    folder = report.write_reproducers(tmp_path)[0]
    assert reproduce(folder).returncode == 0  # LiteRT itself does not have that fault.
    values = dict(np.load(folder / "values.npz"))
    np.savez(folder / "values.npz", **{n: -x if "tensor" in n else x for n, x in values.items()})
    assert "The fault shows." in reproduce(folder).stdout


@dataclass
class Holder:
    x: torch.Tensor


class Awkward(nn.Module):
    def forward(self, a, b, *, ids, scale):
        total = (a.mul_(scale) - b.T).tanh()
        return {"total": total, "again": total, "ids": ids + 1}


@pytest.mark.parametrize("vendor", VENDORS)
def test_arguments_as_people_pass_them(vendor, tmp_path):
    args, kwargs = (torch.randn(3, 5), torch.randn(3, 5).T), {"ids": torch.arange(4), "scale": 2.0}
    file = tmp_path / f"model{VENDORS[vendor]}"
    assert_clean(
        audit_export(Awkward(), args, kwargs=kwargs, backend=f"{vendor}:xnnpack=on", f=file)
    )
    if vendor == "litert":
        assert_clean(audit_export(Awkward(), args, file, kwargs=kwargs))
    with pytest.raises(TypeError, match="inside an object"):
        audit_export(Awkward(), (Holder(args[0]), args[1]), kwargs=kwargs, backend=vendor)


def test_an_int8_file_gets_its_losses_ranked(tmp_path):
    import litert_torch
    from ai_edge_quantizer import quantizer, recipe

    module, args = network()
    litert_torch.convert(module, args).export(str(tmp_path / "float.tflite"))
    sets = [(torch.randn(1, 3, 14, 14),) for _ in range(8)]
    made = quantizer.Quantizer(str(tmp_path / "float.tflite"), recipe.static_wi8_ai8())
    ranges = made.calibrate({"serving_default": [{"args_0": x.numpy()} for (x,) in sets]})
    made.quantize(ranges).export_model(str(tmp_path / "int8.tflite"))
    assert_clean(
        report := audit_export(module, args, tmp_path / "int8.tflite", inputs=sets, deep=1)
    )
    assert report.conversion.losses[0].impact is not None
    assert any(x.nodes[0].startswith("CONV_2D") for x in report.conversion.losses)
    assert (report.outputs[0].samples, 0 < report.outputs[0].error_to_original < 0.1) == (8, True)
    module[2].weight.data[:8] *= -1
    report = audit_export(module, sets[0], tmp_path / "int8.tflite")
    # The scale of the output was calibrated for the other weights.
    assert [x.module for x in report.culprits if x.cause != "saturation"] == ["2"], str(report)


FAULTS = {
    ("executorch", "bilinear, by a factor"): "delegate",
    ("executorch", "gelu, tanh"): "delegate",
    ("executorch", "pad, negative"): "kernel",
    ("litert", "bilinear, by a factor"): "converter",
    ("litert", "add, alpha"): "converter",
    ("litert", "flip"): "converter",
    ("litert", "topk"): "converter",
    ("litert", "nearest"): "converter",
    ("litert", "nearest, by a factor"): "converter",
    ("litert", "conv_transpose2d"): "converter",
}


@pytest.mark.parametrize("vendor", VENDORS)
def test_of_a_hundred_operations_the_others_are_right(vendor):
    names = [x for x in OPERATIONS if (vendor, x) not in FAULTS]
    report = audit_export(Sweep(names), image(), backend=vendor)
    assert (len(OPERATIONS), [(x.module, x.stage, x.message) for x in report.culprits]) == (100, [])
    assert_clean(report)


@pytest.mark.parametrize(("vendor", "name"), FAULTS)
def test_a_fault_of_the_sweep_is_named_and_shows_without_the_audit(vendor, name, tmp_path, capsys):
    report = audit_export(Sweep([name]), image(), backend=f"{vendor}:xnnpack=on")
    assert [x.stage for x in report.culprits] == [FAULTS[vendor, name]], str(report)
    with pytest.raises((SystemExit, RuntimeError, TypeError, ValueError)) as raised:
        runpy.run_path(str(report.write_reproducers(tmp_path)[0] / "reproduce.py"))
    if report.culprits[0].cause == "refusal":
        assert raised.type.__name__ in report.culprits[0].message
    else:
        assert "The fault shows." in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("foreign.tflite --module build.py:make", "not a LiteRT model"),
        ("cut.tflite --module build.py:make", "truncated or damaged"),
        ("foreign.pte --module build.py:make", "not an ExecuTorch program"),
        ("absent.pte --module build.py:make", "absent.pte"),
        ("foreign.pte", "--module"),
        ("foreign.pte --module build.py:make --backend litert", "does not run"),
        ("--module build.py:make --backend litert:xnnpack=maybe", "xnnpack"),
    ],
)
def test_trouble_is_one_line(arguments, message, command):  # noqa: F811
    Path("build.py").write_text(BUILD.format("network"))
    Path("cut.tflite").write_bytes(b"\x20\0\0\0TFL3" + np.arange(9).tobytes()[:20])
    for name in ("foreign.tflite", "foreign.pte"):
        Path(name).write_text("Some words of text.")
    status, out, err = command("audit", *arguments.split())
    assert (status, out, len(err)) == (2, [], 1)
    assert message in err[0]
