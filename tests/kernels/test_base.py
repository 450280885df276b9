import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import leantensor as lt
from leantensor.kernels.cpu import masked
from leantensor.kernels.cpu.base import cache
from leantensor.kernels.cpu.base.launch import events, kernel
from leantensor.kernels.cpu.base.memory import itemsize, read, write
from tests.support import posix_only

WORK = """
import os, sys
import numpy as np
def work():
    import leantensor as lt
    from leantensor.kernels.cpu.base.launch import events
    events.clear()
    lt.set_num_threads(2)
    table = np.ones((1000, 65), np.float32)[:, 1:]  # for which no plan is made: one kernel
    ids = np.arange(64000).reshape(2000, 32) % 1000
    assert (lt.embedding_bag(ids, table, mode="sum") == 32).all()
    return sorted({way for _, way in events})
def in_child(job):
    if not (child := os.fork()):
        print(job(), flush=True)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
"""


def run_python(script, **environment):
    done = subprocess.run(
        [sys.executable, "-c", WORK + textwrap.dedent(script)],
        # A Dask cluster in an earlier test leaves both at 1.
        env=os.environ | {"OMP_NUM_THREADS": "2", "MKL_NUM_THREADS": "2"} | environment,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_a_second_process_compiles_nothing_and_damage_is_repaired(tmp_path):
    script = "print(work(), 'numba' in sys.modules)"
    cache = {"LEANTENSOR_CACHE_DIR": str(tmp_path)}
    assert run_python(script, **cache) == ["['compiled', 'pool'] True"]
    assert run_python(script, **cache) == ["['loaded', 'pool'] False"]
    (stored,) = tmp_path.iterdir()
    stored.write_bytes(stored.read_bytes()[:-100])
    assert run_python(script, **cache) == ["['compiled', 'pool'] True"]


def test_an_unwritable_cache_folder_is_no_error(tmp_path):
    (tmp_path / "file").touch()
    folder = str(tmp_path / "file" / "cache")
    assert run_python("print(work())", LEANTENSOR_CACHE_DIR=folder) == ["['compiled', 'pool']"]


@posix_only
def test_a_forked_child_runs_in_parallel():
    assert run_python("work(); in_child(work)") == ["['pool']"]


@pytest.mark.skipif(sys.platform != "linux", reason="OpenMP is borrowed on Linux only")
def test_torchs_threads_are_borrowed_but_never_in_a_child():
    script = """
    import torch
    work()
    print(work(), flush=True)
    in_child(work)
    in_child(lambda: int(torch.ones(1 << 22).sum()))
    print(work())
    """
    assert run_python(script) == ["['openmp']", "['pool']", str(1 << 22), "['openmp']"]


@posix_only
def test_a_child_that_imports_us_after_torch_has_used_threads():
    script = "import torch; torch.ones(1 << 22).sum(); in_child(lambda: work()[-1])"
    assert run_python(script) == ["pool"]


def test_several_python_threads_at_once():
    table = np.random.default_rng(0).integers(-9, 9, (500, 64)).astype(np.float32)

    def job(seed):
        ids = np.random.default_rng(seed).integers(0, 500, (400, 32))
        return np.array_equal(lt.embedding_bag(ids, table, mode="sum"), table[ids].sum(axis=1))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(job, range(64)))


@pytest.mark.parametrize(
    ("size", "count", "serial"), [(100, 4, True), (10**6, 1, True), (10**6, 4, False)]
)
def test_small_inputs_and_one_thread_run_serially(threads, size, count, serial):
    threads(count)
    events.clear()
    lt.compare(np.ones(size), np.ones(size))
    assert (events["_summarise", "serial"] == 1) == serial
    assert lt.get_num_threads() == count


@pytest.mark.parametrize(("count", "error"), [(0, ValueError), (1.5, TypeError), (True, TypeError)])
def test_bad_thread_counts(count, error):
    with pytest.raises(error, match=f"count must be.*{count}"):
        lt.set_num_threads(count)


@kernel
def _copy(task, out, source, count):
    for start in range(0, count, 8):
        values = read(source + start, itemsize(source), count - start, 8)
        write(out + start, itemsize(out), count - start, values, 8)


def converted(source, dtype):
    out = np.empty(source.shape, dtype)
    _copy(1, out, source, source.size)
    return out


def check_half_conversions():
    for dtype in (np.float16, ml_dtypes.bfloat16):
        every = np.arange(2**16, dtype=np.uint16).view(dtype)
        wide = converted(every, np.float32)
        with np.errstate(all="ignore"):
            np.testing.assert_array_equal(wide, every.astype(np.float32))
            ties = wide[:-1] / 2 + wide[1:] / 2
            values = np.concatenate([wide, ties, np.nextafter(ties, 0), np.float32([65520, 1e9])])
            expected = values.astype(dtype).astype(np.float32)
        np.testing.assert_array_equal(converted(values, dtype).astype(np.float32), expected)


