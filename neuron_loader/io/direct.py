"""Reads a local file that is wanted only once, straight from its disk and ahead of whoever takes the bytes."""

import os
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from threading import Event
from typing import Any

from neuron_loader.io.disk import opened
from neuron_loader.io.prefetch import CHUNK, Extent, Pace, prefetched
from neuron_loader.io.source import ByteSource

_AHEAD = 2 * CHUNK


class DirectFile(ByteSource):
    """A local file whose bytes bypass the page cache, and come in buffers that can be sent or written with no copy."""

    path: Path

    def __init__(self, file: ByteSource) -> None:
        assert file.path
        self.name, self.identity, self.path, self._file = file.name, file.identity, file.path, file

    @property
    def size(self) -> int:
        """Return the size that it had when it was opened."""
        return self._file.size

    def stream(self, offset: int, size: int, cancelled: Event | None = None) -> Iterator[Any]:
        """Yield these bytes a chunk at a time, each as a view of a buffer of its own."""
        end = offset + size
        extents = [[Extent(self, start, min(CHUNK, end - start))] for start in range(offset, end, CHUNK)]
        with closing(prefetched(extents, _AHEAD, Pace())) as groups:
            for [data] in groups:
                yield data

    def read_into(self, offset: int, buffer: memoryview, cancelled: Event | None = None) -> None:
        """Fill `buffer`. What a direct read cannot give, such as a file's uneven end, comes through the page cache."""
        done = 0
        with suppress(OSError), opened(self.path, os.O_RDONLY | os.O_DIRECT) as fd:
            done = os.preadv(fd, [buffer], offset)
        self._file.read_into(offset + done, buffer[done:], cancelled)
