"""Run `python -m benchmarks.planted [SEEDS]` for the table in docs/sensitivity.md."""

import sys
from collections import Counter

from benchmarks.planted.faults import CASES
from benchmarks.planted.graphs import TYPES


def main(seeds: int = 40) -> None:
    print(f"| Planted | {' | '.join(TYPES)} |", "|---" * (1 + len(TYPES)) + "|", sep="\n")
    for name, case in CASES.items():
        cells = []
        for kind in TYPES:
            counts = Counter(filter(None, (case(seed, kind) for seed in range(seeds))))
            cells.append(", ".join(f"{n} {result}" for result, n in counts.most_common()))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
