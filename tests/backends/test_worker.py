"""The life of a worker process."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import leantensor as lt
from leantensor.backends.worker import pool
from tests.backends.sabotaging import HANG, chain
from tests.graph.building import dense_layer, save
from tests.support import posix_only

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@posix_only
def test_running_out_of_memory_is_no_fault_of_a_node(sabotage):
    sabotage("os.kill(os.getpid(), signal.SIGKILL)")
    with pytest.raises(MemoryError, match="killed"):
        lt.audit(chain())


@pytest.mark.parametrize("seconds", ["soon", "0", "nan"])
def test_a_bad_deadline_is_refused(monkeypatch, seconds):
    monkeypatch.setenv("LEANTENSOR_HANG_SECONDS", seconds)
    with pytest.raises(ValueError, match="LEANTENSOR_HANG_SECONDS"):
        lt.audit(dense_layer())


def wait_for(condition):
    end = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.02)


def is_gone(pid):
    try:
        return "zombie" in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return True


@linux_only
@pytest.mark.parametrize("ending", ["SIGKILL", "SIGINT"])
def test_a_hung_worker_ends_with_an_unguarded_script(sabotage, tmp_path, ending):
    incidents, scratch = sabotage(HANG), tmp_path / "scratch"
    scratch.mkdir()
    script = (
        "import signal, sys, leantensor as lt;"
        "signal.signal(signal.SIGINT, signal.default_int_handler);"
        "sys.path.insert(0, sys.argv[2]); lt.audit(sys.argv[1])"
    )
    command = [sys.executable, "-c", script, save(chain(), tmp_path / "chain.onnx"), tmp_path]
    environment = {**os.environ, "TMPDIR": str(scratch)}
    with subprocess.Popen(command, env=environment, stderr=subprocess.DEVNULL) as parent:
        wait_for(lambda: incidents.exists() and incidents.read_text())
        parent.send_signal(getattr(signal, ending))
    wait_for(lambda: is_gone(int(incidents.read_text())))
    wait_for(lambda: not any(scratch.iterdir()))  # its folder goes just after it


def test_the_next_audit_reuses_the_worker(sabotage):
    runs = sabotage("pass")
    assert [lt.audit(chain()).verdict for _ in range(2)] == ["clean", "clean"]
    assert len(set(runs.read_text().split())) == 1


def test_a_note_comes_back_from_the_worker(sabotage):
    sabotage("self.notes.append('Mind the gap.')")
    report = lt.audit(chain(), backend="onnxruntime:threads=2")
    assert report.notes == ["Mind the gap."]


@pytest.mark.parametrize("wait", [0, 1])
def test_a_worker_that_started_early_serves_the_audit(wait):
    pool._stop_all()
    for _ in range(2):
        with pool.starting_early("onnxruntime"):
            pass
    (early,) = (x for x in pool._idle.values() if x.is_alive)
    time.sleep(wait)  # so that its answer lies in the pipe behind its greeting
    assert lt.audit(dense_layer()).verdict == "clean"
    assert early.models > 0
