"""Opens a prepared folder where it lies. Unlike a mirror, that writes nothing to this machine for one in S3."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from neuron_loader.errors import NeuronLoaderError
from neuron_loader.events import Progress
from neuron_loader.families.disguise import own_config
from neuron_loader.io.source import ByteSource
from neuron_loader.store.cache.entries import Entry, list_entries
from neuron_loader.store.formats.manifest import CONFIG, GRAPHS, PREPARE_AGAIN, Folder, Origin, checksum, reading
from neuron_loader.store.remote.folder import is_remote, require_remote
from neuron_loader.store.remote.mirror import open_anywhere

_NOWHERE = Path(os.devnull)  # no file is under it, so each is taken from the origin


class Opened(NamedTuple):
    """A prepared folder, and the records of its sets of graphs, oldest first."""

    folder: Folder
    sets: list[Entry]

    @property
    def small_files(self) -> dict[str, ByteSource]:
        """The config and the auxiliary files."""
        return {name: self.folder.open(name) for name in (CONFIG, *self.folder.manifest.auxiliary_files)}


@contextmanager
def open_in_place(path: str | os.PathLike[str], progress: Progress | None) -> Iterator[Opened]:
    """Open the prepared folder at a path or a URL, and keep a local one from being pruned or replaced meanwhile."""
    if not is_remote(path):
        folder = open_anywhere(path, progress)
        with reading(folder):
            yield Opened(folder, _sets(list_entries(folder.path / GRAPHS)))
        return
    remote = require_remote(path, progress)
    remote.require_whole()
    config = remote.files[CONFIG].read(0, remote.files[CONFIG].size)
    if checksum(config) != remote.manifest.files[CONFIG].checksum:
        raise NeuronLoaderError(f"{remote.url}/{CONFIG} has changed since the folder was prepared.", PREPARE_AGAIN)
    origin = Origin(remote.url, remote.files.__getitem__)
    folder = Folder(_NOWHERE, remote.manifest, own_config(json.loads(config)), origin)
    yield Opened(folder, _sets(remote.entries()))


def _sets(entries: list[Entry]) -> list[Entry]:
    """Leave out the records of fallbacks, which lie beside the sets."""
    return [entry for entry in entries if "settings" in entry.facts]
