"""Decide which entries are compared, and under which names."""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from leantensor.files.checkpoint import Checkpoint
from leantensor.files.entries import UNREAD, Entry


@dataclass(frozen=True)
class Selection:
    """Globs see a name after its prefixes are gone."""

    include: Sequence[str] = ()
    exclude: Sequence[str] = ()
    strip_prefixes: Sequence[str] = ()

    def strip(self, name: str) -> str:
        """Wrappers nest in any order, as in `module._orig_mod.`, so strip until none is left."""
        while prefix := max(filter(name.startswith, self.strip_prefixes), key=len, default=""):
            name = name.removeprefix(prefix)
        return name

    def keeps(self, name: str) -> bool:
        included = not self.include or _matches(name, self.include)
        return included and not _matches(name, self.exclude)


def _matches(name: str, globs: Sequence[str]) -> bool:
    return name in globs or any(fnmatchcase(name, glob) for glob in globs)


def without_lone_files(ours: Checkpoint, theirs: Checkpoint) -> Checkpoint:
    """Skip the optional files of a folder that the other side lacks."""
    lone = [
        file
        for file, names in ours.optional.items()
        if file not in theirs.optional and not any(name in theirs.entries for name in names)
    ]
    dropped = {name for file in lone for name in ours.optional[file]}
    entries = {name: x for name, x in ours.entries.items() if name not in dropped}
    return replace(ours, entries=entries, skipped=(*lone, *ours.skipped))


def select_entries(
    a: Checkpoint, b: Checkpoint, selection: Selection
) -> tuple[dict[str, Entry], dict[str, Entry]]:
    in_a, in_b = a.entries, b.entries
    # A bare array's name is only its file's, so it takes that of a lone partner.
    if len(in_a.keys() - {UNREAD}) == len(in_b.keys() - {UNREAD}) == 1:
        if b.is_bare:
            in_b = _rename_first(in_b, next(iter(in_a)))
        elif a.is_bare:
            in_a = _rename_first(in_a, next(iter(in_b)))
    kept = _select(a, in_a, selection), _select(b, in_b, selection)
    if not any(kept):
        if example := next(iter(in_a | in_b), None):
            raise ValueError(
                "--include and --exclude leave nothing to compare; "
                f"names look like {selection.strip(example)!r}"
            )
        raise ValueError("neither side holds a tensor, so there is nothing to compare")
    return kept


def _rename_first(entries: dict[str, Entry], name: str) -> dict[str, Entry]:
    return dict(zip([name, *list(entries)[1:]], entries.values(), strict=True))


def _select(owner: Checkpoint, entries: dict[str, Entry], selection: Selection) -> dict[str, Entry]:
    kept: dict[str, Entry] = {}
    for written, entry in entries.items():
        name = selection.strip(written)
        if selection.keeps(name) and kept.setdefault(name, entry) is not entry:
            raise ValueError(
                f"{owner.path}: --strip-prefix turns both {kept[name].name!r} "
                f"and {written!r} into {name!r}"
            )
    return kept


def suggest_prefixes(only_a: Collection[str], only_b: Collection[str]) -> list[str]:
    """Prefixes without which most unmatched names of one side would find a partner."""
    if not (only_a and only_b):
        return []
    enough = min(len(only_a), len(only_b)) / 2
    votes = Counter(_prefixes_hiding(only_a, set(only_b)))
    votes.update(_prefixes_hiding(only_b, set(only_a)))
    if votes and max(votes.values()) > enough:
        return [votes.most_common(1)[0][0]]
    # Each side may have a wrapper of its own.
    for prefix_a in _common_prefixes(only_a):
        for prefix_b in _common_prefixes(only_b):
            rests = {name.removeprefix(prefix_a) for name in only_a}
            if sum(name.removeprefix(prefix_b) in rests for name in only_b) > enough:
                # Two renamed layers share `weight` and `bias`, which is no sign of a wrapper.
                return [prefix_a, prefix_b] if any("." in rest for rest in rests) else []
    return []


def _prefixes_hiding(names: Collection[str], partners: set[str]) -> Iterator[str]:
    return (x for name in names for x in _prefixes(name) if name.removeprefix(x) in partners)


def _common_prefixes(names: Collection[str]) -> list[str]:
    return list(filter(max(names).startswith, _prefixes(min(names))))


def _prefixes(name: str) -> list[str]:
    return [name[: end + 1] for end, character in enumerate(name) if character in "./"]
