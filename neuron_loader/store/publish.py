"""A folder appears whole or not at all: it is built beside its final place and renamed into it.

The work area of `parent/name` is `parent/.name.partial/`. It holds `new/`, the folder being built, with the journal
and spill files next to it, and for a moment `old/`, the folder being replaced.
"""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from neuron_loader.errors import InputError, NeuronLoaderError
from neuron_loader.store.locks import exclusive, in_use
from neuron_loader.store.manifest import GRAPHS, MANIFEST, is_prepared, read_manifest

WORK_SUFFIX = ".partial"
_MARK = "neuron-loader-work-area"


@contextmanager
def staging(final: Path, on_wait: Callable[[], None] = lambda: None) -> Iterator[Path]:
    """Lock `final` against other makers and yield its work area, with whatever an interrupted run left there."""
    work, lock = _beside(final)
    with exclusive(lock, on_wait):
        work.mkdir(exist_ok=True)
        if not (work / _MARK).exists() and any(work.iterdir()):
            raise InputError(f"{work} is in the way, and neuron-loader did not make it.", "Move it, or change --out.")
        (work / _MARK).touch()
        if is_prepared(work / "old") and not final.exists():
            (work / "old").rename(final)  # the last run died between its two renames
        try:
            with in_use(work):
                yield work
        finally:
            if work.exists() and not (work / "new").exists():
                discard(work)


def tidy(final: Path) -> None:
    """Remove what a run left beside `final` if it was killed just after publishing."""
    work, lock = _beside(final)
    if (work.exists() or lock.exists()) and not (work / "new").exists():
        with suppress(OSError, InputError), staging(final):
            pass


def publish(work: Path, final: Path) -> None:
    """Put `work/new`, whose files are already synced, in the place of `final`."""
    for folder, _, _ in os.walk(work / "new"):
        sync(Path(folder))
    require_ours(final)
    if is_prepared(final):
        shutil.rmtree(work / "old", ignore_errors=True)
        final.rename(work / "old")
    try:
        (work / "new").rename(final)
    except OSError:
        with suppress(FileNotFoundError):
            (work / "old").rename(final)
        raise
    sync(final.parent)
    discard(work)


def is_work_area(path: Path) -> bool:
    return path.name.endswith(WORK_SUFFIX) and (path / _MARK).exists()


def discard(work: Path) -> None:
    """Remove a work area, its mark last, so that a half-removed one is still known to be ours."""
    for entry in sorted(work.iterdir(), key=lambda entry: entry.name == _MARK):
        shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
    work.rmdir()


def require_ours(final: Path) -> None:
    """Refuse to replace anything but an empty folder, or a prepared one to which nothing was added."""
    if not final.exists():
        return
    if not final.is_dir():
        raise InputError(f"{final} is a file, not a folder.", "Give --out a new or empty folder.")
    if os.path.ismount(final):
        raise InputError(
            f"{final} is a mount point, so a finished folder cannot be renamed into its place.",
            f"Give --out a folder inside it, such as {final / 'model'}.",
        )
    ours: set[str] = set()
    if is_prepared(final):
        try:
            ours = {MANIFEST, *read_manifest(final).files}
        except NeuronLoaderError as error:
            remedy = f"Without it we cannot tell which files are ours. Delete {final} yourself, or change --out."
            raise InputError(error.message, remedy) from error
    for path in final.rglob("*"):
        name = path.relative_to(final)
        holds_ours = path.is_dir() and any(file.startswith(f"{name}/") for file in ours)
        if str(name) not in ours and not holds_ours and not (ours and name.parts[0] == GRAPHS):
            raise InputError(
                f"{final} holds {name}, which neuron-loader did not make.",
                "Give --out a new or empty folder, or move that out of the way.",
            )


def _beside(final: Path) -> tuple[Path, Path]:
    return final.with_name(f".{final.name}{WORK_SUFFIX}"), final.with_name(f".{final.name}.lock")


def write_synced(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    sync(path)


def sync(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
