"""A script that shows a wrong operator of a file with LiteRT alone."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib import resources

import numpy as np

from leantensor.auditor.report.data import Culprit, ReportData
from leantensor.auditor.report.evidence import Evidence
from leantensor.auditor.report.reproducers import tolerance_for
from leantensor.formats.tflite.file import TfliteFile
from leantensor.program.values import Value

_README = """\
{nodes[0]}: {message}

Shapes: {shapes}

Run `python reproduce.py`. It exits with 1 while the fault shows, and with 0 once it is gone.
The right values go with the inputs that the operator had, so mending an earlier one outdates them.
"""


@dataclass(frozen=True)
class FileEvidence(Evidence):
    """The whole file is kept, since a delegate chooses its kernels by what lies around a node."""

    file: TfliteFile
    inputs: Sequence[Value]  # as the file stores them
    tensors: Sequence[int]  # the operator's results
    xnnpack: bool

    def files(self, culprit: Culprit, report: ReportData) -> Iterator[tuple[str, bytes]]:
        arrays = {
            f"input_{at}": x for at, x in zip(self.file.inputs.values(), self.inputs, strict=True)
        }
        arrays |= {
            f"tensor_{at}": x for at, x in zip(self.tensors, self.expected.values(), strict=True)
        }
        np.savez(
            buffer := io.BytesIO(), xnnpack=self.xnnpack, tolerance=tolerance_for(self), **arrays
        )
        yield (
            "reproduce.py",
            resources.files(__package__).joinpath("reproduce.py.jinja").read_bytes(),
        )
        yield "model.tflite", bytes(self.file.content)
        yield "values.npz", buffer.getvalue()
        yield "README.txt", _README.format(**vars(culprit)).encode(errors="backslashreplace")
