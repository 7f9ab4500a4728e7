"""Hints to the kernel. Each is only an economy, so a file system that refuses one is no error."""

import ctypes
import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from neuron_loader.units import KiB

_KEEP_SIZE, _PUNCH_HOLE = 1, 2
_READ_AHEAD_STEP = 128 * KiB  # the kernel cuts a longer request down to the disk's own limit, which may be this

_fallocate = ctypes.CDLL(None, use_errno=True).fallocate
_fallocate.argtypes = ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64


@contextmanager
def opened(path: Path, flags: int) -> Iterator[int]:
    """A file descriptor. An error on it names the file."""
    fd = os.open(path, flags, 0o666)
    try:
        yield fd
    except OSError as error:
        error.filename = error.filename or str(path)
        raise
    finally:
        os.close(fd)


def allocate(path: Path, size: int) -> None:
    """Give a file its final size and its disk blocks. `os.posix_fallocate` would write to each where it cannot."""
    with opened(path, os.O_WRONLY | os.O_CREAT) as fd:
        if size and _fallocate(fd, 0, 0, size) and (number := ctypes.get_errno()) in (errno.ENOSPC, errno.EDQUOT):
            raise OSError(number, os.strerror(number))
        os.ftruncate(fd, size)


def punch_hole(path: Path, offset: int, size: int) -> None:
    with opened(path, os.O_WRONLY) as fd:
        _fallocate(fd, _PUNCH_HOLE | _KEEP_SIZE, offset, size)


def read_ahead(path: Path, offset: int, size: int) -> None:
    with suppress(OSError), opened(path, os.O_RDONLY) as fd:
        for start in range(offset, offset + size, _READ_AHEAD_STEP):
            os.posix_fadvise(fd, start, _READ_AHEAD_STEP, os.POSIX_FADV_WILLNEED)


def drop_cached(fd: int) -> None:
    with suppress(OSError):
        os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)
