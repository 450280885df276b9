"""The report that users get."""

import json
import os
from dataclasses import asdict, replace

from leantensor.auditor.report.screen import as_text
from leantensor.files.destinations import to_strict_json, write_text
from leantensor.repairer.report import phrases
from leantensor.repairer.report.data import RepairData
from leantensor.repairer.report.page import render_page
from leantensor.repairer.report.screen import lines_of

FORMAT = 1


class RepairReport(RepairData):
    __doc__ = RepairData.__doc__

    def to_json(self, path: str | os.PathLike[str] | None = None) -> str:
        """The whole report as strict JSON, also written to `path` if one is given."""
        fields = asdict(replace(self, audit=None))  # type: ignore[arg-type]
        audit = json.loads(self.audit.to_json())
        return _written(to_strict_json({"format": FORMAT, **fields, "audit": audit}), path)

    def to_html(self, path: str | os.PathLike[str] | None = None) -> str:
        """The report as one page that works offline, also written to `path` if one is given."""
        return _written(render_page(self), path)

    def __str__(self) -> str:
        """What the command prints."""
        return as_text(lines_of(self))

    def __repr__(self) -> str:
        return f"<RepairReport of {self.model!r}, {phrases.verdict(self).upper()}>"

    def raise_if_failed(self) -> None:
        """For build scripts: raise AssertionError, with what remains, unless `ok`."""
        __tracebackhide__ = True
        if not self.ok:
            raise AssertionError(f"{self.output} is not mended\n{self}")


def _written(text: str, path: str | os.PathLike[str] | None) -> str:
    if path is not None:
        write_text(path, text)
    return text
