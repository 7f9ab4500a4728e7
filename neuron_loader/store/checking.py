"""Checks files against their records, on a disk or as they are downloaded."""

import logging
import tempfile
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import replace
from pathlib import Path
from threading import Event
from typing import NamedTuple, Protocol

import xxhash

from neuron_loader.checkpoint.safetensors_file import read_safetensors
from neuron_loader.checkpoint.types import SourceTensor
from neuron_loader.errors import InputError, NeuronLoaderError
from neuron_loader.io.disk import FlushingFile
from neuron_loader.io.limits import spare_memory
from neuron_loader.io.local import LocalFile
from neuron_loader.io.prefetch import AHEAD, CHUNK, CONNECTIONS, Extent, Pace, prefetched
from neuron_loader.io.source import ByteSource
from neuron_loader.io.waiting import DaemonPool
from neuron_loader.store.formats.manifest import PREPARE_AGAIN, FileRecord, Folder, checksum
from neuron_loader.store.formats.records import TRIES
from neuron_loader.terminal import printable
from neuron_loader.units import KiB, MiB

logger = logging.getLogger(__name__)

_USUAL_HEADER, _LARGEST_HEADER = 64 * KiB, 100 * MiB
_MISMATCH = "does not match its checksum"

Sources = Mapping[str, ByteSource]
Records = Mapping[str, FileRecord]
OnBytes = Callable[[int], None]


class Sink(Protocol):
    """Takes a file's bytes, in order, as they are checked."""

    def write(self, data: memoryview, /) -> object:
        """Take the next bytes."""


OpenSink = Callable[[str], AbstractContextManager[Sink] | None]


class Fault(NamedTuple):
    """What is wrong with a file, or with one tensor in it."""

    file: str
    tensor: str | None
    cause: str

    def __str__(self) -> str:
        return printable(f"{self.file}: {f'tensor {self.tensor} ' if self.tensor else ''}{self.cause}")


def local_files(root: Path, names: Iterable[str]) -> dict[str, ByteSource]:
    """Return the byte sources of those of these files that are there."""
    return {name: LocalFile(root / name) for name in names if (root / name).is_file()}


def check_files(
    sources: Sources, records: Records, advance: OnBytes = lambda count: None, open_sink: OpenSink = lambda name: None
) -> list[Fault]:
    """Read every file that `records` lists, pass it to its sink if it has one, and return what is wrong with them."""
    checked = _check_each(sources, records, open_sink, advance, AHEAD, Pace())
    return [fault for _, faults in checked for fault in faults]


def edited_files(sources: Sources, records: Records) -> list[str]:
    """Return the files other than weights that are there, but not as we wrote them."""
    present = {name: record for name, record in records.items() if not record.tensors and name in sources}
    return [fault.file for fault in check_files(sources, present)]


def download(
    sources: Sources,
    records: Records,
    into: Path,
    advance: OnBytes = lambda count: None,
    *,
    ahead: int = AHEAD,
    pace: Pace | None = None,
    cached: int = 0,
) -> Iterator[tuple[str, list[Fault]]]:
    """Copy files into a folder. Yield each one's name once it is written, with any faults that a second try left.

    Up to `ahead` bytes are fetched in advance, or fewer if a budget is in force. The first `cached` bytes stay in the
    page cache: if it took them all, the last would push out the first.
    """

    def open_sink(name: str) -> FlushingFile:
        nonlocal cached
        kept = max(0, min(cached, records[name].size))
        cached -= kept
        return FlushingFile(into / name, kept)

    for tries_left in reversed(range(TRIES)):
        again = {}
        with closing(_check_each(sources, records, open_sink, advance, ahead, pace or Pace())) as checked:
            for name, faults in checked:
                if faults and tries_left:
                    logger.debug("Fetching again, since %s", faults[0])
                    again[name] = records[name]
                else:
                    yield name, faults
        records, advance = again, lambda count: None


def read_headers(folder: Folder) -> dict[str, dict[str, SourceTensor]]:
    """Return the tensors of each weights file, from headers that match their checksums."""
    records = folder.manifest.weights
    sources = {name: folder.open(name) for name in records}
    headers = {}
    with DaemonPool(min(CONNECTIONS, len(records))) as pool:
        for name, header in zip(records, pool.map(_fetch_header, sources.values(), records.values()), strict=True):
            if not (tensors := _parse_header(sources[name], header, records[name])):
                raise NeuronLoaderError(f"{folder.name}/{name}: its header {_MISMATCH}.", PREPARE_AGAIN)
            headers[name] = {key: replace(tensor, source=sources[name]) for key, tensor in tensors.items()}
    return headers


def has_header(source: ByteSource, record: FileRecord) -> bool:
    """Return whether a weights file has the size, and the tensors' names and shapes, that `record` stands for."""
    return source.size == record.size and bool(_fetch_header(source, record))


