"""Write measured rows into docs/benchmarks.md, and chart the headline ones."""

import math
import os
import platform
import re
from html import escape
from pathlib import Path

from benchmarks.harness import Row

DOCS = Path(__file__).parents[1] / "docs"
_COLUMNS = ("Work", "Peer", "Ours", "Theirs", "Ratio", "Extra memory")
HEADER = [f"| {' | '.join(_COLUMNS)} | Target | Compiling |", "|---" * 8 + "|"]
# Rows that check how the work scales, or that a mean sums up. They are printed, not published.
_DETAILS = re.compile(
    r"ten times|same ids|one tensor|100,000 nodes|shape 10|half a second|the live set|one bag of"
    r"|(sum|mean)(, bfloat16)?, [\d,]+ × \d+ .*torch `embedding_bag`"
    r"|unrelated|broadcast|float16 and float32|GiB, float32|channels first"
)
# The start of a row's work, with the label that it has in the chart.
_HEADLINES = {
    "`assert_close`, 2 × 256 MiB, failing": "assert_close, failing, against torch",
    "confusion counts": "confusion counts, against searchsorted",
    "lazy Adam step, 1M × 64, uniform": "lazy Adam step, against SparseAdam",
    "`numpy` backend, MiniLM 4": "MiniLM on NumPy, against onnx.reference",
    "`leantensor audit`, MiniLM 2": "audit of MiniLM, against Polygraphy",
    "masked batch norm, forward and backward, channels last": "batch norm, against torch.compile",
    "masked mean over time, channels last": "masked mean, against torch.compile",
    "sparse add, 2M": "sparse add, against SciPy",
    "`embedding_bag` mean, geometric": "embedding_bag mean, against torch",
    "`embedding_bag` sum, geometric": "embedding_bag sum, against torch",
}


def format_row(row: Row) -> str:
    """For the terminal, with the target."""
    aims = [f"{row.target:.3g}×"] if row.target else []
    aims += [f"{row.most_mib:,.0f} MiB"] if row.most_mib else []
    compiling = f"{row.compile_seconds:.1f} s" if row.compile_seconds else ""
    return f"{_published(row)} {', '.join(aims)}{' missed' * (not row.met)} | {compiling} |"


def _published(row: Row) -> str:
    digits = (0 if x >= 100 else 1 if x >= 10 else 2 for x in (row.ours, row.theirs))
    times = (f"{x:,.{n}f} {row.unit}" for x, n in zip((row.ours, row.theirs), digits, strict=True))
    extra = "" if row.extra_mib is None else f"{row.extra_mib:,.1f} MiB"
    return f"| {' | '.join((row.work, row.peer, *times, f'{row.ratio:.2f}×', extra))} |"


def publish(suite: str, rows: list[Row]) -> None:
    """Replace the suite's table, or add a section for it."""
    main, start = DOCS / "benchmarks.md", f"<!-- {suite} -->"
    page = next((x for x in DOCS.glob("*.md") if start in x.read_text()), main)
    text = page.read_text()
    if start not in text:
        text += f"\n## {suite.replace('_', ' ').capitalize()}\n\n{start}\n<!-- end -->\n"
    lines = [line for line in map(_published, rows) if not _DETAILS.search(line)]
    table = "\n".join([f"| {' | '.join(_COLUMNS)} |", "|---" * len(_COLUMNS) + "|", *lines])
    before, _, rest = text.partition(start)
    after = rest[rest.index("<!-- end -->") :]
    page.write_text(f"{before}{start}\n{table}\n\nMeasured on {_hardware()}.\n{after}")
    (DOCS / "images" / "speed.svg").write_text(_chart(main.read_text().splitlines()))


def _hardware() -> str:
    from leantensor.kernels.cpu.base.host import host

    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cores = len(os.sched_getaffinity(0))
    return f"{cores} cores of {named[1] if named else platform.machine()} ({host().cpu})"


def _chart(lines: list[str]) -> str:
    cells = [line[2:].split(" | ") for line in lines if line.startswith("| ")]
    bars = [
        (label, float(row[4].rstrip("×")))
        for start, label in _HEADLINES.items()
        for row in cells
        if row[0].startswith(start)
    ]
    even, per_decade, height = 350, 150, 24 * len(bars) + 56
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="740" height="{height}" '
        'font-family="sans-serif" font-size="13" fill="#1c2128">',
        '<rect width="100%" height="100%" rx="6" fill="#fff"/>',
        '<text x="12" y="22" font-weight="bold">Times as fast as the peer (log scale)</text>',
    ]
    for number, (label, ratio) in enumerate(sorted(bars, key=lambda bar: -bar[1])):
        y, end = 40 + 24 * number, even + per_decade * math.log10(ratio)
        colour = "#2563c9" if ratio >= 1 else "#c22a35"
        parts += [
            f'<text x="{even - 50}" y="{y + 13}" text-anchor="end">{escape(label)}</text>',
            f'<rect x="{min(even, end):.0f}" y="{y}" width="{abs(end - even):.0f}" height="17" '
            f'fill="{colour}"/>',
            f'<text x="{max(even, end) + 6:.0f}" y="{y + 13}">{ratio:.3g}×</text>',
        ]
    parts.append(f'<path d="M{even} 34V{height - 14}" stroke="#57606a"/></svg>')
    return "\n".join(parts) + "\n"
