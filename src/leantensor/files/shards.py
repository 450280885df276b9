"""Find the files of a sharded checkpoint, from its index or its folder."""

import json
import re
from pathlib import Path
from typing import NamedTuple

from leantensor.files.detection import peek, starts_safetensors
from leantensor.files.locations import locate_beside

_NUMBERED = re.compile(r"(.*-)(\d{1,6})(-of-(\d{1,6})\..*)")


class Shard(NamedTuple):
    name: str
    path: Path
    promised: list[str]  # the tensors that the index places in it


def find_shards(index_or_folder: Path) -> list[Shard]:
    if not index_or_folder.is_dir():
        return _read_index(index_or_folder)
    files = sorted(x for x in index_or_folder.iterdir() if not x.name.startswith("."))
    indexes = [x for x in files if x.name.lower().endswith(".index.json")]
    # A repository often holds the same weights as PyTorch files too.
    indexes = [x for x in indexes if "safetensors" in x.name.lower()] or indexes
    if len(indexes) > 1:
        raise ValueError(f"holds both {indexes[0].name!r} and {indexes[1].name!r}; name one")
    if indexes:
        return _read_index(indexes[0])
    shards = [x for x in files if _is_safetensors(x)]
    if not shards:
        raise ValueError("is a folder with no safetensors file or shard index; name a file in it")
    _check_numbering([x.name for x in shards])
    return [Shard(x.name, locate_beside(x, x.name, "shard"), []) for x in shards]


def _is_safetensors(path: Path) -> bool:
    # The suffix counts too, so that a damaged shard is reported and not passed over.
    named_so = path.suffix.lower() == ".safetensors"
    return named_so or (path.is_file() and starts_safetensors(peek(path)))


def _check_numbering(names: list[str]) -> None:
    """Without an index, only names like model-00001-of-00003 can tell that a shard is missing."""
    matches = filter(None, map(_NUMBERED.fullmatch, names))
    series: dict[tuple[str, str, int], list[str]] = {}
    for match in matches:
        series.setdefault((match[1], match[3], int(match[4])), []).append(match[2])
    for (stem, tail, total), numbers in series.items():
        if len(numbers) < total:
            absent = min(set(range(1, total + 1)) - set(map(int, numbers)))
            name = f"{stem}{absent:0{len(numbers[0])}}{tail}"
            raise ValueError(f"shard {name!r} is missing from the model's folder")


def _read_index(index: Path) -> list[Shard]:
    try:
        document = json.loads(index.read_bytes())  # From bytes, it allows for a BOM or UTF-16.
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the shard index is not valid JSON: {error}") from error
    places = document.get("weight_map") if isinstance(document, dict) else None
    if not (isinstance(places, dict) and all(isinstance(x, str) for x in places.values())):
        raise ValueError('is JSON, but has no "weight_map" from tensor names to shard files')
    shards: dict[str, Shard] = {}
    for tensor, name in places.items():
        if name not in shards:
            shards[name] = Shard(name, locate_beside(index, name, "shard"), [])
        shards[name].promised.append(tensor)
    return [shards[name] for name in sorted(shards)]
