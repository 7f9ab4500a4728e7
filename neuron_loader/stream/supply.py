"""Brings source bytes within reach ahead of the workers: a local file into the page cache, a remote one into a spool.

A spool file holds one tensor, and only the chunks of it that are still needed, so no copy of the checkpoint builds
up. Each chunk is fetched once however many bands use it. A chunk that an interrupted run fetched is used again if
it still matches its checksum. For a computed tensor, it is the stored ones that it is made from that are brought.
"""

import os
import threading
from collections import Counter, deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import xxhash

from neuron_loader.checkpoint.computed.place import Computed
from neuron_loader.checkpoint.types import Place, SourceTensor
from neuron_loader.dtypes import Array
from neuron_loader.plans.outputs import Plan
from neuron_loader.stream import computing, linux, mapping
from neuron_loader.stream.budget import READERS, Geometry
from neuron_loader.stream.schedule import Task
from neuron_loader.units import MiB

_AHEAD = 256 * MiB

Windows = Generator[tuple[range, Array | computing.ComputedWindow], None, None]


class Span(NamedTuple):
    """What is cut into chunks: a remote tensor, or a whole local file, whose pages its tensors share."""

    place: Place
    offset: int
    size: int


class Chunk(NamedTuple):
    span: Span
    start: int


class Supply:
    def __init__(self, tasks: Iterable[Task], geometry: Geometry, spool: Path, spill: Place) -> None:
        self._geometry, self._spool, self._spill = geometry, spool, spill
        self._last_use: dict[Chunk, int] = {}
        self._upcoming: deque[tuple[int, Chunk]] = deque()
        """Each chunk, with the first task that uses it."""
        for index, task in enumerate(tasks):
            for chunk in self._chunks(task):
                if chunk not in self._last_use:
                    self._upcoming.append((index, chunk))
                self._last_use[chunk] = index
        self._chunks_left = Counter(chunk.span for chunk in self._last_use)
        paths = {span.place.path for span in self._chunks_left}
        self._cold = {path for path in paths if path and not linux.is_cached(path)}
        """The files that we bring into the page cache, and so may drop from it."""
        self._started: dict[Chunk, Future[None]] = {}
        self._early: deque[int] = deque()
        self._stopping = threading.Event()
        self._readers = ThreadPoolExecutor(READERS, "read")
        self._fetchers = ThreadPoolExecutor(geometry.connections, "fetch")

    def require(self, index: int, task: Task) -> list[Future[None]]:
        """Start on this task's chunks and some beyond. It can run once the returned futures are done."""
        while self._early and self._early[0] <= index:
            self._early.popleft()
        ahead = max(2, min(_AHEAD, self._geometry.page_cache // 2) // self._geometry.chunk)
        while self._upcoming and (self._upcoming[0][0] <= index or len(self._early) < ahead):
            first_use, chunk = self._upcoming.popleft()
            if first_use > index:
                self._early.append(first_use)
            if path := chunk.span.place.path:
                self._started[chunk] = self._readers.submit(linux.read_ahead, path, chunk.start, self._size(chunk))
            else:
                self._started[chunk] = self._fetchers.submit(self._fetch, chunk)
        return [self._started[chunk] for chunk in self._chunks(task)]

    def release(self, index: int, task: Task) -> None:
        """Forget what no task after this finished one needs."""
        for chunk in self._chunks(task):
            if self._last_use[chunk] == index:
                del self._started[chunk]
                if not (path := chunk.span.place.path):
                    self._unspool(chunk)
                elif path in self._cold:
                    linux.drop_cached(path, chunk.start, self._size(chunk))

    def windows(self, tensor: SourceTensor, rows: range) -> Windows:
        if isinstance(tensor.place, Computed):
            return computing.windows(tensor, rows, self._geometry.window, self._locate)
        return mapping.windows(tensor, rows, self._geometry.window, *self._locate(tensor))

    def close(self) -> None:
        self._stopping.set()
        for pool in (self._readers, self._fetchers):
            pool.shutdown(cancel_futures=True)

    def _locate(self, tensor: SourceTensor) -> tuple[Path, int]:
        span = _span(tensor)
        return tensor.place.path or self._file(span), tensor.offset - span.offset

    def _chunks(self, task: Task) -> Iterator[Chunk]:
        size = self._geometry.chunk
        wanted = dict.fromkeys((block.tensor, block.rows) for block in task.blocks)
        stored = dict.fromkeys(
            part for tensor, rows in wanted if tensor for part in computing.stored_parts(tensor, rows)
        )
        chunks: dict[Chunk, None] = {}
        for tensor, rows in stored:
            if tensor.place is not self._spill:
                part, span = tensor.rows(rows), _span(tensor)
                first = part.offset - span.offset
                chunks |= {Chunk(span, start): None for start in range(first - first % size, first + part.extent, size)}
        return iter(chunks)

    def _fetch(self, chunk: Chunk) -> None:
        self._spool.mkdir(exist_ok=True)
        size, digest = self._size(chunk), xxhash.xxh3_64()
        with open(os.open(self._file(chunk.span), os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
            if self._receipt(chunk).exists():
                file.seek(chunk.start)
                for start in range(0, size, MiB // 4):
                    digest.update(file.read(min(MiB // 4, size - start)))
                if digest.hexdigest().encode() == self._receipt(chunk).read_bytes():
                    return
                digest.reset()
            file.seek(chunk.start)
            for data in chunk.span.place.stream(chunk.span.offset + chunk.start, size, self._stopping):
                file.write(data)
                digest.update(data)
            file.flush()
            if self._on_disk(chunk):
                os.fdatasync(file.fileno())
        self._receipt(chunk).write_text(digest.hexdigest())

    def _unspool(self, chunk: Chunk) -> None:
        self._chunks_left[chunk.span] -= 1
        self._receipt(chunk).unlink()
        if not self._chunks_left[chunk.span]:
            self._file(chunk.span).unlink()
        elif self._on_disk(chunk):  # punching a hole in dirty pages can write them out first
            linux.punch_hole(self._file(chunk.span), chunk.start, self._size(chunk))

    def _on_disk(self, chunk: Chunk) -> bool:
        """A tensor that memory has room for need never reach the disk. Dirty pages cannot be reclaimed in a hurry."""
        return chunk.span.size > self._geometry.page_cache

    def _size(self, chunk: Chunk) -> int:
        return min(self._geometry.chunk, chunk.span.size - chunk.start)

    def _file(self, span: Span) -> Path:
        return self._spool / xxhash.xxh3_128_hexdigest(f"{span.place.identity} {span.offset} {span.size}".encode())

    def _receipt(self, chunk: Chunk) -> Path:
        return self._file(chunk.span).with_suffix(f".{chunk.start}")


def spool_bytes(plan: Plan) -> int:
    """The most that the spool will hold: what two outputs read as one gives way to the next, and what is ahead."""
    stored = (
        [part for tensor in output.split.tensors for part, _ in computing.stored_parts(tensor, range(tensor.shape[0]))]
        for output in plan.outputs
    )
    remote = [{_span(tensor) for tensor in tensors if not tensor.place.path} for tensors in stored]
    sizes = [sum(span.size for span in spans) for spans in remote]
    return min(sum(sizes), sum(sorted(sizes)[-2:]) + _AHEAD)


def _span(tensor: SourceTensor) -> Span:
    if tensor.place.path:
        return Span(tensor.place, 0, tensor.place.size)
    return Span(tensor.place, tensor.offset, tensor.extent)
