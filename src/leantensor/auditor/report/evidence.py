"""What it takes to show a fault again."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from leantensor.program.errors import ModelError
from leantensor.program.values import Values, count_bytes

if TYPE_CHECKING:
    from leantensor.auditor.report.data import Culprit, ReportData


@dataclass(frozen=True)
class Evidence:
    """Each format adds the culprit's nodes and their inputs."""

    expected: Values
    got: Values | None  # None if the runtime failed, crashed or hung

    @property
    def size(self) -> int:
        """Roughly the bytes that it keeps alive."""
        return 2 * count_bytes(list(self.expected.values()))

    def files(self, culprit: "Culprit", report: "ReportData") -> Iterator[tuple[str, bytes]]:
        """The names and contents of a reproducer's files."""
        raise ModelError("it has no nodes that could be run on their own")


@dataclass(frozen=True)
class FoundInputs:
    """A set that the search made up. `argument` is the one of an audit that takes it as a file."""

    content: Values | str
    argument: str | None = "inputs"
