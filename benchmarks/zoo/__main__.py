"""Audit the models named on the command line, or all, and write the table in docs/zoo.md."""

import argparse
import json
import operator
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.zoo.cache import FOLDER
from benchmarks.zoo.catalogue import ENTRIES, Entry

PAGE = Path(__file__).parents[2] / "docs" / "zoo.md"
HEADER = [
    "| Name | Model | Job | Exporter | Form | Nodes | Verdict | Error | To original |",
    "|---|---|---|---|---|--:|---|--:|--:|",
]
_START, _END = "<!-- measured -->", "<!-- end -->"


def audit(entry: Entry, explore: int) -> dict[str, Any]:
    """The JSON report. What the command prints is kept beside it."""
    report = FOLDER / "reports" / f"{entry.name}.json"
    report.parent.mkdir(parents=True, exist_ok=True)
    report.unlink(missing_ok=True)
    command = [sys.executable, "-m", "leantensor", "audit", entry.model(), "--json", report]
    command += ["--inputs", entry.inputs(), "--backend", entry.backend, "--explore", str(explore)]
    command += ["--original", entry.original()] if entry.original else []
    log = report.with_suffix(".txt")
    with log.open("w") as output:
        subprocess.run(command, stdout=output, stderr=output, check=False)
    if not report.exists():
        sys.exit(f"The audit of {entry.name} wrote no report: see {log}")
    return json.loads(report.read_text())


def _worst(report: dict[str, Any], field: str) -> str:
    errors = [float(x[field]) for x in report["outputs"] if x[field] is not None]
    return f"{max(errors):.2g}" if errors else ""


def format_row(entry: Entry, report: dict[str, Any]) -> str:
    unchecked = sum(node["status"] == "unchecked" for node in report["nodes"])
    cells = (
        *(f"`{entry.name}`", entry.family, entry.job, entry.exporter, entry.form),
        f"{len(report['nodes']):,}",
        f"`{report['verdict']}`" + (f", {unchecked} unchecked" if unchecked else ""),
        *(_worst(report, field) for field in ("error", "error_to_original")),
    )
    return f"| {' | '.join(cells)} |"


def publish(name: str, row: str) -> None:
    """The other models keep their rows."""
    before, _, rest = PAGE.read_text().partition(_START)
    old, _, after = rest.partition(_END)
    rows = {found[1]: found[0] for found in re.finditer(r"^\| `(\w+)` .*", old, re.MULTILINE)}
    rows[name] = row
    table = "\n".join([*HEADER, *(rows[each] for each in ENTRIES if each in rows)])
    PAGE.write_text(f"{before}{_START}\n{table}\n{_END}{after}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--explore", type=int, default=0, help="The table is then left as it is.")
    names, explore = operator.attrgetter("names", "explore")(parser.parse_args())
    if unknown := set(names) - ENTRIES.keys():
        sys.exit(f"There is no model {min(unknown)!r}. Choose from: {', '.join(ENTRIES)}")
    print(*HEADER, sep="\n")
    surprises = []
    for name in names or ENTRIES:
        entry = ENTRIES[name]
        report = audit(entry, explore)
        row = format_row(entry, report)
        print(row, flush=True)
        if not explore:
            publish(name, row)
        allowed = (*entry.verdicts, *["faulty"] * bool(explore and entry.fails_a_search))
        surprises += [name] if report["verdict"] not in allowed else []
    if surprises:
        sys.exit(f"Unconfirmed verdicts: {', '.join(surprises)}. See {FOLDER / 'reports'}")


if __name__ == "__main__":
    main()
