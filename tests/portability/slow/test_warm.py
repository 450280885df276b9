import os
import re
import subprocess
import sys
from pathlib import Path

README = (Path(__file__).parents[3] / "README.md").read_text(encoding="utf-8")
EXAMPLE = re.findall(r"```python\n(import torch\n.*?)```", README, re.DOTALL)[0]
ASSERTIONS = """
import torch, leantensor as lt
for name in ("float16", "bfloat16", "float32", "float64", "int64", "bool", "complex64"):
    values = torch.randn(32, 32).to(getattr(torch, name))
    lt.assert_close(values, values.clone())
    try:
        lt.assert_close(values, torch.zeros_like(values))
    except AssertionError as error:
        assert "Mismatched elements" in str(error)
"""


def run(cache, *arguments):
    environment = os.environ | {"LEANTENSOR_CACHE_DIR": str(cache)}
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=900)


def imported(cache, script):
    done = run(cache, "-c", f"{script}\nimport sys; print(*sys.modules)")
    assert done.returncode == 0, done.stderr
    return set(done.stdout.split())


def test_small_assertions_import_nothing_slow(tmp_path):
    assert not imported(tmp_path, ASSERTIONS) & {"numba", "ml_dtypes"}


def test_after_warm_the_example_and_the_demo_compile_nothing(tmp_path):
    assert run(tmp_path, "-m", "leantensor", "warm").returncode == 0
    demo = "from leantensor.cli.main import run_command; assert run_command(['demo']) == 0"
    assert "numba" not in imported(tmp_path, EXAMPLE * 20 + demo)


def test_a_folder_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    done = run(tmp_path / "file" / "cache", "-m", "leantensor", "warm")
    assert done.returncode == 2
    assert "set LEANTENSOR_CACHE_DIR" in done.stderr
