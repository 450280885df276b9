"""A backend's spec, `name[:key=value,...]`, as text and as its parts."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import TypeAlias

from leantensor.program.errors import did_you_mean, list_names

OptionValues: TypeAlias = Mapping[str, tuple[str, ...] | type[int] | type[str]]

_LARGEST_COUNT = 4096
# No escapes, so that a Windows path stands as it is. Inside quotes, that quote is doubled.
_SETTING = re.compile(
    r"""\s*(?P<key>[^=,]*?)\s*
    (?:=\s*(?:(?P<quoted>"(?:[^"]|"")*"|'(?:[^']|'')*')\s*|(?P<plain>[^,]*)))?(?:,|\Z)""",
    re.VERBOSE,
)


def name_in(spec: str) -> str:
    if not isinstance(spec, str):
        raise TypeError(f"a backend is a string such as 'onnxruntime', not {type(spec).__name__}")
    return spec.partition(":")[0].strip()


def parse_options(spec: str, known: OptionValues) -> dict[str, str]:
    """Raises ValueError. A word without `=` goes on with the text before it: `HETERO:GPU,CPU`."""
    name, rest = name_in(spec), spec.partition(":")[2].strip()
    options: dict[str, str] = {}
    open_key = None
    while rest and (setting := _SETTING.match(rest)):
        rest = rest[setting.end() :]
        key, quoted, plain = setting.group("key", "quoted", "plain")
        if open_key and key and quoted is None and plain is None and key not in known:
            options[open_key] += f",{key}"
            continue
        value = quoted[1:-1].replace(quoted[0] * 2, quoted[0]) if quoted else (plain or "").strip()
        allowed = _allowed(name, key, known)
        if not quoted and value[:1] in ("'", '"') and value.count(value[0]) % 2:
            raise ValueError(f"backend option {key!r} opens a quote that it does not close")
        _check_value(name, key, value, allowed)
        if key in options:
            raise ValueError(f"backend option {key!r} is given twice")
        options[key] = value
        open_key = key if allowed is str and not quoted else None
    return options


def format_spec(name: str, options: Mapping[str, str]) -> str:
    settings = ",".join(f"{key}={_quote(value)}" for key, value in options.items())
    return f"{name}:{settings}" if settings else name


def _quote(value: str) -> str:
    if "," in value or value != value.strip() or value[0] in "'\"":
        return '"' + value.replace('"', '""') + '"'
    return value


def _allowed(name: str, key: str, known: OptionValues) -> object:
    for pattern in (key, *known):
        if pattern in known and fnmatchcase(key, pattern):
            return known[pattern]
    raise ValueError(
        f"backend {name!r} has no option {key!r}{did_you_mean(key, known)}; "
        f"it takes {list_names(known)}"
    )


def _check_value(name: str, key: str, value: str, allowed: object) -> None:
    if not value:
        raise ValueError(f"backend option {key!r} needs a value, as in {name}:{key}=VALUE")
    if allowed is int and not (value.isdecimal() and 1 <= int(value) <= _LARGEST_COUNT):
        raise ValueError(f"backend option {key!r} must be 1 to {_LARGEST_COUNT}, not {value!r}")
    if isinstance(allowed, tuple) and value not in allowed:
        raise ValueError(
            f"backend option {key!r} must be one of {list_names(allowed)}, not {value!r}"
        )
