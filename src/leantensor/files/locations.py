"""Find a file that another one names, without being led out of their folder."""

import os
from pathlib import Path, PureWindowsPath


def locate_beside(owner: Path, location: str, noun: str) -> Path:
    # Windows' rules also cover POSIX paths, so a model is judged alike everywhere.
    written = PureWindowsPath(location)
    target = Path(os.path.realpath(owner.parent / location))
    if written.anchor or ".." in written.parts or not _belongs_to(owner, target):
        raise ValueError(f"{noun} {location!r} is outside the model's folder")
    if not target.is_file():
        raise ValueError(f"{noun} {location!r} is missing from the model's folder")
    return target


def _belongs_to(owner: Path, target: Path) -> bool:
    if target.is_relative_to(owner.parent.resolve()):
        return True
    # In a Hugging Face cache, the model and its data are both links into one folder of blobs.
    real_folder = owner.resolve().parent
    return real_folder.name == "blobs" and target.parent == real_folder
