"""Makes stdout and stderr safe to write to, whatever the command was started with."""

import io
import os
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer


class _Forgiving(io.FileIO):
    def write(self, data: "ReadableBuffer", /) -> int:
        try:
            return super().write(data) or 0
        except OSError:
            return memoryview(data).nbytes


def secure_streams() -> None:
    """Remarks that nobody can read are dropped, and a path is printed as it is spelled on the disk."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:  # or the next file that we open would take a closed one's place
        os.set_inheritable(fd, True)
    os.close(fd)
    if sys.stderr is sys.__stderr__:
        encoding = sys.stderr.encoding if sys.stderr else "utf-8"
        remarks = io.BufferedWriter(_Forgiving(2, "w", closefd=False))
        sys.stderr = io.TextIOWrapper(remarks, encoding, "backslashreplace", line_buffering=True)
    sys.stdout = sys.stdout or open(os.devnull, "w")  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
