"""Import a format's own library, or say how to install it."""

import importlib
from typing import Any


def import_extra(module: str, extra: str, subject: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise ImportError(
            f"reading {subject} needs {module}: pip install 'leantensor[{extra}]'"
        ) from None
