"""Find the files of a sharded checkpoint, from its index or from their names."""

import re
from pathlib import Path
from typing import NamedTuple

from leantensor.files.json_documents import read_json
from leantensor.files.locations import locate_beside

NUMBERED = re.compile(r"(.*-)(\d{1,6})(-of-(\d{1,6})\..*)")


class Shard(NamedTuple):
    name: str
    path: Path
    promised: list[str]  # the tensors that the index places in it
    by_group: bool = False  # Keras's index names HDF5 groups, each with the shards that hold some


def without_index(files: list[Path]) -> list[Shard]:
    """Only names like model-00001-of-00003 can tell that a shard is missing."""
    matches = filter(None, (NUMBERED.fullmatch(x.name) for x in files))
    series: dict[tuple[str, str, int], list[str]] = {}
    for match in matches:
        series.setdefault((match[1], match[3], int(match[4])), []).append(match[2])
    for (stem, tail, total), numbers in series.items():
        if len(numbers) < total:
            absent = min(set(range(1, total + 1)) - set(map(int, numbers)))
            name = f"{stem}{absent:0{len(numbers[0])}}{tail}"
            raise ValueError(f"shard {name!r} is missing from the model's folder")
    return [Shard(x.name, locate_beside(x, x.name, "shard"), []) for x in files]


def read_index(index: Path) -> list[Shard]:
    document = read_json(index)
    places = document.get("weight_map") if isinstance(document, dict) else None
    if not (isinstance(places, dict) and all(map(_names_shards, places.values()))):
        raise ValueError('is JSON, but has no "weight_map" from tensor names to shard files')
    shards: dict[str, Shard] = {}
    for tensor, names in places.items():
        by_group = isinstance(names, list)
        for name in names if by_group else [names]:
            if name not in shards:
                shards[name] = Shard(name, locate_beside(index, name, "shard"), [], by_group)
            shards[name].promised.append(tensor)
    return [shards[name] for name in sorted(shards)]


def _names_shards(value: object) -> bool:
    return all(isinstance(x, str) for x in (value if isinstance(value, list) else [value]))
