"""Reads a source tensor a few rows at a time. Mapped pages count as our memory, so each window is soon dropped."""

import ctypes
import mmap
import os
import signal
import threading
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from neuron_loader.checkpoint.types import SourceChangedError, SourceTensor
from neuron_loader.dtypes import Array, carrier
from neuron_loader.stream.linux import populate
from neuron_loader.units import HUGE_PAGE, round_up

Windows = Generator[tuple[range, Array], None, None]

_LINE_ROWS = 64  # so many rows of any type transpose into whole cache lines, which are the fastest to write
_MAP_FIXED = 0x10
_SIGACTION_BYTES = 256  # more than any C library's `struct sigaction`

_libc = ctypes.CDLL(None)
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long

_mappings: dict[int, tuple[int, int]] = {}
"""The address and length of each thread's mapping. One that faults loses its entry."""
_guard_lock = threading.Lock()
_guards = 0
_earlier_action = ctypes.create_string_buffer(_SIGACTION_BYTES)


def windows(tensor: SourceTensor, rows: range, size: int, path: Path, offset: int) -> Windows:
    """Some rows of `tensor`, which begins at `offset` in `path`, about `size` bytes at a time. Close it to stop."""
    whole, dtype = tensor.rows(rows), carrier(tensor.dtype)
    offset += whole.offset - tensor.offset
    skew, strides = offset % HUGE_PAGE, [stride * dtype.itemsize for stride in tensor.strides]
    memory = _map(path, offset - skew, skew + whole.extent, tensor.place.name)
    array = np.ndarray(whole.shape, dtype, memory, skew, strides)
    address, thread = array.ctypes.data, threading.get_ident()
    height = max(1, size // strides[0] if strides[0] else len(rows))
    if height > _LINE_ROWS:
        height -= height % _LINE_ROWS
    _mappings[thread] = address - skew, len(memory)
    try:
        for top in range(0, len(rows), height):
            window, start = rows[top : top + height], top * strides[0]
            # The kernel maps a page's neighbours with it, so go back further than the last window began.
            if behind := (skew + start) // HUGE_PAGE * HUGE_PAGE:
                dropped = max(0, behind - round_up(size, HUGE_PAGE) - 2 * HUGE_PAGE)
                memory.madvise(mmap.MADV_DONTNEED, dropped, behind - dropped)
            populate(address + start, tensor.rows(window).extent)
            yield window, array[top : top + height]
            if thread not in _mappings:
                raise SourceChangedError(tensor.place.name, "shrank, or its disk failed, while it was being read")
    finally:
        _mappings.pop(thread, None)
        memory.madvise(mmap.MADV_DONTNEED)  # the mapping itself goes with the last view of it


def _map(path: Path, offset: int, size: int, name: str) -> mmap.mmap:
    try:
        with path.open("rb", buffering=0) as file:
            # Whole huge pages, as far as the file has them, since only a whole one can be mapped in one step.
            length = max(size, min(round_up(size, HUGE_PAGE), os.fstat(file.fileno()).st_size - offset))
            return mmap.mmap(file.fileno(), length, prot=mmap.PROT_READ, offset=offset)
    except (FileNotFoundError, ValueError) as error:
        raise SourceChangedError(name, "shrank or was removed while it was being read") from error


@contextmanager
def surviving_truncation() -> Iterator[None]:
    """Touching a mapped page that its file no longer has raises SIGBUS. In this block, `windows` reports it instead."""
    global _guards
    with _guard_lock:
        if not _guards:
            _libc.sigaction(signal.SIGBUS, None, _earlier_action)
            _libc.signal(signal.SIGBUS, _on_bus_error)
        _guards += 1
    try:
        yield
    finally:
        with _guard_lock:
            _guards -= 1
            if not _guards:
                _libc.sigaction(signal.SIGBUS, _earlier_action, None)


def _cover_mapping(number: int) -> None:
    """Runs in the faulting thread, which then repeats its read. Python's own handlers run too late for that."""
    if faulting := _mappings.pop(threading.get_ident(), None):
        _libc.mmap(*faulting, mmap.PROT_READ, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED, -1, 0)
    else:
        _libc.sigaction(number, _earlier_action, None)  # not our fault: let it happen again


_on_bus_error = ctypes.CFUNCTYPE(None, ctypes.c_int)(_cover_mapping)
