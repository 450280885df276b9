"""Run the benchmarks named on the command line, or all, and print a Markdown table."""

import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

from benchmarks.harness import Row, run_suite

SUITES = (
    "comparison",
    "segment",
    "training",
    "sparse",
    "masked",
    "executor",
    "fusing",
    "audit",
    "diff",
)
HEADER = "| Work | Peer | Ours | Theirs | Ratio | Target | Extra memory |\n" + "|---" * 7 + "|"


def format_row(row: Row) -> str:
    ours, theirs = (
        f"{x:,.{0 if x >= 100 else 1 if x >= 10 else 2}f} {row.unit}"
        for x in (row.ours, row.theirs)
    )
    aims = [f"{row.target:.3g}×"] if row.target else []
    aims += [f"{row.most_mib:,.0f} MiB"] if row.most_mib else []
    target = ", ".join(aims) + ("" if row.met else " **missed**")
    extra = "" if row.extra_mib is None else f"{row.extra_mib:,.1f} MiB"
    return (
        f"| {row.work} | {row.peer} | {ours} | {theirs} | {row.ratio:.2f}× | {target} | {extra} |"
    )


def main() -> None:
    os.environ["ORT_DISABLE_TELEMETRY"] = os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
    if unknown := set(sys.argv[1:]) - set(SUITES):
        sys.exit(f"no benchmark {unknown.pop()!r}; there are {', '.join(SUITES)}")
    print(HEADER)
    for suite in sys.argv[1:] or SUITES:
        # A process each, so that no suite inherits another's threads or heap.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            for row in pool.submit(run_suite, suite).result():
                print(format_row(row), flush=True)


if __name__ == "__main__":
    main()
