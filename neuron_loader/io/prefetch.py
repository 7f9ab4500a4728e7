"""Fetches byte ranges over many connections at once, ahead of whoever takes them, in bounded memory."""

import ctypes
import mmap
import time
import weakref
from collections import defaultdict, deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from threading import Event
from typing import NamedTuple

from neuron_loader.io.source import ByteSource
from neuron_loader.io.waiting import DaemonPool
from neuron_loader.units import MiB, format_size

CONNECTIONS = 32
CHUNK = 8 * MiB
"""One request's worth, as AWS advises."""
AHEAD = CONNECTIONS * CHUNK
"""What keeps every connection busy."""
_SPARE_CHUNKS = 3


class Extent(NamedTuple):
    """A byte range of a source."""

    source: ByteSource
    offset: int
    size: int


@dataclass
class Pace:
    """The timings of a fetch, for the log."""

    nbytes: int = 0
    busy: float = 0
    """The seconds that the taker spent on what it was given."""
    idle: float = 0
    """Those in which it had nothing to take, once the first bytes had come."""
    began: float = field(default_factory=time.monotonic)

    def describe(self, source: str, taker: str) -> str:
        """Say how fast the fetch went, and which side set the rate: the slower one hardly ever waits."""
        seconds = time.monotonic() - self.began
        slower = "network" if self.idle > self.busy / 10 else taker
        return (
            f"Fetched {format_size(self.nbytes)} from {source} in {seconds:.1f} s, at "
            f"{format_size(self.nbytes / seconds)}/s. The {slower} set that rate: the {taker} was busy for "
            f"{self.busy:.1f} s, and waited for {self.idle:.1f} s."
        )


def prefetched(groups: Sequence[Sequence[Extent]], ahead: int, pace: Pace) -> Generator[list[memoryview], None, None]:
    """Yield the bytes of each group's extents, in turn. Close the generator to stop early.

    Up to `ahead` bytes of later groups are fetched meanwhile, so that and one group are all that is held, if the taker
    lets go of one before it asks for the next. A buffer that it keeps stays as it is.
    """
    requests = deque(
        (number, index, start, min(CHUNK, span.size - start))
        for number, group in enumerate(groups)
        for index, span in enumerate(group)
        for start in range(0, span.size, CHUNK)
    )
    buffers: dict[int, list[memoryview]] = {}
    fetches: dict[int, list[Future[None]]] = defaultdict(list)
    spare: deque[mmap.mmap] = deque(maxlen=_SPARE_CHUNKS)
    held, cancelled = 0, Event()
    with DaemonPool(min(CONNECTIONS, len(requests))) as pool:
        try:
            for current, group in enumerate(groups):
                held -= (taken := sum(span.size for span in group))
                while requests and held + requests[0][3] <= ahead:
                    number, index, start, size = requests.popleft()
                    if number not in buffers:
                        buffers[number] = [_buffer(span.size, spare) for span in groups[number]]
                    source, offset, _ = groups[number][index]
                    fetches[number].append(
                        pool.submit(source.read_into, offset + start, buffers[number][index][start:][:size], cancelled)
                    )
                    held += size
                began = time.monotonic()
                for fetch in fetches.pop(current, ()):
                    fetch.result()
                arrived = time.monotonic()
                pace.idle += arrived - began if pace.nbytes else 0
                pace.nbytes += taken
                yield buffers.pop(current) if taken else [_buffer(0, spare) for _ in group]
                pace.busy += time.monotonic() - arrived
        finally:
            cancelled.set()
            for fetch in (fetch for waiting in fetches.values() for fetch in waiting):
                fetch.cancel()


def _buffer(size: int, spare: deque[mmap.mmap]) -> memoryview:
    """Return a buffer that takes memory only as it is filled, and gives it back once nothing refers to it.

    A whole chunk's pages go back to `spare`, since the kernel takes as long to clear new ones as to fill them.
    """
    if size != CHUNK:
        return memoryview(_new_pages(size))[:size]
    pages = spare.pop() if spare else _new_pages(size)
    lease = (ctypes.c_ubyte * size).from_buffer(pages)
    weakref.finalize(lease, spare.append, pages)
    return memoryview(lease).cast("B")


def _new_pages(size: int) -> mmap.mmap:
    pages = mmap.mmap(-1, max(size, 1), flags=mmap.MAP_PRIVATE)
    with suppress(OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages
