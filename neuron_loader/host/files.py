"""Reading files of the host that may be absent or closed to us."""

from pathlib import Path


def text_or_empty(file: Path) -> str:
    """The file's text without surrounding space, or "" if it cannot be read."""
    try:
        return file.read_text(errors="replace").strip()
    except OSError:
        return ""
