"""The prompts, texts, pictures and sounds that a user gives, checked before any model is loaded."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from numbers import Integral
from pathlib import Path
from typing import Any, TypeAlias

from leantensor.program.errors import LimitError

File: TypeAlias = str | os.PathLike[str]

_MOST_TEXT_BYTES = 2**22


@dataclass(frozen=True)
class Request:
    prompts: str | Sequence[str] | None = None
    text: File | None = None
    images: File | Sequence[File] | None = None
    audio: File | Sequence[File] | None = None
    processor: File | None = None
    steps: int | None = None

    def __post_init__(self) -> None:
        for name in ("prompts", "images", "audio"):
            given, kinds = getattr(self, name), str if name == "prompts" else str | os.PathLike
            is_many = isinstance(given, Iterable) and not isinstance(given, kinds)
            items = list(given) if is_many else [] if given is None else [given]
            for item in (x for x in items if not isinstance(x, kinds) or not str(x).strip()):
                allowed = "some text" if name == "prompts" else "the path of a file"
                raise ValueError(f"{name} holds {item!r:.80}; each must be {allowed}")
            object.__setattr__(self, name, items)
        for name in ("text", "processor"):
            if not isinstance(given := getattr(self, name), str | os.PathLike | None):
                raise TypeError(
                    f"{name} is a {type(given).__name__}; it must be a path or a string"
                )
        if self.steps is not None and (
            isinstance(self.steps, bool) or not isinstance(self.steps, Integral) or self.steps < 1
        ):
            raise ValueError(f"steps is {self.steps!r}; it must be a whole number, 1 or more")
        for name in (
            x for x in ("processor", "steps") if getattr(self, x) is not None and not self
        ):
            raise ValueError(f"{name} needs prompts, text, images or audio to work on")
        for path in self.files():
            path.stat()

    def __bool__(self) -> bool:
        return bool(self.prompts or self.images or self.audio) or self.text is not None

    @property
    def arguments(self) -> dict[str, Any]:
        found = {x.name: getattr(self, x.name) for x in fields(self)}
        return found | ({} if self.text is None or self._text_file else {"text": ...})

    @property
    def text_label(self) -> str:
        return os.fspath(self._text_file or "the text")

    def files(self) -> Iterator[Path]:
        yield from filter(None, [self._text_file])
        yield from (Path(x) for each in (self.images, self.audio) for x in each or ())  # type: ignore[union-attr]

    def read_text(self) -> str:
        """With plain line ends, and without a byte-order mark."""
        path = self._text_file
        if (path.stat().st_size if path else len(str(self.text))) > _MOST_TEXT_BYTES:
            raise LimitError(f"{self.text_label} is longer than the limit of 4 MiB; give a part")
        try:
            text = path.read_text(encoding="utf-8-sig") if path else str(self.text)
        except UnicodeDecodeError:
            text = "\0"
        if "\0" in text:
            raise ValueError(f"{self.text_label} is not text in UTF-8; save it as that")
        if not text.strip():
            raise ValueError(f"{self.text_label} is empty")
        return text.replace("\r\n", "\n")

    @property
    def _text_file(self) -> Path | None:
        """A string with white space in it is the text itself, unless a file has that name."""
        text = self.text
        is_literal = isinstance(text, str) and len(text.split()) != 1 and not os.path.isfile(text)
        return None if text is None or is_literal else Path(text)