def open_with_safetensors(sources: Sources, records: Records, scratch: Path | None = None) -> Iterator[Fault]:
    """Yield a fault for each weights file that `safetensors` refuses, or in which it finds other tensors.

    The Neuron libraries open the files with it, so it is a second opinion on our own writer and parser. It looks only
    at a file's header and size, so a sparse file in `scratch` stands in for a remote one.
    """
    from safetensors import SafetensorError, safe_open

    for name, record in records.items():
        with ExitStack() as held:
            if not (path := sources[name].path):
                sparse = held.enter_context(tempfile.NamedTemporaryFile(prefix="neuron-loader-", dir=scratch))
                sparse.write(_fetch_header(sources[name], record))
                sparse.truncate(sources[name].size)
                path = Path(sparse.name)
            try:
                with safe_open(path, framework="numpy") as file:
                    found = set(file.keys())
            except SafetensorError as error:
                yield Fault(name, None, f"is refused by safetensors ({error})")
                continue
        if found != record.tensors.keys():
            yield Fault(name, None, "holds other tensors for safetensors than its manifest lists")


def _check_each(
    sources: Sources,
    records: Records,
    open_sink: OpenSink,
    advance: OnBytes,
    ahead: int,
    pace: Pace,
) -> Generator[tuple[str, list[Fault]], None, None]:
    """Pass each file to its sink, if it has one, and then yield its name and its faults."""
    readable = {}
    for name, record in records.items():
        if name not in sources:
            yield name, [Fault(name, None, "is missing")]
        elif sources[name].size != record.size:
            yield name, [Fault(name, None, f"has {sources[name].size} bytes, not {record.size}")]
        else:
            readable[name] = sources[name]
    with closing(_chunks(readable.values(), ahead, pace)) as chunks:
        for name, source in readable.items():
            with open_sink(name) or nullcontext() as sink:
                faults = list(_check_contents(name, source, records[name], _Cursor(chunks, sink, advance)))
            yield name, faults


def _chunks(sources: Iterable[ByteSource], ahead: int, pace: Pace) -> Generator[memoryview, None, None]:
    """Yield the bytes of one file after another. No chunk spans two files."""
    sources = list(sources)
    if all(source.path for source in sources):
        for source in sources:
            pace.nbytes += source.size
            for run in source.stream(0, source.size):
                yield memoryview(run)
        return
    if (spare := spare_memory()) is not None:
        ahead = max(0, min(ahead, spare // 2 - CHUNK))
    extents = [[Extent(it, at, min(CHUNK, it.size - at))] for it in sources for at in range(0, it.size, CHUNK)]
    with closing(prefetched(extents, ahead, pace)) as groups:
        for [data] in groups:
            yield data


class _Cursor:
    """Hands out one file's bytes in runs of any length, and copies them to a sink on the way."""

    def __init__(self, chunks: Iterator[memoryview], sink: Sink | None, advance: OnBytes) -> None:
        self._chunks, self._sink, self._advance = chunks, sink, advance
        self._left = memoryview(b"")

    def take(self, size: int) -> Iterator[memoryview]:
        while size:
            if not self._left:
                self._left = next(self._chunks)
                if self._sink:
                    self._sink.write(self._left)
                self._advance(len(self._left))
            data, self._left = self._left[:size], self._left[size:]
            size -= len(data)
            yield data

    def checksum(self, size: int) -> str:
        hasher = xxhash.xxh3_64()
        for data in self.take(size):
            hasher.update(data)
        return hasher.hexdigest()


def _check_contents(name: str, source: ByteSource, record: FileRecord, cursor: _Cursor) -> Iterator[Fault]:
    if not record.tensors:
        if cursor.checksum(record.size) != record.checksum:
            yield Fault(name, None, _MISMATCH)
        return
    header = b"".join(cursor.take(min(8, record.size)))
    header += b"".join(cursor.take(_header_size(header, record.size) - len(header)))
    tensors = _parse_header(source, header, record)
    if not tensors or len(header) + sum(tensor.nbytes for tensor in tensors.values()) != record.size:
        yield Fault(name, None, "has a damaged header")
        cursor.checksum(record.size - len(header))  # the next file's bytes come after these
        return
    for key, tensor in tensors.items():
        if cursor.checksum(tensor.nbytes) != record.tensors.get(key):
            yield Fault(name, key, _MISMATCH)


def _header_size(start: bytes, file_size: int) -> int:
    """Return the size of all that comes before the first tensor, or that of the length field if it is absurd."""
    size = 8 + int.from_bytes(start[:8], "little")
    return size if size <= min(_LARGEST_HEADER, file_size) else min(8, file_size)


def _fetch_header(source: ByteSource, record: FileRecord) -> bytes:
    """Return all that comes before the first tensor, or nothing if that does not match its checksum."""
    for _ in range(TRIES):
        start = b"".join(source.stream(0, min(_USUAL_HEADER, source.size)))
        size = _header_size(start, source.size)
        header = start[:size] + b"".join(source.stream(len(start), max(0, size - len(start))))
        if checksum(header) == record.checksum:
            return header
    return b""


def _parse_header(source: ByteSource, header: bytes, record: FileRecord) -> dict[str, SourceTensor]:
    if checksum(header) != record.checksum:
        return {}
    try:
        return read_safetensors(HeaderOnly(source.name, source.size, header))
    except InputError:
        return {}


class HeaderOnly(ByteSource):
    """A file of which only the header can be read."""

    def __init__(self, name: str, size: int, header: bytes) -> None:
        self.name, self.identity, self._size, self._header = name, name, size, header

    @property
    def size(self) -> int:
        """Return the size of the whole file."""
        return self._size

    def stream(self, offset: int, size: int, cancelled: Event | None = None) -> Iterator[bytes]:
        """Yield those of these bytes that lie in the header."""
        yield self._header[offset : offset + size]