def test_half_precision_converts_as_numpy_does():
    check_half_conversions()


def test_half_precision_on_a_processor_without_extensions():
    script = "from tests.kernels.test_base import *; check_half_conversions(); print(work()[-1])"
    assert run_python(script, NUMBA_CPU_NAME="generic") == ["pool"]


@pytest.mark.parametrize("name", ["float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "int4"])
def test_one_byte_formats(name):
    every = np.arange(16 if name == "int4" else 256, dtype=np.uint8).view(getattr(ml_dtypes, name))
    np.testing.assert_array_equal(converted(every, np.float32), every.astype(np.float32))


@posix_only
def test_two_thousand_interrupts_leave_the_heap_and_the_results_whole():
    script = """
    import random, signal
    import leantensor as lt
    from leantensor.kernels.cpu.base.launch import events
    lt.set_num_threads(2)
    table, ids = np.ones((1000, 64), np.float32), np.arange(8000) % 1000
    x, mask = np.ones((2000, 128), np.float32), np.ones((2000, 1), bool)
    sums = [
        lambda: lt.sparse_segment_sum(table, ids.copy(), np.arange(8000) // 4) == 4,
        lambda: lt.masked.sum(x.copy(), mask, 1) == 128,
    ]
    def check():
        sums.reverse()  # or on a busy machine the second would never begin
        assert all(each().all() for each in sums)
    check()
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    random.seed(0)
    for _ in range(2000):
        try:
            signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 1e-3))
            while signal.getitimer(signal.ITIMER_REAL)[0]:
                check()
        except KeyboardInterrupt:
            pass
    check()
    print("torch" in sys.modules, events["_reduce", "pool"] > 100, events["_sweep", "pool"] > 10)
    """
    assert run_python(script) == ["False True True"]


@posix_only
def test_an_interrupt_while_compiling_breaks_no_later_call(tmp_path):
    script = """
    import signal
    import leantensor.segment.bags
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        work()
    except KeyboardInterrupt:
        print(work())
    """
    assert run_python(script, LEANTENSOR_CACHE_DIR=str(tmp_path)) == ["['pool']"]


def test_a_kernel_is_stale_only_when_a_source_that_it_reaches_changes(monkeypatch):
    def fingerprint(edited):
        with monkeypatch.context() as patch:
            read = Path.read_bytes
            patch.setattr(Path, "read_bytes", lambda x: read(x) + b"#" * x.match(edited))
            return cache._fingerprint.__wrapped__(masked.__file__)

    reached = ["cpu/masked.py", "cpu/rows.py", "masked_formulas.py", "base/compiler.py"]
    reached += ["arrays/dtypes.py", "numba/_version.py"]
    assert len({fingerprint(name) for name in [*reached, "nothing"]}) == len(reached) + 1
    assert fingerprint("gpu/*.py") == fingerprint("cpu/update.py") == fingerprint("nothing")


def test_replaced_and_unused_kernels_are_removed(tmp_path):
    replaced, other_type, other_install, unused, used, new = (
        tmp_path / f"double-{n}.kernel" for n in range(6)
    )
    cache.write(replaced, b"old", "here.py", "float32")
    cache.write(other_type, b"code", "here.py", "float16")
    cache.write(other_install, b"code", "there.py", "float32")
    for path in (unused, used):
        cache.write(path, b"code", path.name, "float32")
    for path in (unused, used, notes := tmp_path / "notes.txt"):
        path.touch()
        os.utime(path, (0, 0))
    assert cache.read(used) == b"code"
    cache.write(new, b"new", "here.py", "float32")
    assert set(tmp_path.iterdir()) == {other_type, other_install, used, new, notes}


@posix_only
def test_handlers_that_faulthandler_has_chained_survive_a_step_and_a_write(tmp_path):
    script = f"""
    import faulthandler, signal
    import leantensor as lt
    from leantensor.files.termination import unwinding_on_termination
    signal.signal(signal.SIGUSR1, lambda *_: print("handled"))
    with open({str(tmp_path / "log")!r}, "w") as log:
        faulthandler.register(signal.SIGUSR1, log, chain=True)
        faulthandler.register(signal.SIGTERM, log)
        with unwinding_on_termination():
            lt.optim.SGD([np.ones(3)], lr=1).step([np.ones(3)])
        for number in (signal.SIGUSR1, signal.SIGUSR1, signal.SIGTERM):
            signal.raise_signal(number)
    """
    assert run_python(script) == ["handled"] * 2
    assert (tmp_path / "log").read_text().count("most recent call first") == 3
