"""How a part of the cache is kept in a remote store, and copied there and back with every byte checked.

A parcel is a folder of the cache: its files go to `NAME/` in the store, and then its record to `parcels/NAME.json`.
Only a record makes a parcel exist, so an interrupted push leaves nothing to pull.
"""

import io
import json
import posixpath
import re
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import xxhash

from neuron_loader.errors import NeuronLoaderError
from neuron_loader.paths import is_inside
from neuron_loader.store.manifest import GRAPHS, FileRecord
from neuron_loader.store.remote import FlushingFile, Remote
from neuron_loader.units import MiB

FORMAT_VERSION = 1

_RECORDS = "parcels"
_RECORD_LIMIT = 16 * MiB
_KEY = "[0-9a-f]{20}"
_NAME = re.compile(rf"graphs/{_KEY}|weights/\w[\w.-]*-{_KEY}(/{GRAPHS}/{_KEY})?", re.ASCII)

OnBytes = Callable[[int], None]


class UnsoundError(NeuronLoaderError):
    """One parcel cannot be copied; the others still can."""


@dataclass(frozen=True)
class Parcel:
    name: str
    """Its path in the cache: `weights/FOLDER`, `weights/FOLDER/graphs/KEY` or `graphs/KEY`."""
    description: str
    files: Mapping[str, FileRecord]
    """With the checksum of each whole file."""
    links: Mapping[str, str]

    @property
    def nbytes(self) -> int:
        return sum(record.size for record in self.files.values())


def folder_of(name: str) -> str | None:
    """For a set of graphs, the name of the prepared folder that it lies in."""
    return name.rpartition(f"/{GRAPHS}/")[0] or None


def is_folder(name: str) -> bool:
    return name.startswith("weights/") and not folder_of(name)


def parcel_names(remote: Remote) -> list[str]:
    """Each folder comes before its sets of graphs. Whatever else the store holds is none of our business."""
    records = (name for name in remote.names(_RECORDS) if name.endswith(".json"))
    return sorted(filter(_NAME.fullmatch, (name[len(_RECORDS) + 1 : -len(".json")] for name in records)))


def read_parcel(remote: Remote, name: str) -> Parcel:
    record, raw = f"{_RECORDS}/{name}.json", io.BytesIO()
    where = f"{remote.url}/{record}"
    remote.get(record, _Tally(raw, lambda count: None, where, _RECORD_LIMIT))
    try:
        body = json.loads(raw.getvalue())
        if body["format_version"] > FORMAT_VERSION:
            versions = f"format version {body['format_version']}, and this neuron-loader reads up to {FORMAT_VERSION}"
            raise UnsoundError(f"{where} has {versions}.", "Upgrade neuron-loader.")
        files = {file: FileRecord(int(it["size"]), it["checksum"]) for file, it in body["files"].items()}
        parcel = Parcel(name, str(body["description"]), files, dict(body["links"]))
        if stray := _stray_name(parcel):
            raise ValueError(f"{stray!r} leads outside its folder")
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise _damaged(where, f"is damaged: {error}") from error
    return parcel


def send(remote: Remote, name: str, description: str, folder: Path, files: list[str], on_bytes: OnBytes) -> Parcel:
    """Copy these files and symbolic links of `folder` to the store."""
    links = {
        file: str((folder / file).readlink()) for file in files if folder_of(name) and (folder / file).is_symlink()
    }
    if stray := _stray_name(Parcel(name, description, {}, links)):
        raise UnsoundError(f"{folder / stray} points outside the prepared folder.", "Compile it again.")
    records = {}
    for file in (file for file in files if file not in links):
        with (folder / file).open("rb") as source:
            size = (folder / file).stat().st_size
            tally = _Tally(source, on_bytes, str(folder / file), size)
            remote.put(f"{name}/{file}", tally, size)
        records[file] = tally.record()
    body = {
        "format_version": FORMAT_VERSION,
        "description": description,
        "files": {file: {"size": record.size, "checksum": record.checksum} for file, record in records.items()},
        "links": links,
    }
    raw = json.dumps(body, indent=1).encode()
    remote.put(f"{_RECORDS}/{name}.json", io.BytesIO(raw), len(raw))
    return Parcel(name, description, records, links)


def receive(remote: Remote, parcel: Parcel, folder: Path, on_bytes: OnBytes) -> None:
    """Fill a new folder with the parcel."""
    folder.mkdir(parents=True)
    for file, record in parcel.files.items():
        where = f"{remote.url}/{parcel.name}/{file}"
        with closing(FlushingFile(folder / file)) as sink:
            tally = _Tally(sink, on_bytes, where, record.size)
            try:
                remote.get(f"{parcel.name}/{file}", tally)
            except FileNotFoundError as error:
                raise _damaged(where, "is missing") from error
        if tally.record() != record:
            raise _damaged(where, "does not match its checksum")
    for link, target in parcel.links.items():
        (folder / link).parent.mkdir(parents=True, exist_ok=True)
        (folder / link).symlink_to(target)


def _stray_name(parcel: Parcel) -> str | None:
    """The first file or link that could reach outside the parcel's place, or for a link, its prepared folder."""
    names = {*parcel.files, *parcel.links}
    for name in (*parcel.files, *parcel.links):
        lies_under_another = any(str(parent) in names for parent in PurePosixPath(name).parents)
        if not is_inside(name) or posixpath.normpath(name) != name or lies_under_another or not name.isprintable():
            return name
    folder = folder_of(parcel.name)
    for name, target in parcel.links.items():
        # In normal form `..` can only lead, so it climbs real folders and never back out of another link.
        end = posixpath.normpath(posixpath.join(parcel.name, posixpath.dirname(name), target))
        is_plain = posixpath.normpath(target) == target and target.isprintable() and name not in parcel.files
        if not (folder and is_plain and end.startswith(f"{folder}/")):
            return name
    return None


def _damaged(where: str, fault: str) -> UnsoundError:
    return UnsoundError(f"{where} {fault}.", "Push it again with `neuron-prep cache push --force`.")


class _Tally:
    """Stands before a file, to count and hash the bytes that pass, and to stop a source that runs on too long."""

    def __init__(self, file: Any, on_bytes: OnBytes, where: str, limit: int) -> None:
        self._file, self._on_bytes, self._where, self._limit = file, on_bytes, where, limit
        self._digest, self._size = xxhash.xxh3_64(), 0

    def read(self, size: int = -1, /) -> bytes:
        return self._count(self._file.read(size))

    def write(self, data: bytes, /) -> int:
        return int(self._file.write(self._count(data)))

    def record(self) -> FileRecord:
        return FileRecord(self._size, self._digest.hexdigest())

    def _count(self, data: bytes) -> bytes:
        self._size += len(data)
        if self._size > self._limit:
            raise _damaged(self._where, f"is larger than the {self._limit} bytes that were expected")
        self._digest.update(data)
        self._on_bytes(len(data))
        return data
