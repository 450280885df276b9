"""The report that users get."""

import os
from dataclasses import asdict, replace
from pathlib import Path
from typing import Self

from leantensor.auditor.report.data import ReportData
from leantensor.auditor.report.exploration import with_saved_inputs
from leantensor.auditor.report.page import render_notebook, render_page
from leantensor.auditor.report.reproducers import write_reproducers
from leantensor.auditor.report.screen import as_text, lines_of
from leantensor.files.destinations import to_strict_json, write_text

FORMAT = 1


class AuditReport(ReportData):
    __doc__ = ReportData.__doc__

    def to_json(self, path: str | os.PathLike[str] | None = None) -> str:
        """The whole report as strict JSON, also written to `path` if one is given."""
        public = {
            k: x
            for k, x in asdict(replace(self, _evidence=[], _found_inputs=[])).items()
            if k[0] != "_"
        }
        unchecked = [asdict(node) for node in self.unchecked]
        text = to_strict_json({"format": FORMAT, **public, "unchecked": unchecked, "ok": self.ok})
        if path is not None:
            write_text(path, text)
        return text

    def to_html(self, path: str | os.PathLike[str] | None = None) -> str:
        """The report as one page that works offline, also written to `path` if one is given."""
        text = render_page(self)
        if path is not None:
            write_text(path, text)
        return text

    def write_reproducers(self, path: str | os.PathLike[str]) -> list[Path]:
        """Write a new folder with a script for each culprit that has one, and return those."""
        return write_reproducers(self, path).folders

    def save_inputs(self, folder: str | os.PathLike[str] = ".") -> Self:
        """Write each failing set that `explore` found to a new file. The result names those."""
        return with_saved_inputs(self, folder, lambda name, path: f"{name}={os.fspath(path)!r}")

    def __str__(self) -> str:
        """What the command prints."""
        return as_text(lines_of(self))

    def __repr__(self) -> str:
        return f"<AuditReport of {self.model!r}, {as_text([next(lines_of(self))])}>"

    def _repr_html_(self) -> str:
        return render_notebook(self)

    def raise_if_failed(self) -> None:
        """For test suites: raise AssertionError, with the whole of `str(self)`, unless `ok`."""
        __tracebackhide__ = True
        if not self.ok:
            first = f"the audit of {self.model} on {self.backend} has the verdict {self.verdict!r}"
            raise AssertionError(f"{first}\n{self}")
