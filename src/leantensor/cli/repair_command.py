"""The work of `leantensor repair`, apart from its options."""

from pathlib import Path

from leantensor.cli.repair_view import show_repair
from leantensor.cli.terminal import progress_bar
from leantensor.repairer.api import Job, run_repair


def repair_and_show(job: Job, json: Path | None, html: Path | None) -> bool:
    """Whether the model that was written passes."""
    job.check_destinations({"--json": json, "--html": html})
    with progress_bar(logs=True) as progress:
        report = run_repair(job, progress)
    try:  # A failure to write these does not lose the result.
        if json:
            report.to_json(json)
        if html:
            report.to_html(html)
    finally:
        show_repair(report)
    return report.ok
