"""Run the benchmarks named on the command line, or all; print them and write them into the docs."""

import compileall
import multiprocessing
import os
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor

import leantensor
from benchmarks.harness import run_suite
from benchmarks.publishing import HEADER, format_row, publish

SUITES = (
    "audit",
    "large_audits",
    "ports",
    "repair",
    "shipping",
    "language",
    "gguf_files",
    "cold_start",
    "comparison",
    "diff",
    "segment",
    "training",
    "small_calls",
    "sparse",
    "masked",
    "attention",
    "under_jit",
    "keras_step",
    "executor",
    "fusing",
    "scaling",
    "rounding",
    "sharding",
)
APART = ("phones",)  # These need the environment of `make test-phones`.


def main() -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    if unknown := set(sys.argv[1:]) - {*SUITES, *APART}:
        sys.exit(f"no benchmark {unknown.pop()!r}; there are {', '.join(SUITES)}")
    # As pip does for the peers. An editable install would be compiled in each timed process.
    compileall.compile_dir(leantensor.__path__[0], quiet=1)
    print(*HEADER, sep="\n")
    for suite in sys.argv[1:] or SUITES:
        # A process and an empty kernel cache each, so that no suite inherits from another.
        with (
            tempfile.TemporaryDirectory() as os.environ["LEANTENSOR_CACHE_DIR"],
            ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
        ):
            rows = pool.submit(run_suite, suite).result()
        print(*map(format_row, rows), sep="\n", flush=True)
        publish(suite, rows)


if __name__ == "__main__":
    main()
