"""The interface to a store of named objects, and its implementation over a directory."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Protocol

from neuron_loader.errors import InputError
from neuron_loader.io.disk import FlushingFile, files_under, sync
from neuron_loader.io.local import LocalFile
from neuron_loader.io.source import ByteSource

_INCOMING = ".incoming"

Append = Callable[[memoryview], object]
"""Takes an object's next bytes. It may keep the buffer for a while, so nothing may change that afterwards."""
Create = Callable[[str, int], AbstractContextManager[Append]]
"""Opens a new object, given its name and size. The block appends all its bytes."""


class ObjectStore(Protocol):
    """Named objects, each of which appears whole or not at all.

    Example:
        store = open_store("s3://bucket/prefix")
        store.put("notes/a", [b"text"], 4)
        store.files("notes/")["notes/a"].read(0, 4)
    """

    url: str

    def files(self, folder: str) -> dict[str, ByteSource]:
        """Return every object under `folder`, by its whole name. `folder` is empty or ends in a slash.

        Reading one that has since been replaced or removed raises SourceChangedError or FileNotFoundError.
        """

    def size(self, name: str) -> int | None:
        """Return the size of one object, or None if it is absent."""

    def put(self, name: str, chunks: Iterable[bytes], size: int) -> object:
        """Write an object of `size` bytes. `chunks` is read in the caller's thread."""

    def writing(self, memory: int) -> AbstractContextManager[Create]:
        """Write objects one after another, with about `memory` bytes on their way. All exist once the block ends."""

    def remove(self, name: str) -> None:
        """Remove an object, if it is there."""

    def clear(self, folder: str, names: Iterable[str]) -> None:
        """Remove these objects of a folder, and whatever a `put` that was killed left there."""


class Directory:
    """An `ObjectStore` on a local or a shared disk."""

    def __init__(self, root: Path) -> None:
        self.url, self._root = str(root), root

    def files(self, folder: str) -> dict[str, ByteSource]:
        """Return the regular files under `folder`."""
        files: dict[str, ByteSource] = {}
        for path in files_under(self._root / folder):
            with suppress(OSError, InputError):  # removed meanwhile, or a named pipe or the like
                files[path.relative_to(self._root).as_posix()] = LocalFile(path)
        return files

    def size(self, name: str) -> int | None:
        """Return the size of a file, or None if it is absent."""
        with suppress(FileNotFoundError):
            return (self._root / name).stat().st_size
        return None

    def put(self, name: str, chunks: Iterable[bytes], size: int) -> None:
        """Write a file."""
        with self._create(name, size) as append:
            for data in chunks:
                append(memoryview(data))

    def writing(self, memory: int) -> AbstractContextManager[Create]:
        """Write files, each of which is on the disk before the next begins."""
        return nullcontext(self._create)

    def remove(self, name: str) -> None:
        """Remove a file, and any unfinished copy of it."""
        for ending in (_INCOMING, ""):
            (self._root / (name + ending)).unlink(missing_ok=True)

    def clear(self, folder: str, names: Iterable[str]) -> None:
        """Remove these files of a folder, and the directories that this leaves empty."""
        for name in names:
            (self._root / folder / name).unlink(missing_ok=True)
        for path, _, _ in os.walk(self._root / folder, topdown=False):
            with suppress(OSError):
                os.rmdir(path)

    @contextmanager
    def _create(self, name: str, size: int) -> Iterator[Append]:
        """Write a file under another name, and rename it once it is on the disk."""
        incoming = self._root / (name + _INCOMING)
        with FlushingFile(incoming) as file:
            yield file.write
        incoming.replace(self._root / name)
        sync(incoming.parent)


def under(files: Mapping[str, ByteSource], folder: str) -> dict[str, ByteSource]:
    """Return the part of a listing that lies in `folder`, by the names that the files have there."""
    return {name.removeprefix(folder): file for name, file in files.items() if name.startswith(folder)}
