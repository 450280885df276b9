"""Scripts that show a fault with PyTorch alone."""

import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.package.importer import sys_importer
from torch.utils import _pytree as pytree

from leantensor.auditor.report.data import Culprit
from leantensor.auditor.report.evidence import Evidence
from leantensor.auditor.report.reproducers import tolerance_for
from leantensor.graph.structure import Graph
from leantensor.program.errors import ModelError
from leantensor.program.values import Value

_NO_GRAPH = Graph(opsets={}, ir_version=0)
_README = """\
{kind} fault: {message}

Operations: {operations}
Module:     {module}
Source:     {source}
Shapes:     {shapes}
PyTorch:    {version}

Run `python reproduce.py`. It exits with 1 while the fault shows, and with 0 once it is gone.
"""


@dataclass(frozen=True)
class Script:
    """`graph` and `inputs` are the culprit's operations, and what they read."""

    template: str
    graph: torch.fx.Graph
    inputs: Sequence[Any]
    settings: Mapping[str, Any]
    more_files: Callable[[], Mapping[str, bytes]] = dict


@dataclass(frozen=True)
class TorchEvidence(Evidence):
    script: Script | None = None

    @classmethod
    def of(
        cls,
        expected: Mapping[str, Value],
        got: Mapping[str, Value] | None,
        script: Script | None = None,
    ) -> Self:
        kept = {name: np.array(x) for name, x in expected.items()}  # a view could change later
        return cls(_NO_GRAPH, {}, kept, got, "torch", script)

    def own_files(self, culprit: Culprit) -> Iterator[tuple[str, bytes]]:
        import jinja2  # slow to import

        script = self.script
        if script is None or any(x.op == "get_attr" for x in script.graph.nodes):
            raise ModelError("its operations cannot be written as a script")
        code = script.graph.python_code("self")
        templates = jinja2.FunctionLoader(
            lambda name: resources.files(__package__).joinpath(name).read_text("utf-8")
        )
        environment = jinja2.Environment(
            loader=templates, trim_blocks=True, keep_trailing_newline=True
        )
        environment.filters["literal"] = ascii
        text = environment.get_template(script.template).render(
            imports=torch.fx.graph_module._format_import_block(code.globals, sys_importer),
            code=code.src.strip(),
            tolerance=tolerance_for(self),
            **script.settings,
        )
        yield "reproduce.py", text.encode()
        yield "inputs.pt", saved(list(script.inputs))
        yield from script.more_files().items()
        fields = vars(culprit) | {"operations": ", ".join(culprit.op_types)}
        readme = _README.format(version=torch.__version__, **fields)
        yield "README.txt", readme.encode(errors="backslashreplace")


def saved(value: object) -> bytes:
    buffer = io.BytesIO()
    torch.save(pytree.tree_map_only(Tensor, _bare, value), buffer)
    return buffer.getvalue()


def _bare(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)
