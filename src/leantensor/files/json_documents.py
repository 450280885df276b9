"""JSON as editors save it, and without the silent choice between two values for one key."""

import json
from collections import Counter
from pathlib import Path
from typing import Any


class _RepeatedKeyError(Exception):
    pass


def read_json(path: Path) -> Any:
    return parse_json(path.read_bytes(), "holds text")


def parse_json(content: bytes, subject: str) -> Any:
    """From bytes, which allows for a byte-order mark or UTF-16. `subject` begins each message."""
    try:
        return json.loads(content, object_pairs_hook=_without_repeats)
    except _RepeatedKeyError as error:
        raise ValueError(f"{subject} that repeats the key {error}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{subject} that is not valid JSON: {error}") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise _RepeatedKeyError(repr(Counter(key for key, _ in pairs).most_common(1)[0][0]))
    return fields
