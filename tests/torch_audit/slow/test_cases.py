"""Real faults of Inductor and of the default exporter, and right code that looks like them."""

import pytest
import torch
from torch import nn

from leantensor.torch import audit_compile, audit_export
from tests.torch_audit.modules import CASES, Around, blamed, line_of, load_case, reproduce, rows


@pytest.mark.parametrize("path", sorted(CASES.glob("*.py")), ids=lambda x: x.stem)
def test_a_known_fault_is_found_in_its_module_and_reproduced(path, tmp_path):
    case = load_case(path)
    if "aliases" in path.stem and torch.__version__ < (2, 14):
        assert audit_compile(*case["build"]()).verdict == "clean"  # It came with 2.14.
        return
    if case["KIND"] == "compile":
        (module, args), kind = case["build"](), "compile"
        calls = case["calls"](args) if "calls" in case else None
        with torch.autocast("cpu", enabled=case.get("AUTOCAST", False)):
            report = audit_compile(module, args, backward=case.get("BACKWARD", False), calls=calls)
    else:
        report = audit_export(*case["build"](), dynamo=case["DYNAMO"])
        kind = "export" if case["FAULT"] == "exporter" else "fusion"
    assert blamed(report) == [(kind, case["GUILTY_MODULE"])]
    (culprit,) = report.culprits
    assert culprit.source.startswith(f"{path}:")
    if kind == "compile":
        assert set(case["GUILTY"].split(", ")) <= set(culprit.op_types)
        if "calls" in case:
            return  # It has no stage and no reproducer.
        is_early = "decomposition" in path.stem or "grad" in path.stem
        assert ("AOTAutograd" if is_early else "Inductor") in culprit.message
    if culprit.cause == "crash":
        return  # How its reproducer ends is up to the heap.
    (folder,) = report.write_reproducers(tmp_path)
    result = reproduce(folder)
    assert (result.returncode, "Traceback" in result.stderr) == (1, False)


@pytest.mark.parametrize("autocast", [False, True])
def test_inductors_own_rounding_in_bfloat16_is_clean(autocast):
    dtype = torch.float32 if autocast else torch.bfloat16
    model = Around(nn.LayerNorm(8), lambda x: (x * 3 + 1).softmax(1) * x.exp()).to(dtype)
    with torch.autocast("cpu", enabled=autocast):
        assert audit_compile(model, (rows(64)[0].to(dtype),), backward=True).verdict == "clean"


def test_a_failure_of_the_default_exporter_names_its_line():
    def branch(x):
        if x.sum() > 0:
            return x * 2
        return x

    (culprit,) = audit_export(Around(branch), rows()).culprits
    assert (culprit.module, culprit.source) == ("block.0", line_of(branch, "if"))
