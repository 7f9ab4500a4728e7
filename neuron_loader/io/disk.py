"""Writes, links and removes files so that a crash, or a disk with few features, does no harm."""

import errno
import mmap
import os
import shutil
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from neuron_loader.io.limits import spare_memory
from neuron_loader.units import MiB


@contextmanager
def opened(path: Path, flags: int) -> Iterator[int]:
    """Open a file, as a descriptor. An error on it names the file."""
    fd = os.open(path, flags, 0o666)
    try:
        yield fd
    except OSError as error:
        error.filename = error.filename or str(path)
        raise
    finally:
        os.close(fd)


def write_all(fd: int, offset: int, data: memoryview) -> None:
    """Write every byte of `data` at `offset`."""
    while data:
        written = os.pwrite(fd, data, offset)
        offset, data = offset + written, data[written:]


def write_direct(path: Path, offset: int, pages: memoryview) -> bool:
    """Write whole pages of memory straight to the disk. Return False if the file system will not take them so."""
    try:
        with opened(path, os.O_WRONLY | os.O_DIRECT) as fd:
            write_all(fd, offset, pages)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return False
    return True


def write_synced(path: Path, data: bytes) -> None:
    """Write a small file, and wait until it is on the disk."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    sync(path)


def sync(path: Path) -> None:
    """Wait until a file, or a folder's entries, are on the disk."""
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


def link_or_copy(source: Path, destination: Path) -> None:
    """Make a hard link, or a copy where the disk has none."""
    destination.parent.mkdir(parents=True, exist_ok=True)
    destination.unlink(missing_ok=True)
    try:
        os.link(source, destination)
    except OSError:
        copy(source, destination)


def copy(source: Path, destination: Path) -> None:
    """Copy a file durably."""
    with source.open("rb") as file, FlushingFile(destination) as sink:
        shutil.copyfileobj(file, sink, MiB)


def remove(path: Path) -> None:
    """Remove a file, a link or a whole folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def empty(folder: Path, last: str) -> None:
    """Remove all that a folder holds. The file that shows it to be ours goes `last`, in case we are killed."""
    for path in sorted(folder.iterdir(), key=lambda path: path.name == last):
        remove(path)


def files_under(folder: Path) -> list[Path]:
    """Return everything under `folder` but folders, following no link."""
    return [
        Path(parent, name)
        for parent, folders, files in os.walk(folder)
        for name in (*files, *(name for name in folders if os.path.islink(os.path.join(parent, name))))
    ]


class FlushingFile:
    """Writes a file durably, without letting its pages pile up against a container's memory limit.

    Only the first `kept` bytes stay in the page cache. After those, a long run of whole pages goes straight to the
    disk, which takes next to no CPU time. Another thread writes it, so its buffer must not change afterwards.
    """

    _WINDOW, _LONG_RUN, _RUNS_BEHIND = 64 * MiB, 4 * MiB, 2

    def __init__(self, path: Path, kept: int = 0) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path, self._file = path, path.open("wb")
        self._kept, self._unflushed = kept, 0
        self._pool = ThreadPoolExecutor(self._RUNS_BEHIND, "write")
        self._writes: deque[Future[None]] = deque()

    def __enter__(self) -> "FlushingFile":
        return self

    def __exit__(self, *_: object) -> None:
        with self._file, self._pool:
            self._wait_until(0)
            self._flush()

    def write(self, data: bytes | memoryview, /) -> int:
        """Append `data`, and flush once enough has gathered."""
        offset = self._file.tell()
        is_whole_pages = offset % mmap.PAGESIZE == len(data) % mmap.PAGESIZE == 0
        if is_whole_pages and offset >= self._kept and len(data) >= self._LONG_RUN:
            self._file.seek(len(data), os.SEEK_CUR)
            self._writes.append(self._pool.submit(self._write_run, offset, memoryview(data)))
            self._wait_until(self._RUNS_BEHIND if spare_memory() is None else 0)  # a budget has no room for them
        else:
            self._unflushed += self._file.write(data)
        if self._unflushed >= self._WINDOW:
            self._flush()
        return len(data)

    def _write_run(self, offset: int, pages: memoryview) -> None:
        if not write_direct(self._path, offset, pages):
            write_all(self._file.fileno(), offset, pages)
            self._unflushed += len(pages)

    def _wait_until(self, most: int) -> None:
        while len(self._writes) > most:
            self._writes.popleft().result()

    def _flush(self) -> None:
        self._file.flush()
        os.fsync(self._file.fileno())
        os.posix_fadvise(self._file.fileno(), self._kept, 0, os.POSIX_FADV_DONTNEED)
        self._unflushed = 0
