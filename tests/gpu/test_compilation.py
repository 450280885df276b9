"""What Triton's compiler makes of the kernels, for GPUs that need not be here."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")


# One test, so that parallel workers do not each compile everything.
def test_compiled_kernels():
    environment = {name: x for name, x in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("compile_ahead.py")]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    report = json.loads(done.stdout)
    # The largest element, the sum and the result: each of the three passes compiles once.
    assert report.pop("softmax_variants") == {"rows": 3, "attention": 3, "pooling": 3}
    assert list(report) == ["sm_80", "sm_90", "gfx942"]
    for launches in report.values():
        check_target(launches)


def check_target(launches):
    hashing = launches.pop("rounding")  # its noise, unlike an offset, is computed in 32 bits
    assert [(x["kernel"], x["atomics"]) for x in hashing] == [("_update", [])] * 2
    everything = [launch for group in launches.values() for launch in group]
    kernels = {launch["kernel"] for launch in everything}
    assert kernels == {"_reduce", "_add_row_dots", "_update", "_sweep", "_summarise"}
    assert [launch["wide_loads"] > 0 for launch in launches["segment_sums"]] == [True] * 9
    assert [launch["wide_loads"] > 0 for launch in launches["masked_rows"]] == [True] * 11
    for launch in everything:
        assert not launch["atomics"]
        # No offset is computed in 32 bits. Only the lanes of a comparison count in them.
        counters = {"tensor<512xi32>"} if launch["kernel"] == "_summarise" else set()
        assert set(launch["narrow_arithmetic"]) == counters, launch
        if launch["kernel"] == "_sweep":  # neighbouring threads lie along the leading side
            assert set(launch["thread_orders"]) == {"1, 0"}
