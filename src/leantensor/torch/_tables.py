"""Which tables lie in a parameter. Optimisers see only parameters, and ask here."""

import itertools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

# Modules, not their weights: copying, `to()` and sharding may each put a new weight in a module.
_modules: WeakValueDictionary[int, Any] = WeakValueDictionary()
_FORMAT = 1


class TableShape(NamedTuple):
    name: str  # its number, if it was given none
    rows: int
    width: int


def rows_by_name(stacked: Sequence[TableShape]) -> dict[str, range]:
    ends = itertools.accumulate(table.rows for table in stacked)
    return {x.name: range(end - x.rows, end) for x, end in zip(stacked, ends, strict=True)}


def register_table(module: Any) -> None:
    _modules[id(module)] = module


def modules_by_parameter() -> dict[int, Any]:
    """Our embedding modules by the `id` of their parameters. Of two that share one, the sparse."""
    live = [reference() for reference in _modules.valuerefs()]  # a copy, as threads may add some
    modules = sorted(filter(None, live), key=lambda module: bool(module.sparse))
    return {id(parameter): module for module in modules for parameter in module.parameters()}


def encode_layout(tables: Sequence[TableShape]) -> str:
    return json.dumps({"format": _FORMAT, "tables": tables}, separators=(",", ":"))


def decode_layout(text: str | bytes, name: str) -> list[TableShape]:
    try:
        stored = json.loads(text)
        if (version := stored["format"]) == _FORMAT:
            return [
                TableShape(str(key), int(rows), int(width)) for key, rows, width in stored["tables"]
            ]
    except (ValueError, TypeError, KeyError):
        raise ValueError(f"{name} is damaged; it must be a layout that leantensor saved") from None
    raise ValueError(
        f"{name} has format {version!r}; this version of leantensor reads format {_FORMAT}, so "
        "upgrade it"
    )


def check_layout(saved: Sequence[TableShape], own: Sequence[TableShape], name: str) -> None:
    """A table without a name matches any name."""

    def matches(a: TableShape, b: TableShape) -> bool:
        return a[1:] == b[1:] and (a.name == b.name or a.name.isdigit() or b.name.isdigit())

    if len(saved) != len(own) or not all(map(matches, saved, own)):
        raise ValueError(
            f"{name} is of the tables {describe(saved)}; it must be of {describe(own)}, in that "
            "order, or their rows would be mixed"
        )


def describe(tables: Sequence[TableShape]) -> str:
    return f"[{', '.join(f'{name}: {rows} × {width}' for name, rows, width in tables)}]"
