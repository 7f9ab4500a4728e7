"""Maps a few rows of a source tensor at a time. Mapped pages count as our memory, so each window is soon dropped."""

import ctypes
import mmap
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from neuron_loader.checkpoint.types import SourceChangedError, SourceTensor
from neuron_loader.dtypes import NUMPY, Array
from neuron_loader.stream.linux import populate
from neuron_loader.units import HUGE_PAGE, round_up

_MAP_FIXED = 0x10
_SIGACTION_BYTES = 256  # more than any C library's `struct sigaction`

_libc = ctypes.CDLL(None)
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long

_windows: dict[int, tuple[int, int]] = {}
"""The address and length of each thread's window. A window that faults loses its entry."""
_guard_lock = threading.Lock()
_guards = 0
_earlier_action = ctypes.create_string_buffer(_SIGACTION_BYTES)


@contextmanager
def window(tensor: SourceTensor, path: Path, offset: int) -> Iterator[Array]:
    """`tensor`, whose first element is at `offset` in `path`."""
    skew, dtype = offset % HUGE_PAGE, NUMPY[tensor.dtype]
    try:
        with path.open("rb", buffering=0) as file:
            # Whole huge pages, as far as the file has them, since only a whole one can be mapped in one step.
            in_file = os.fstat(file.fileno()).st_size - (offset - skew)
            length = max(skew + tensor.extent, min(round_up(skew + tensor.extent, HUGE_PAGE), in_file))
            memory = mmap.mmap(file.fileno(), length, prot=mmap.PROT_READ, offset=offset - skew)
    except (FileNotFoundError, ValueError) as error:
        raise SourceChangedError(tensor.place.name, "shrank or was removed while it was being read") from error
    array = np.ndarray(tensor.shape, dtype, memory, skew, [stride * dtype.itemsize for stride in tensor.strides])
    _windows[threading.get_ident()] = array.ctypes.data - skew, len(memory)
    try:
        populate(array.ctypes.data, tensor.extent)
        yield array
    finally:
        faulted = _windows.pop(threading.get_ident(), None) is None
        memory.madvise(mmap.MADV_DONTNEED)  # the mapping itself goes with the last view of it
    if faulted:
        raise SourceChangedError(tensor.place.name, "shrank, or its disk failed, while it was being read")


@contextmanager
def surviving_truncation() -> Iterator[None]:
    """Touching a mapped page that its file no longer has raises SIGBUS. In this block, `window` reports it instead."""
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


def _cover_window(number: int) -> None:
    """Runs in the faulting thread, which then repeats its read. Python's own handlers run too late for that."""
    if faulting := _windows.pop(threading.get_ident(), None):
        _libc.mmap(*faulting, mmap.PROT_READ, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED, -1, 0)
    else:
        _libc.sigaction(number, _earlier_action, None)  # not our fault: let it happen again


_on_bus_error = ctypes.CFUNCTYPE(None, ctypes.c_int)(_cover_window)
