"""Hashes the contents of a local source, which has no commit to be known by, for `info` to show."""

import threading

import xxhash

from neuron_loader.checkpoint.types import Checkpoint
from neuron_loader.io.source import ByteSource
from neuron_loader.paths import key_of
from neuron_loader.stream.mapping import mapped
from neuron_loader.units import MiB

_BLOCK = MiB


class ContentHash:
    """A hash of a checkpoint's config and local weights files, whatever their names, places and times.

    A file's hash is the sum of its blocks' XXH3-128, each seeded with its number. So blocks can be added in any order,
    as converting brings them into the page cache, and the disk is not read twice.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        origins = [{"model": checkpoint.name, "commit": checkpoint.commit}, checkpoint.base]
        roots = tuple(str(origin["model"]) for origin in origins if origin and not origin["commit"])
        files = [file for file in checkpoint.sources if file.name.startswith(roots) and not file.download_bytes]
        self._settings = [checkpoint.config, *checkpoint.recipe]
        self._sums = dict.fromkeys(files, 0)
        self._added = {file: bytearray(-(-file.size // _BLOCK)) for file in files}
        self._lock = threading.Lock()

    def add(self, file: ByteSource, offset: int, size: int) -> None:
        """Hash the blocks that begin in this range of a file, but for any that are done. Threads may share this."""
        if file not in self._sums:
            return
        for block in range(-(-offset // _BLOCK), -(-(offset + size) // _BLOCK)):
            if self._added[file][block]:
                continue
            digest = _hash_block(file, block)
            with self._lock:
                if not self._added[file][block]:
                    self._sums[file] += digest
                    self._added[file][block] = True

    def finish(self) -> str | None:
        """Read whatever was not added, and return the hash. None if no weights file is local."""
        for file in self._sums:
            self.add(file, 0, file.size)
        return key_of([self._settings, sorted(self._sums.values())]) if self._sums else None


def _hash_block(file: ByteSource, block: int) -> int:
    """Return the hash of one block, made in the page cache itself: copying it out would take longer than hashing."""
    start = block * _BLOCK
    size = min(_BLOCK, file.size - start)
    data = mapped(file.path, start, size, file.name) if file.path else file.read(start, size)
    return xxhash.xxh3_128(data, seed=block).intdigest()
