"""Sends, receives, lists and removes the items of a store.

An item is a folder of the cache: its files go to a folder in the store, and then its record, which lists them.
Only a record makes an item exist, so an interrupted push leaves nothing to pull.
"""

import json
import posixpath
from collections.abc import Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath

import xxhash

from neuron_loader.errors import NeuronLoaderError, explaining_os_errors
from neuron_loader.events import Progress, warn
from neuron_loader.host.memory import available_memory
from neuron_loader.io.direct import DirectFile
from neuron_loader.io.objects import Append, Create, ObjectStore
from neuron_loader.io.prefetch import AHEAD
from neuron_loader.io.source import SourceChangedError
from neuron_loader.store.cache.inventory import Item, Kind
from neuron_loader.store.checking import OnBytes, Records, Sources, check_files, download, local_files
from neuron_loader.store.formats.manifest import GRAPHS, PREPARE_AGAIN, FileRecord, file_records
from neuron_loader.store.formats.records import (
    DamagedError,
    NewerFormatError,
    decoding,
    fetch_record,
    is_plain_name,
    typed,
)
from neuron_loader.store.transfer.versions import Version, current, files_of, is_garbage, list_versions, remove_version
from neuron_loader.terminal import printable
from neuron_loader.units import MiB

FORMAT_VERSION = 2
PUSH_AGAIN = "Push it again with `neuron-prep cache push --force`."

_RECORD_LIMIT = MiB
_GONE = FileNotFoundError, SourceChangedError


class InvalidItemError(NeuronLoaderError):
    """One item cannot be copied. The others still can."""


class DamagedItemError(InvalidItemError):
    """An item on this machine does not match its checksums."""


@dataclass(frozen=True)
class StoredItem:
    """One version of an item, as its record describes it."""

    version: Version
    description: str
    files: Mapping[str, FileRecord]
    """With the checksum of each whole file."""
    links: Mapping[str, str]

    @property
    def name(self) -> str:
        """Return its path in the cache."""
        return self.version.name

    @property
    def nbytes(self) -> int:
        """Return the size of its files."""
        return sum(record.size for record in self.files.values())


def folder_of(name: str) -> str | None:
    """Return the name of the prepared folder that a set of graphs lies in, or None for any other item."""
    return name.rpartition(f"/{GRAPHS}/")[0] or None


def is_folder(name: str) -> bool:
    """Return whether this is the name of a prepared folder."""
    return name.startswith("weights/") and not folder_of(name)


def read_item(store: ObjectStore, version: Version) -> StoredItem:
    """Read and validate the record of a version that was listed."""
    assert version.listed
    return fetch_record(version.listed, _RECORD_LIMIT, partial(_decode_item, store, version))


def _decode_item(store: ObjectStore, version: Version, raw: bytes) -> StoredItem:
    with decoding(raw, f"{store.url}/{version.record}", FORMAT_VERSION, PUSH_AGAIN) as body:
        files, links = file_records(body["files"]), typed(body["links"], Mapping[str, str])
        names = {*files, *links}
        strays = [name for name in sorted(names) if not names.isdisjoint(map(str, PurePosixPath(name).parents))]
        strays += [name for name, target in links.items() if name in files or not _stays_in(version.name, name, target)]
        if strays:
            raise ValueError(f"{strays[0]!r} leads outside its folder")
        return StoredItem(version, typed(body["description"], str), files, links)


def send(
    store: ObjectStore,
    version: Version,
    description: str,
    folder: Path,
    expected: Records,
    link_names: Sequence[str],
    on_bytes: OnBytes,
) -> StoredItem:
    """Copy files of `folder` to the store, and those of its links that stay within their prepared folder.

    Each file is checked against `expected` on its way, so it is read once. If one fails, no record is written.
    """
    names = [*expected, *link_names]
    targets = {name: str((folder / name).readlink()) for name in names if _is_link(version, folder / name)}
    links = {name: target for name, target in targets.items() if _stays_in(version.name, name, target)}
    # The small files go first, since those are the ones that people edit.
    files = sorted((name for name in expected if name not in targets), key=lambda name: expected[name].size)
    with store.writing(_window()) as create:
        records = {name: _send_file(create, version, folder, name, expected[name], on_bytes) for name in files}
    if not records.keys() <= files_of(store, version).keys():
        raise InvalidItemError(f"Its files were removed from {store.url} as they arrived.", "Push it again.")
    body = {
        "format_version": FORMAT_VERSION,
        "description": description,
        "files": {name: {"size": record.size, "checksum": record.checksum} for name, record in records.items()},
        "links": links,
    }
    raw = json.dumps(body, indent=1).encode()
    store.put(version.record, [raw], len(raw))
    with suppress(OSError, NeuronLoaderError):  # beside a record, it means nothing
        store.remove(version.marker)
    return StoredItem(version, description, records, links)


