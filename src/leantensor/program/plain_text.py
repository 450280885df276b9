"""Users' names and our counts, as text that is safe and short."""

Piece = str | tuple[str, str]  # text, or text with its style


def printable(text: str) -> str:
    """Escape what a terminal would obey: control sequences, line breaks, direction marks."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def shorten(text: str, width: int) -> str:
    """Drop the middle: names differ most at their ends."""
    half = (width - 3) // 2
    return text if len(text) <= width else f"{text[:half]}...{text[-half:]}"


def count_of(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
