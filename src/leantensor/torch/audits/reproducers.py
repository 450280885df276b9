"""Scripts that show a fault with PyTorch alone."""

import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.package.importer import sys_importer

from leantensor.arrays.torch_internals import format_imports, pytree
from leantensor.auditor.align.breaks import Break
from leantensor.auditor.report.data import Culprit, ReportData
from leantensor.auditor.report.evidence import Evidence
from leantensor.auditor.report.reproducers import tolerance_for
from leantensor.auditor.subject import Subject
from leantensor.program.errors import ModelError
from leantensor.program.values import Value
from leantensor.torch.audits.eager.operations import as_fx
from leantensor.torch.audits.values import to_tensor

_README = """\
{kind} fault: {message}

Operations: {operations}
Module:     {module}
Source:     {source}
Shapes:     {shapes}
PyTorch:    {version}

Run `python reproduce.py`. It exits with 1 while the fault shows, and with 0 once it is gone.
"""


class Excerpt(NamedTuple):
    """Some operations, and what they read."""

    graph: torch.fx.Graph
    inputs: Sequence[Any]


@dataclass(frozen=True)
class Script(Evidence):
    """The template gets the code of each function, whose inputs are saved under its name."""

    template: str
    functions: Callable[[], Mapping[str, Excerpt]]
    settings: Mapping[str, Any] = field(default_factory=dict)
    more_files: Callable[[], Mapping[str, bytes]] = dict

    def files(self, culprit: Culprit, report: ReportData) -> Iterator[tuple[str, bytes]]:
        import jinja2  # slow to import

        try:
            functions = self.functions()
        except LookupError as error:
            raise ModelError(f"it cannot be written as a script: {error}") from None
        if any(x.op == "get_attr" for each in functions.values() for x in each.graph.nodes):
            raise ModelError("its operations cannot be written as a script")
        codes = {name: x.graph.python_code("self") for name, x in functions.items()}
        used = {name: x for code in codes.values() for name, x in code.globals.items()}
        loader = jinja2.PackageLoader(__package__, "")
        environment = jinja2.Environment(
            loader=loader, trim_blocks=True, keep_trailing_newline=True
        )
        environment.filters["literal"] = ascii
        text = environment.get_template(self.template).render(
            imports=format_imports(used, sys_importer),
            code={name: x.src.strip() for name, x in codes.items()},
            tolerance=tolerance_for(self),
            **self.settings,
        )
        yield "reproduce.py", text.encode()
        yield from ((f"{name}.pt", saved(list(x.inputs))) for name, x in functions.items())
        yield from self.more_files().items()
        fields = vars(culprit) | {"operations": ", ".join(culprit.op_types)}
        readme = _README.format(version=torch.__version__, **fields)
        yield "README.txt", readme.encode(errors="backslashreplace")


def as_function(piece: Subject, *, gives_all: bool = False) -> Excerpt:
    """Of recorded nodes. It gives its first output, or a tuple of all."""
    graph = torch.fx.Graph()
    nodes = {name: graph.placeholder(f"input_{at}") for at, name in enumerate(piece.given)}
    for node in piece.nodes:
        made = as_fx(node, graph, [nodes[x] for x in node.inputs])
        nodes.update(zip(node.writes, made, strict=False))
    results = tuple(nodes[name] for name in piece.outputs)
    graph.output(results if gives_all else results[0])
    return Excerpt(graph, list(map(copied, piece.given.values())))


def piece_of_original(found: Break) -> Subject:
    """If it does nothing where the copy does something, it only passes a value on."""
    original, name = found.cursor.original, found.cursor.original.base(found.pair.theirs)
    piece = original.piece(found.skipped, name)
    piece.given = piece.given if found.skipped else {name: original.value(name)}
    return piece


def copied(value: Value) -> Tensor:
    return to_tensor(value, torch.device("cpu")).clone()


def saved(value: object) -> bytes:
    buffer = io.BytesIO()
    torch.save(pytree.tree_map_only(Tensor, _bare, value), buffer)
    return buffer.getvalue()


def _bare(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)
