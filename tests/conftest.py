import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
# Idle BLAS threads spin, and would take the core of the other test process.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import importlib.util

import pytest
from hypothesis import HealthCheck, settings

import leantensor as lt
from leantensor.kernels.cpu.base import patience

# Tests make few calls, and are about the specialised kernels. tests/kernels/test_cold_start.py
# holds the first calls' paths to those.
patience.CALLS = 0

# Triton reads this on import, and collecting any test may import it through PyTorch.
if importlib.util.find_spec("torch") and not importlib.import_module("torch").cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

# Seeded, and without deadlines: the first example of a test may compile a kernel.
settings.register_profile(
    "leantensor",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("leantensor")


@pytest.fixture
def threads(monkeypatch):
    """`lt.set_num_threads`, undone when the test ends."""
    monkeypatch.setattr("leantensor.kernels.cpu.base.threads._chosen_count", None)
    return lt.set_num_threads