def receive(store: ObjectStore, item: StoredItem, folder: Path, on_bytes: OnBytes) -> None:
    """Fill a new folder with the item, checking every byte."""
    where = f"{store.url}/{item.version.folder}"
    folder.mkdir(parents=True)
    try:
        sources = _direct(files_of(store, item.version))
        for _, faults in download(sources, item.files, folder, on_bytes, ahead=_window()):
            if faults:
                raise InvalidItemError(f"{where}/{faults[0].file} {faults[0].cause}.", PUSH_AGAIN)
    except _GONE as error:
        raise InvalidItemError(f"{where} was removed while it was being read.", PUSH_AGAIN) from error
    for link, target in item.links.items():
        (folder / link).parent.mkdir(parents=True, exist_ok=True)
        with suppress(OSError):  # a disk with no links, where loading does without
            (folder / link).symlink_to(target)


def _window() -> int:
    """Return how many bytes may be on their way: what keeps every connection busy, or less if memory is short."""
    return min(AHEAD, available_memory() // 8)


def _direct(sources: Sources) -> Sources:
    return {name: DirectFile(source) if source.path else source for name, source in sources.items()}


class _Hashing:
    """Passes a file's bytes on, and makes the checksum of the whole file, which is what a store records."""

    def __init__(self, append: Append) -> None:
        self._append, self.hasher = append, xxhash.xxh3_64()

    def write(self, data: memoryview, /) -> None:
        self.hasher.update(data)
        self._append(data)


def _send_file(
    create: Create, version: Version, folder: Path, name: str, expected: FileRecord, on_bytes: OnBytes
) -> FileRecord:
    with create(f"{version.folder}/{name}", expected.size) as append:
        sources, sink = _direct(local_files(folder, [name])), _Hashing(append)
        if faults := check_files(sources, {name: expected}, on_bytes, lambda _: nullcontext(sink)):
            raise DamagedItemError(f"{folder} is damaged, or was edited: {faults[0]}.", PREPARE_AGAIN)
    return FileRecord(expected.size, sink.hasher.hexdigest())


def _is_link(version: Version, path: Path) -> bool:
    return not is_folder(version.name) and path.is_symlink()


def _stays_in(item: str, link: str, target: str) -> bool:
    """Return whether a link of this item stays within the item's prepared folder."""
    # In normal form `..` can only lead, so it climbs real folders and never back out of another link.
    is_plain = is_plain_name(link) and posixpath.normpath(target) == target and target.isprintable()
    end = posixpath.normpath(posixpath.join(item, posixpath.dirname(link), target))
    return is_plain and folder_of(item) is not None and end.startswith(f"{folder_of(item)}/")


def list_store(store: ObjectStore) -> list[Item]:
    """Return a store's items, the oldest push first. A store does not record reads."""
    versions = list_versions(store)
    items = []
    for version in versions:
        with suppress(*_GONE):  # another host removed it meanwhile
            items.append(_examine(store, version, [other for other in versions if other.name == version.name]))
    return sorted(items, key=lambda item: item.last_used)


def sweep(store: ObjectStore, progress: Progress | None) -> None:
    """Remove what killed or overtaken pushes left. Someone who may not delete only gets a warning."""
    try:
        with explaining_os_errors():
            versions = list_versions(store)
            for version in versions:
                if is_garbage(store, version, versions):
                    with suppress(*_GONE):  # another host is removing it, which must not stop us before the rest
                        _remove(store, version)
    except NeuronLoaderError as error:
        warn(progress, f"What earlier pushes left in {store.url} stays there: {error.message}")


def _examine(store: ObjectStore, version: Version, of_its_name: Sequence[Version]) -> Item:
    is_current = current(of_its_name).get(version.name) == version
    kind: Kind = "partial" if not is_current else "weights" if is_folder(version.name) else "graph"
    in_use = not is_current and not is_garbage(store, version, of_its_name)
    try:
        description = read_item(store, version).description if is_current else "unfinished or replaced push"
    except (DamagedError, NewerFormatError):
        description = "damaged, or from a newer neuron-loader"
    # Earlier versions go first, or one of them would become current.
    going = [other for other in of_its_name if other == version or (is_current and other.id < version.id)]
    return Item(
        kind,
        version.name if is_current else version.folder,
        f"{store.url}/{version.folder}",
        printable(description),
        version.written,
        in_use,
        {(version.folder, name): file.size for name, file in files_of(store, version).items()},
        partial(_remove_item, store, going, in_use),
    )


def _remove_item(store: ObjectStore, versions: Sequence[Version], in_use: bool, dry_run: bool) -> bool:
    if not in_use and not dry_run:
        for version in versions:
            _remove(store, version)
    return not in_use


def _remove(store: ObjectStore, version: Version) -> None:
    """Remove a version, but leave any file that someone has put beside those in its record."""
    files = set(files_of(store, version))
    if version.is_whole:
        with suppress(DamagedError, *_GONE):
            files &= set(read_item(store, version).files)
    remove_version(store, version, files)
