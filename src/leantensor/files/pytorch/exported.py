"""The weights and constants of a `.pt2` archive, as `torch.export.save` writes one."""

import io
import re
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO, Any

from leantensor.files.archives import locate_stored, open_archive, open_member
from leantensor.files.entries import Entry, Listing, UnreadableEntry, brief
from leantensor.files.json_documents import parse_json
from leantensor.files.pytorch.containers import Record, damaged, read_saved
from leantensor.files.pytorch.dense import Dense, UnreadValueError, numpy_dtype
from leantensor.files.pytorch.leaves import index_value
from leantensor.files.streams import open_window

# `ScalarType` in the schema of torch.export.
_DTYPES = {
    1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 6: "float16", 7: "float32",
    8: "float64", 9: "complex32", 10: "complex64",
    11: "complex128", 12: "bool", 13: "bfloat16", 28: "uint16", 29: "float8_e4m3fn",
    30: "float8_e5m2", 31: "float8_e4m3fnuz", 32: "float8_e5m2fnuz", 33: "float8_e8m0fnu",
    34: "uint32", 35: "uint64",
}  # fmt: skip
_STRIDED = 7
# Each has the program's name, if the archive may hold several.
_GRAPH = re.compile(r"models/(.+)\.json|serialized_exported_program\.json")
_TABLE = re.compile(r"data/(?:weights|constants)/(.+)_(?:weights|constants)_config\.json")
_PICKLED = re.compile(  # until torch 2.8, and until 2.7
    r"data/(?:weights|constants)/(.+)\.pt|serialized_(?:state_dict|constants)\.pt"
)
_COMPILED = re.compile(r"data/aotinductor/[^/]+")


def index_exported(path: Path) -> Listing:
    """Under the names of the module's state. Those of several programs begin with theirs."""
    with open_archive(path) as archive:
        package = _Package(path, archive)
        graphs = [x for name in package.members if (x := _GRAPH.fullmatch(name))]
        entries: list[Entry] = []
        for name in package.members:
            if found := _TABLE.fullmatch(name) or _PICKLED.fullmatch(name):
                is_table, prefix = found.re is _TABLE, f"{found[1]}/" * (len(graphs) > 1)
                own = package.list_table(name) if is_table else package.list_pickled(None, name)
                entries += [replace(x, name=prefix + x.name) for x in own]
        compiled = sorted({x[0] for name in package.members if (x := _COMPILED.match(name))})
        entries += [UnreadableEntry(x, "compiled code, which may hold weights") for x in compiled]
        return Listing(entries, {x[0]: brief(package.read(x[0]).decode("latin-1")) for x in graphs})


class _Package:
    def __init__(self, path: Path, archive: zipfile.ZipFile) -> None:
        self._path, self._archive = path, archive
        marks = [x for x in archive.namelist() if re.fullmatch(r"([^/]*/)?archive_format", x)]
        root = marks[0].removesuffix("archive_format") if marks else ""  # it is the file's old name
        self.members = {x.filename.removeprefix(root): x for x in archive.infolist()}
        self._records: dict[str, Record] = {}

    def read(self, name: str) -> bytes:
        with open_member(self._archive, self.members[name]) as stream:
            return stream.read()

    def list_pickled(self, label: str | None, name: str) -> list[Entry]:
        member = self.members[name]
        if not member.file_size:
            return []
        if member.compress_type != zipfile.ZIP_STORED:
            return index_value(label, read_saved(partial(io.BytesIO, self.read(name))))
        with self._open() as stream:
            start = locate_stored(stream, member)
        reopen = partial(open_window, self._path, start, member.file_size)
        return index_value(label, read_saved(reopen))

    def list_table(self, name: str) -> Iterator[Entry]:
        folder = name.rpartition("/")[0]
        table = parse_json(self.read(name), f"has a member {name!r}")
        try:
            for label, fields in table["config"].items():
                stored = f"{folder}/{fields['path_name']}"
                try:
                    if fields["tensor_meta"] is None:
                        raise UnreadValueError("a custom object, which is never loaded")
                    if fields["use_pickle"]:
                        yield from self.list_pickled(label, stored)
                    else:
                        yield self._dense(stored, fields["tensor_meta"]).entry(label)
                except UnreadValueError as error:
                    yield UnreadableEntry(label, str(error))
        except (AttributeError, LookupError, TypeError) as error:
            raise damaged(f"{name!r} is malformed, or names a missing member") from error

    def _dense(self, stored: str, described: Any) -> Dense:
        shape, strides = (tuple(x["as_int"] for x in described[k]) for k in ("sizes", "strides"))
        offset, member = described["storage_offset"]["as_int"], self.members[stored]
        numbers = (offset, *shape, *strides)
        if len(shape) != len(strides) or not all(type(x) is int and x >= 0 for x in numbers):
            raise damaged("a tensor's description is malformed")
        if described["layout"] != _STRIDED:
            raise UnreadValueError("a tensor that is not dense")
        if all(shape) and not member.file_size:
            raise UnreadValueError("a tensor that was saved without its values")
        name = _DTYPES.get(described["dtype"], f"number {described['dtype']}")
        dtype = numpy_dtype(name)
        if "byteorder" in self.members and self.read("byteorder") == b"big":
            raise UnreadValueError("a big-endian tensor")
        record = self._records.setdefault(stored, Record(self._open, member.file_size, member))
        return Dense(record, name, dtype, offset, shape, strides).check_bounds()

    def _open(self) -> IO[bytes]:
        return self._path.open("rb")
