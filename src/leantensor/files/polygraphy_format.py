"""Sets of inputs as JSON: what Polygraphy's `--save-inputs` writes, or plain nested lists."""

import base64
import io
import re
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from leantensor.files.detection import decode_text, peek
from leantensor.files.json_documents import read_json
from leantensor.files.pytorch.leaves import index_torch
from leantensor.files.whole_tensors import read_entry


def starts_polygraphy(path: Path) -> bool:
    keys = r'\{\s*"(array|tensor|polygraphy_class|__polygraphy_encoded_\w+)"\s*:\s*"'
    return bool(re.search(keys, decode_text(peek(path))))


def read_json_sets(path: Path) -> list[dict[str, Any]]:
    """Each set by name, with its values still to be given to `decode_value`."""
    document = read_json(path)
    sets = document if isinstance(document, list) else [document]
    if not sets or not all(isinstance(x, dict) for x in sets):
        raise ValueError("is JSON, but not an object of inputs by name, nor a list of those")
    if any(x.get("polygraphy_class") == "RunResults" for x in sets):
        raise ValueError("holds Polygraphy's outputs; give the file from its --save-inputs")
    return sets


def read_run_results(path: Path) -> list[dict[str, Any]]:
    """Each iteration of the first runner in a file from `--save-outputs`; none for other files."""
    if not re.match(r'\s*\{\s*"lst"\s*:', decode_text(peek(path))):
        return []
    try:
        _, iterations = read_json(path)["lst"][0]
        return [{name: x["values"] for name, x in run["outputs"].items()} for run in iterations]
    except (LookupError, TypeError, AttributeError) as error:
        raise ValueError("does not hold outputs as Polygraphy saves them") from error


def decode_value(name: str, value: Any) -> Any:
    try:
        match value:
            case {"array": str(text)}:
                return _decode_numpy(text)
            case {"tensor": str(text)}:
                content = base64.b64decode(text, validate=True)
                (entry,) = index_torch(lambda: io.BytesIO(content), name).entries
                return read_entry(entry)
            case dict():
                raise ValueError('an object needs an "array" or a "tensor", as Polygraphy writes')
            case [dict(), *_]:
                return [decode_value(name, item) for item in value]
    except (ValueError, EOFError, LookupError, MemoryError, zipfile.BadZipFile) as error:
        raise ValueError(f"input {name!r} cannot be decoded: {error}") from error
    return value


def _decode_numpy(text: str) -> Any:
    # Early releases wrote an .npz of one array, and before that, its bytes as Latin-1.
    is_raw = text.startswith(("PK\x03\x04", "\x93NUMPY"))
    content = text.encode("latin-1") if is_raw else base64.b64decode(text, validate=True)
    if not content.startswith((b"PK", b"\x93NUMPY")):
        raise ValueError("it is not a NumPy array")
    loaded = np.load(io.BytesIO(content), allow_pickle=False)
    return loaded if isinstance(loaded, np.ndarray) else loaded[loaded.files[0]]
