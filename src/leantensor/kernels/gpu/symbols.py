"""Turn a formula, written once in plain Python, into a function that Triton kernels can call."""

import hashlib
import linecache
from collections.abc import Callable, Sequence
from typing import Any

import triton
import triton.language as tl


def _binary(template: str) -> Callable[..., "Symbol"]:
    return lambda self, *others: self.derive(template, *others)


class Symbol:
    """Stands for a block of values. Each operation on it adds a line to the function's source."""

    def __init__(self, name: str, lines: list[str]) -> None:
        self._name, self._lines = name, lines

    def __repr__(self) -> str:
        return self._name

    def derive(self, template: str, *others: Any) -> "Symbol":
        name = f"v{len(self._lines)}"
        self._lines.append(f"{name} = {template.format(*map(repr, (self, *others)))}")
        return Symbol(name, self._lines)

    __add__, __radd__ = _binary("{0} + {1}"), _binary("{1} + {0}")
    __sub__, __rsub__ = _binary("{0} - {1}"), _binary("{1} - {0}")
    __mul__, __rmul__ = _binary("{0} * {1}"), _binary("{1} * {0}")
    __truediv__, __or__, __neg__ = _binary("{0} / {1}"), _binary("{0} | {1}"), _binary("-{0}")
    __and__, __xor__ = _binary("{0} & {1}"), _binary("{0} ^ {1}")
    __rshift__, __lt__ = _binary("{0} >> {1}"), _binary("{0} < {1}")
    __eq__, __ne__ = _binary("{0} == {1}"), _binary("{0} != {1}")  # type: ignore[assignment]


def jit_formula(parameters: Sequence[str], formula: Callable[..., Sequence[Any]]) -> Any:
    """A Triton function of `parameters` that returns what `formula` makes of their symbols."""
    lines: list[str] = []
    results = formula(*(Symbol(name, lines) for name in parameters))
    body = "".join(f"    {line}\n" for line in [*lines, f"return {', '.join(map(repr, results))}"])
    name = f"formula_{hashlib.sha256(body.encode()).hexdigest()[:16]}"
    source, filename = f"def {name}({', '.join(parameters)}):\n{body}", f"<leantensor {name}>"
    # Triton compiles from source text, which it looks up as a debugger would.
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    namespace: dict[str, Any] = {"tl": tl, "__name__": __name__}
    exec(compile(source, filename, "exec"), namespace)
    return triton.jit(namespace[name])
