"""Command lines as this system's shell reads them, to print and to parse."""

from __future__ import annotations

import re
import shlex
import sys
from collections.abc import Sequence

_PLAIN_ON_WINDOWS = re.compile(r"[\w+=:./\\-]+")
# Windows reads a backslash as an escape only before a double quote.
_WINDOWS_PART = re.compile(r'(\\*)"|\s+|.')


def command_line(words: Sequence[str]) -> str:
    """A line to paste into a POSIX shell, or on Windows into cmd or PowerShell."""
    if sys.platform == "win32":
        return " ".join(map(_quote_for_windows, words))
    return shlex.join(words)


def words_of(line: str) -> list[str]:
    """The words of a line that a user typed. Raises ValueError if a quote is left open."""
    if sys.platform == "win32":
        return _split_for_windows(line)
    lexer = shlex.shlex(line, posix=True)
    lexer.whitespace_split, lexer.commenters, lexer.escape = True, "", ""
    return list(lexer)


def _quote_for_windows(word: str) -> str:
    # subprocess.list2cmdline quotes for the program alone, and leaves & or | to the shell.
    if _PLAIN_ON_WINDOWS.fullmatch(word):
        return word
    return '"' + re.sub(r'(\\*)("|\Z)', r"\1\1\2\2", word) + '"'


def _split_for_windows(line: str) -> list[str]:
    words: list[str] = []
    is_quoted, is_between, closed_at = False, True, -1
    for part in _WINDOWS_PART.finditer(line):
        text, slashes = part.group(), part.group(1)
        if text.isspace() and not is_quoted:
            is_between = True
            continue
        if is_between:
            words.append("")
            is_between = False
        if slashes is not None:
            text = slashes[: len(slashes) // 2]
            if len(slashes) % 2:
                text += '"'
            else:
                if not slashes and part.start() == closed_at:  # "" inside quotes is one quote
                    text = '"'
                closed_at, is_quoted = part.end() if is_quoted else -1, not is_quoted
        words[-1] += text
    if is_quoted:
        raise ValueError("No closing quotation")
    return words
