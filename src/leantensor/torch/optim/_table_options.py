"""A parameter group's record of the tables in its collections, and their options."""

import itertools
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from leantensor.optim._methods import Method, Options, checked_number
from leantensor.optim._saved_state import TABLE_LAYOUTS, TABLE_OPTIONS
from leantensor.optim._step import parameter_name
from leantensor.torch._tables import (
    TableShape,
    check_layout,
    decode_layout,
    encode_layout,
    modules_by_parameter,
    rows_by_name,
)

# These concern a parameter as a whole.
_NOT_BY_TABLE = {
    "capturable", "differentiable", "foreach", "fused", "initial_accumulator_value", "rounding",
}  # fmt: skip


def record_layouts(group: dict[str, Any]) -> None:
    """In the group, because that is what every kind of checkpoint and copy keeps."""
    modules = modules_by_parameter()
    stacks = [getattr(modules.get(id(x)), "_stacked_tables", ()) for x in group["params"]]
    group.pop(TABLE_LAYOUTS, None)  # the group may come from another optimiser
    if any(stacks):
        group[TABLE_LAYOUTS] = [encode_layout(tables) if tables else None for tables in stacks]


def keep_layouts(loaded: dict[str, Any], own: Options, group_number: int) -> None:
    """Refuse the state of other tables. That of 0.1.0 or of torch does not say what it is of."""
    pairs = zip(loaded.pop(TABLE_LAYOUTS, ()), own.get(TABLE_LAYOUTS, ()), strict=False)
    for position, (saved, layout) in enumerate(pairs):
        if saved and layout:
            name = f"the saved state of {parameter_name(own, group_number, position)}"
            check_layout(decode_layout(saved, name), _decoded(layout), name)
    if TABLE_LAYOUTS in own:
        loaded[TABLE_LAYOUTS] = own[TABLE_LAYOUTS]


def check_table_options(method: Method, group: dict[str, Any], defaults: Options) -> None:
    """Leave them by name, and with each rate as a factor of the group's, which schedulers move."""
    if (given := group.get(TABLE_OPTIONS)) is None:
        return
    if not isinstance(given, Mapping) or not all(isinstance(x, Mapping) for x in given.values()):
        raise TypeError(f"{TABLE_OPTIONS} is {given!r}; it must have a dict for each table")
    names = [x.name for layout in group.get(TABLE_LAYOUTS, ()) if layout for x in _decoded(layout)]
    allowed, checked = {*defaults, "lr_scale"} - _NOT_BY_TABLE, {}
    whole = method.recipe({**group, "capturable": False}, 1)
    for table, options in given.items():
        label, options = f"{TABLE_OPTIONS}[{table!r}]", dict(options)
        if str(table) not in names:
            raise ValueError(f"{label} names no table; this group's collections have {names}")
        if unknown := sorted(options.keys() - allowed):
            raise ValueError(f"{label} has {unknown}; it may have {', '.join(sorted(allowed))}")
        if "lr" in options:
            rate = checked_number(f"{label}['lr']", options.pop("lr"))
            if not (base := checked_number("lr", group["lr"])):
                raise ValueError(f"{label} has an lr, but the group's is 0; give it an lr_scale")
            options["lr_scale"] = rate / base
        checked_number(f"{label}['lr_scale']", options.get("lr_scale", 1))
        recipe = method.recipe({**_joined(group, options), "capturable": False}, 1)
        if extra := [key for key in recipe.states if key not in whole.states]:
            raise ValueError(
                f"{label} needs the state {extra}, which its group does not keep; switch that "
                "option on for the group, and off for the other tables"
            )
        checked[str(table)] = options
    group[TABLE_OPTIONS] = checked


def options_by_rows(group: Options) -> dict[int, list[tuple[range, Options]]]:
    """By the `id` of each parameter that has a table with options of its own."""
    if not (by_table := group.get(TABLE_OPTIONS)):
        return {}
    found = {}
    for parameter, layout in zip(group["params"], group[TABLE_LAYOUTS], strict=True):
        rows = rows_by_name(_decoded(layout)) if layout else {}
        if rows.keys() & by_table.keys():
            parts = []
            for options, alike in itertools.groupby(rows, lambda name: by_table.get(name, {})):
                spans = [rows[name] for name in alike]
                parts.append((range(spans[0].start, spans[-1].stop), _joined(group, options)))
            if parts[-1][0].stop != len(parameter):
                raise ValueError(
                    f"the parameter of the tables {list(rows)} has {len(parameter)} rows; it must "
                    f"have their {parts[-1][0].stop}"
                )
            found[id(parameter)] = parts
    return found


def _joined(group: Options, options: Options) -> Options:
    return {**group, **options, "lr": group["lr"] * options.get("lr_scale", 1)}


@lru_cache(maxsize=256)
def _decoded(layout: str) -> list[TableShape]:
    return decode_layout(layout, TABLE_LAYOUTS)
