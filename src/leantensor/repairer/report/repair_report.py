"""The report that users get."""

import json
import os
from dataclasses import asdict, replace

from leantensor.files.destinations import to_strict_json, write_text
from leantensor.repairer.report.data import RepairData
from leantensor.repairer.report.page import render_page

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

    def raise_if_failed(self) -> None:
        """For build scripts: raise AssertionError, with what remains, unless `ok`."""
        __tracebackhide__ = True
        if not self.ok:
            raise AssertionError("\n  ".join([f"{self.output} is not mended", *self.remaining]))


def _written(text: str, path: str | os.PathLike[str] | None) -> str:
    if path is not None:
        write_text(path, text)
    return text
