"""The work of `leantensor repair`, apart from its options."""

from pathlib import Path

from leantensor.cli.terminal import progress_bar, say
from leantensor.repairer.api import run_repair
from leantensor.repairer.job import Job
from leantensor.repairer.report.screen import lines_of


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
        for line in lines_of(report):
            say(*line)
    return report.ok
