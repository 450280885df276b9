"""An earlier report, whose culprits and unchecked nodes a release has accepted.

Exporters number their names afresh, so nothing is matched by name. A place is a module and a file,
or else a node's rank among those with its operator and with the same operators before them.
"""

import json
import math
import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from leantensor.auditor.findings import Remark
from leantensor.auditor.report.data import ReportData
from leantensor.program.errors import list_names

Fields = Mapping[str, Any]
Report = TypeVar("Report", bound=ReportData)
_MOST_GROWTH = 30  # of its error; other inputs may well give a few times as much
_COME_AND_GO = ("Identity", "Cast", "Constant")


class Baseline:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"accept is a {type(path).__name__}; it must be a JSON report's path")
        self._path = os.fspath(path)
        try:
            saved = json.loads(Path(path).read_bytes())
            if saved["format"] != 1:
                raise ValueError
            places = _places(saved["nodes"])
            self._culprits = [_Mark(x, places) for x in saved["culprits"]]
            self._unchecked = {places[x["name"]] for x in saved["unchecked"]}
            self._outputs = {
                at for at, x in enumerate(saved["outputs"]) if x["status"] == "unchecked"
            }
            self._notes = set(map(_without_particulars, saved["notes"]))
            is_partial = saved.get("partial")
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise ValueError(
                f"accept is {self._path!r}; it must be a report that an audit wrote with --json"
            ) from None
        if is_partial:
            raise ValueError(f"accept is {self._path!r}, a partial report; it must be a whole one")

    def applied(self, report: Report, remarks: Sequence[Remark]) -> Report:
        """With its known culprits marked, and a failure for whatever else is new."""
        places, left, culprits = _places([vars(x) for x in report.nodes]), [*self._culprits], []
        for culprit in report.culprits:
            mark = _Mark(vars(culprit), places)
            if known := next((x for x in left if x.covers(mark)), None):
                left.remove(known)
            culprits.append(replace(culprit, is_accepted=known is not None))
        failures = [*report.failures, *self._news(report, places, remarks)]
        notes = [f"{len(left)} of the accepted culprits did not show."] * bool(left)
        notes = report.notes + notes * (not report.partial)
        if any(x.is_accepted and x.cause == "inconsistent" for x in culprits):
            notes.append(
                "An accepted fault of the cache can hide later ones that show in the same way."
            )
        return replace(
            report, culprits=culprits, failures=failures, notes=notes, accepted=self._path
        )

    def _news(
        self, report: ReportData, places: Mapping[str, object], remarks: Sequence[Remark]
    ) -> Iterator[str]:
        if report.partial:
            yield "a partial audit cannot show that nothing is new"
            return
        nodes = [x.name for x in report.unchecked if places[x.name] not in self._unchecked]
        outputs = (x for at, x in enumerate(report.outputs) if at not in self._outputs)
        if names := nodes or [x.name for x in outputs if x.status == "unchecked"]:
            yield f"unchecked now, and not in the accepted report: {list_names(names)}"
        allowed = ("clean",) if report.strict else ("clean", "incomplete")
        for remark in (x for x in remarks if x.allows not in allowed):
            if _without_particulars(remark.text) not in self._notes:
                yield f"new since the accepted report: {remark.text.rstrip('.')}"


class _Mark:
    """What is left of a culprit without its names and figures."""

    def __init__(self, culprit: Fields, places: Mapping[str, object]) -> None:
        self.kind, self.cause = culprit["kind"], culprit.get("cause")
        self.operator, error = culprit["op_types"][0], culprit["error"]
        self.error = float(error) if isinstance(error, int | float) else math.inf
        self.nodes = {places.get(x, x) for x in culprit["nodes"]}
        # Lines move whenever the file is edited, and folders differ between machines.
        file = re.split(r"[/\\]", culprit.get("source") or "")[-1].rpartition(":")[0]
        module = culprit.get("module")
        self.place = (module, file) if (module or file) and self.kind != "precision" else None

    def covers(self, other: "_Mark") -> bool:
        if self.kind != other.kind or self.cause not in (None, other.cause):
            return False
        if other.error > _MOST_GROWTH * self.error:
            return False
        if self.place and other.place:
            return (self.place, self.operator) == (other.place, other.operator)
        return other.nodes <= self.nodes


def _places(nodes: Sequence[Fields]) -> dict[str, object]:
    seen, places, origins = Counter[object](), dict[str, object](), dict[str, frozenset[str]]()
    for node in nodes:
        name, operator = node["name"], node["op_type"]
        before = frozenset[str]().union(*(origins.get(x, ()) for x in node.get("sources", ())))
        origins[name] = before if operator in _COME_AND_GO else frozenset([operator])
        seen[operator, before] += 1
        places[name] = operator, before, seen[operator, before]
    return places


def _without_particulars(text: str) -> str:
    return re.sub(r"'[^']*'|-?\d[\d.,]*(e-?\d+)?", "", text)
