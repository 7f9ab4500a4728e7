"""Locks that die with their owner: the kernel drops a `flock` when the process ends, however it ends."""

import errno
import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


@contextmanager
def exclusive(lockfile: Path, on_wait: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Be the only maker of something. The lock file is removed on release, so none is left beside a user's folder."""
    lockfile.parent.mkdir(parents=True, exist_ok=True)
    while True:
        with _opened(lockfile, os.O_RDWR | os.O_CREAT) as fd:
            if not _try_lock(fd, fcntl.LOCK_EX):
                on_wait()
                on_wait = lambda: None  # noqa: E731
                fcntl.flock(fd, fcntl.LOCK_EX)
            if not _still_at(fd, lockfile):
                continue  # its last owner removed it while we waited
            try:
                yield
            finally:
                lockfile.unlink(missing_ok=True)
            return


@contextmanager
def in_use(path: Path) -> Iterator[None]:
    """Keep a folder or file from being pruned while it is read. Needs no write access."""
    with _opened(path, os.O_RDONLY) as fd:
        with suppress(OSError):  # some network file systems have no locks, and reading is still safe there
            fcntl.flock(fd, fcntl.LOCK_SH)
        yield


@contextmanager
def try_claim(path: Path) -> Iterator[bool]:
    """Whether nobody has `path` in use. While this yields True, nobody can start to."""
    with _opened(path, os.O_RDONLY) as fd:
        try:
            claimed = _try_lock(fd, fcntl.LOCK_EX)
        except OSError as error:
            if error.errno != errno.EBADF:
                raise
            claimed = False  # NFS locks only what is open for writing, so we cannot tell
        yield claimed


@contextmanager
def _opened(path: Path, flags: int) -> Iterator[int]:
    fd = os.open(path, flags, 0o666)
    try:
        yield fd
    finally:
        os.close(fd)


def _try_lock(fd: int, mode: int) -> bool:
    try:
        fcntl.flock(fd, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _still_at(fd: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(fd), path.stat())
    except FileNotFoundError:
        return False
