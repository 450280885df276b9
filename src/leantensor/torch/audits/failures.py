"""An export or a compilation that fails, as a finding."""

import math
import re
import traceback
from collections.abc import Iterator, Sequence

from leantensor.auditor.findings import Fault, culprit_of
from leantensor.program.errors import one_line
from leantensor.program.nodes import Node, Place
from leantensor.torch.audits.eager.tape import Tape
from leantensor.torch.audits.places import Locator, is_users, lines_in

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_OPERATOR = re.compile(r"\b([A-Za-z_]\w*)(?:::|\.)(\w+)")


def causes(error: BaseException) -> list[BaseException]:
    """The innermost first."""
    chain = [error]
    while (cause := _cause(chain[0])) and cause not in chain:
        chain.insert(0, cause)
    return chain


def _cause(error: BaseException) -> BaseException | None:
    wrapped = getattr(error, "inner_exception", None) or error.__cause__
    return wrapped or (None if error.__suppress_context__ else error.__context__)


def explain(error: BaseException) -> str:
    root = causes(error)[0]
    paragraph = _COLOUR.sub("", str(root)).strip().partition("\n\n")[0]
    return f"{type(root).__name__}: {one_line(paragraph)}"


def blame_failure(
    error: BaseException, kind: str, doing: str, tape: Tape, locator: Locator
) -> Fault:
    """At the line that the error names, or else at the first use of the operator that it names."""
    done = [(x.place, "a value read by Python") for x in tape.escapes]
    done += [(x.place, x.op_type) for x in tape.nodes if x.op_type]
    place, op_type = next(_named(causes(error), done, tape.nodes, locator), (Place(), kind))
    node = Node(place.module or kind, op_type, (), (), place=place)
    text = f"{doing} fails: {explain(error)}"
    return Fault(culprit_of([node], kind, "failure", shapes="", error=math.inf, message=text), None)


def _named(
    chain: list[BaseException],
    done: list[tuple[Place, str]],
    nodes: Sequence[Node],
    locator: Locator,
) -> Iterator[tuple[Place, str]]:
    for error in chain:
        place = locator.among(list(traceback.walk_tb(error.__traceback__))[::-1])
        if place.module is not None:
            yield next((x for x in done if x[0] == place), (place, "a Python statement"))
    texts = [_COLOUR.sub("", str(error)) for error in chain]
    lines = [x for text in texts for x in lines_in(text) if is_users(x[0])]
    for file, line in lines:
        yield from (x for x in done if x[0].source == f"{file}:{line}")
    for space, name in _OPERATOR.findall(" ".join(texts).replace("torch.ops.", "")):
        matching = (x for x in nodes if x.op_type.startswith(f"{space}.{name}."))
        yield from ((x.place, x.op_type) for x in matching)
    for file, line in lines:  # A line without an operation belongs with the nearest one above it.
        above = [
            (int(number), place)
            for place, _ in done
            for name, _, number in [(place.source or "").rpartition(":")]
            if name == file
        ]
        nearest = min(above, key=lambda x: abs(x[0] - line), default=(0, Place()))[1]
        yield Place(nearest.module, f"{file}:{line}"), "a Python statement"
