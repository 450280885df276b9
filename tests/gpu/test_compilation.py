import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("triton")


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "gfx942"])
def test_every_kernel_compiles_and_the_segment_sum_loads_128_bits(target):
    environment = {name: x for name, x in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("compile_ahead.py"), target]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    launches = json.loads(done.stdout)
    assert {name for _, name, _, _ in launches} == {
        "_reduce",
        "_add_row_dots",
        "_update",
        "_sweep",
        "_summarise",
    }
    assert not any(atomics for *_, atomics in launches)
    assert [wide > 0 for label, _, wide, _ in launches if label.startswith("sum")] == [True] * 6
