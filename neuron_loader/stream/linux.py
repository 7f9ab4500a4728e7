"""Hints to the kernel. Each is only an economy, so a file system that refuses one is no error."""

import ctypes
import errno
import mmap
import os
from contextlib import suppress
from pathlib import Path

import numpy as np

from neuron_loader.io.disk import opened
from neuron_loader.units import HUGE_PAGE

_KEEP_SIZE, _PUNCH_HOLE = 1, 2
_POPULATE_READ = 22
_NO_WAIT = 8
_PROBES = 16

_libc = ctypes.CDLL(None, use_errno=True)
_libc.madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
_libc.fallocate.argtypes = ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64


def allocate(path: Path, size: int) -> None:
    """Give a file its final size and its disk blocks. `os.posix_fallocate` would write to each where it cannot."""
    with opened(path, os.O_WRONLY | os.O_CREAT) as fd:
        if size and _libc.fallocate(fd, 0, 0, size) and (number := ctypes.get_errno()) in (errno.ENOSPC, errno.EDQUOT):
            raise OSError(number, os.strerror(number))
        os.ftruncate(fd, size)


def punch_hole(path: Path, offset: int, size: int) -> None:
    """Give the disk blocks of a byte range back to the file system."""
    with opened(path, os.O_WRONLY) as fd:
        _libc.fallocate(fd, _PUNCH_HOLE | _KEEP_SIZE, offset, size)


def read_ahead(path: Path, offset: int, size: int) -> None:
    """Bring bytes into the page cache, in huge pages where the file system has them: those map ten times faster."""
    with suppress(OSError, ValueError), opened(path, os.O_RDONLY) as fd, opened(Path(os.devnull), os.O_WRONLY) as null:
        for start in range(offset - offset % HUGE_PAGE, offset + size, HUGE_PAGE):
            with suppress(OSError, ValueError), mmap.mmap(fd, HUGE_PAGE, prot=mmap.PROT_READ, offset=start) as page:
                page.madvise(mmap.MADV_HUGEPAGE)
                populate(np.frombuffer(page, np.uint8).ctypes.data, 1)
        os.sendfile(null, fd, offset, size)  # reads whatever that did not, and copies nothing


def populate(address: int, size: int) -> bool:
    """Map pages in one call rather than a fault each. False if one cannot be read, which Linux tells from 5.14 on.

    `mmap.madvise` would hold the GIL while the disk is read.
    """
    failed = _libc.madvise(address - address % mmap.PAGESIZE, size + address % mmap.PAGESIZE, _POPULATE_READ)
    return not failed or ctypes.get_errno() != errno.EFAULT


def is_cached(path: Path) -> bool:
    """Return whether most of a file is in the page cache, to judge by a few of its bytes."""
    with suppress(OSError), opened(path, os.O_RDONLY) as fd:
        size = os.fstat(fd).st_size
        return sum(_has_page(fd, size * index // _PROBES) for index in range(_PROBES)) > _PROBES // 2
    return False


def drop_cached(path: Path, offset: int = 0, size: int = 0) -> None:
    """Drop a byte range from the page cache. With no size, drop the whole file."""
    with suppress(OSError), opened(path, os.O_RDONLY) as fd:
        os.posix_fadvise(fd, offset, size, os.POSIX_FADV_DONTNEED)


def _has_page(fd: int, offset: int) -> bool:
    """By way of the C library, since a Python that was built for an old one, as conda's is, lacks `os.RWF_NOWAIT`."""
    byte = ctypes.c_char()
    vector = (ctypes.c_size_t * 2)(ctypes.addressof(byte), 1)
    return hasattr(_libc, "preadv2") and _libc.preadv2(fd, vector, 1, ctypes.c_int64(offset), _NO_WAIT) == 1
