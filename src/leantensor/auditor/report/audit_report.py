"""The report that users get."""

import os
from dataclasses import asdict, replace
from pathlib import Path

from leantensor.auditor.report.data import ReportData
from leantensor.auditor.report.page import render_notebook, render_page
from leantensor.auditor.report.reproducers import write_reproducers
from leantensor.files.destinations import to_strict_json, write_text

FORMAT = 1
_MOST_RAISED = 10


class AuditReport(ReportData):
    __doc__ = ReportData.__doc__

    def to_json(self, path: str | os.PathLike[str] | None = None) -> str:
        """The whole report as strict JSON, also written to `path` if one is given."""
        public = {k: x for k, x in asdict(replace(self, _evidence=[])).items() if k[0] != "_"}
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

    def _repr_html_(self) -> str:
        return render_notebook(self)

    def raise_if_failed(self) -> None:
        """For test suites: raise AssertionError, with the verdict and the culprits, unless `ok`."""
        __tracebackhide__ = True
        if self.ok:
            return
        lines = [f"the audit of {self.model} on {self.backend} has the verdict {self.verdict!r}"]
        lines += self.failures[:_MOST_RAISED] + self.notes[: self.partial]
        for culprit in self.culprits[:_MOST_RAISED]:
            others = f" and {len(culprit.nodes) - 1} more" if len(culprit.nodes) > 1 else ""
            where = f"{culprit.nodes[0]} ({culprit.op_types[0]}){others}"
            lines.append(f"{culprit.kind} at {where}: {culprit.message}")
            lines += [f"  in {culprit.module or 'the model'}, at {culprit.source}"] * bool(
                culprit.source
            )
        if hidden := self.culprits[_MOST_RAISED:]:
            lines.append(f"and {len(hidden)} more")
        if not self.culprits:
            failed = [x for x in self.outputs if x.reason][:_MOST_RAISED]
            lines += [f"output {x.name!r} ({x.status}): {x.reason}" for x in failed]
        raise AssertionError("\n  ".join(lines))
