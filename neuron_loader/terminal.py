"""Makes foreign text safe to print."""

from collections.abc import Sequence


def printable(text: str, keep: str = "\n") -> str:
    """`text` with control codes spelled out, since names in a checkpoint must not drive the terminal."""
    return "".join(char if char in keep or char.isprintable() else repr(char)[1:-1] for char in text)


def some(names: Sequence[str], most: int = 3) -> str:
    """The first few of `names` on one line, and how many more there are."""
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return printable(", ".join(names[:most]) + more, keep="")
