"""Real faults of Inductor and of the default exporter, and right code that looks like them."""

import pytest
import torch
from torch import nn

from leantensor.torch import audit_compile, audit_export
from tests.torch_audit.modules import CASES, Around, blamed, line_of, load_case, reproduce, rows


@pytest.mark.parametrize("path", sorted(CASES.glob("*.py")), ids=lambda x: x.stem)
def test_a_known_fault_is_found_in_its_module_and_reproduced(path, tmp_path):
    case = load_case(path)
    if case["KIND"] == "compile":
        report, kind = audit_compile(*case["build"]()), "compile"
    else:
        report = audit_export(*case["build"](), dynamo=case["DYNAMO"])
        kind = "export" if case["FAULT"] == "exporter" else "fusion"
    assert blamed(report) == [(kind, case["GUILTY_MODULE"])]
    (culprit,) = report.culprits
    assert culprit.source.startswith(f"{path}:")
    if kind == "compile":
        assert set(case["GUILTY"].split(", ")) <= set(culprit.op_types)
        assert ("AOTAutograd" if "decomposition" in path.stem else "Inductor") in culprit.message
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
