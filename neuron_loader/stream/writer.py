"""Writes bands to disk without filling the page cache, whose dirty pages count against a container's limit."""

import mmap
import os
import threading
from pathlib import Path

from neuron_loader.dtypes import Array
from neuron_loader.io.disk import opened, write_all, write_direct
from neuron_loader.stream.linux import drop_cached
from neuron_loader.units import KiB, MiB

_DIRECT_LEAST = 128 * KiB
_DIRTY_MOST = 4 * MiB


class Writer:
    """Writes bands to files.

    Whole pages go straight to the disk. The ends of a band, and small tensors, go through the page cache.
    """

    def __init__(self) -> None:
        self._lock, self._syncing = threading.Lock(), threading.Lock()
        self._unsynced: set[Path] = set()
        self._dirty = 0
        self._direct = True

    def write(self, path: Path, offset: int, data: Array) -> None:
        """Write `data`, which must lie within its pages as it will in the file."""
        view = data.data
        first = -offset % mmap.PAGESIZE
        last = len(view) - (offset + len(view)) % mmap.PAGESIZE
        if last - first >= _DIRECT_LEAST and self._write_direct(path, offset + first, view[first:last]):
            parts = [(offset, view[:first]), (offset + last, view[last:])]
        else:
            parts = [(offset, view)]
        if parts := [(at, part) for at, part in parts if part]:
            with opened(path, os.O_WRONLY) as fd:
                for at, part in parts:
                    write_all(fd, at, part)
        with self._lock:
            self._unsynced.add(path)
            self._dirty += sum(max(len(part), mmap.PAGESIZE) for _, part in parts)
            too_dirty = self._dirty > _DIRTY_MOST
        if too_dirty:
            self.sync()

    def sync(self) -> None:
        """Wait until every write that has returned is on the disk."""
        with self._syncing:
            with self._lock:
                paths, self._unsynced, self._dirty = self._unsynced, set(), 0
            for path in paths:
                with opened(path, os.O_WRONLY) as fd:
                    os.fdatasync(fd)
                drop_cached(path)

    def _write_direct(self, path: Path, offset: int, view: memoryview) -> bool:
        written = self._direct and write_direct(path, offset, view)
        if not written:
            self._direct = False  # this file system has no direct writes
        return written
