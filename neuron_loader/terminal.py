"""Makes foreign text safe to print."""


def printable(text: str, keep: str = "\n") -> str:
    """`text` with control codes spelled out, since names in a checkpoint must not drive the terminal."""
    return "".join(char if char in keep or char.isprintable() else repr(char)[1:-1] for char in text)
