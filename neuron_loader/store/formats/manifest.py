"""Reads and writes `neuron_loader.json`, which says what a prepared folder was made from and checksums every byte."""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from neuron_loader import __version__
from neuron_loader.errors import InputError, NeuronLoaderError
from neuron_loader.families.disguise import own_config
from neuron_loader.io.local import LocalFile
from neuron_loader.io.locks import in_use
from neuron_loader.io.source import ByteSource
from neuron_loader.options.settings import DTYPES, LAYOUTS, Settings
from neuron_loader.paths import mark_used, user_path
from neuron_loader.store.formats.records import decoding, is_plain_name, read_record, typed
from neuron_loader.units import MiB

MANIFEST = "neuron_loader.json"
CONFIG = "config.json"
WEIGHTS = "weights"
"""The subfolder of rank files, for a library that reads them itself, and the link to it in each set of graphs."""
GRAPHS = "graphs"
"""The subfolder that compiling adds. The manifest does not cover it; each set of graphs has its own checksums."""
ORIGIN = "neuron_loader.origin"
"""Only in a mirror: where the folder itself is."""
FORMAT_VERSION = 1
MANIFEST_LIMIT = 32 * MiB  # 400,000 tensors, where Llama 405B at tp 64 has under 100,000
_MOST_RANKS = 1 << 16

PREPARE_AGAIN = "Run the command that prepared it again, with --force."


def checksum(data: bytes) -> str:
    """Return the XXH3-64 of some bytes, in hex."""
    return xxhash.xxh3_64_hexdigest(data)


def hash_range(path: Path, offset: int, size: int) -> xxhash.xxh3_64:
    """Return the state of a checksum after these bytes of a file."""
    hasher = xxhash.xxh3_64()
    with path.open("rb", buffering=0) as file:
        file.seek(offset)
        while size and (data := file.read(min(size, MiB))):
            hasher.update(data)
            size -= len(data)
    return hasher


@dataclass(frozen=True)
class FileRecord:
    """The size and checksums of one stored file."""

    size: int
    checksum: str
    """XXH3-64 of the whole file or, for a weights file, of everything before the first tensor."""
    tensors: Mapping[str, str] = field(default_factory=dict)
    """XXH3-64 of each tensor's bytes."""


@dataclass(frozen=True)
class Manifest:
    """The description of a prepared folder, whose presence makes the folder exist."""

    key: str
    """Changes with the source and with `storage`, and with nothing else."""
    source: Mapping[str, Any]
    """`model` as the user named it, the hub's `commit` or None, and a `fingerprint` of its files.

    It may have `weights`, which is `key` but for the files that are only copied, for an adapter its `base`, and for a
    local source a hash of its `contents`. `hf_overrides` has any fields that the user put in its config.
    """
    settings: Settings
    """As first asked for. The options that do not change stored bytes are only defaults for `compile` and `load`."""
    storage: Mapping[str, Any]
    """The settings that decided the stored bytes, under the library's own names."""
    files: Mapping[str, FileRecord]
    written_by: str = field(default=f"neuron-loader {__version__}", compare=False)
    created: float | None = field(default=None, compare=False)
    """Seconds since 1970. Older folders have none."""

    @property
    def nbytes(self) -> int:
        """Return the size of all the files that it lists."""
        return sum(record.size for record in self.files.values())

    @property
    def weights(self) -> dict[str, FileRecord]:
        """Return the records of the weights files."""
        return {name: record for name, record in self.files.items() if record.tensors}

    @property
    def auxiliary_files(self) -> dict[str, FileRecord]:
        """Return the records of the auxiliary files, which were copied from the source and may be edited."""
        return {name: record for name, record in self.files.items() if not record.tensors and name != CONFIG}

    def encode(self) -> bytes:
        """Return the manifest's bytes, with a checksum of their own."""
        body = {
            "format_version": FORMAT_VERSION,
            "written_by": self.written_by,
            **({} if self.created is None else {"created": self.created}),
            "key": self.key,
            "source": self.source,
            "settings": self.settings.to_json(),
            "own_keywords": self.settings.own_keywords,
            "storage": self.storage,
            "files": {name: vars(record) for name, record in sorted(self.files.items())},
        }
        return json.dumps({**body, "checksum": _checksum_of(body)}, indent=1).encode()

    @classmethod
    def decode(cls, raw: bytes, where: str) -> "Manifest":
        """Parse and validate a manifest. `where` names it in errors."""
        with decoding(raw, where, FORMAT_VERSION, PREPARE_AGAIN) as body:
            if body.pop("checksum") != _checksum_of(body):
                raise ValueError("it does not match its own checksum")
            source, files = typed(body["source"], Mapping[str, Any]), file_records(body["files"])
            for origin in (source, *(source.get(role, source) for role in ("base", "tokenizer", "draft"))):
                typed(origin["model"], str), typed(origin["commit"], str | None)
            if CONFIG not in files or not re.fullmatch("[0-9a-f]{20}", body["key"]):
                raise ValueError("it does not describe a prepared folder")
            stored = typed(body["settings"], Settings)
            if stored["layout"] not in LAYOUTS or stored["dtype"] not in DTYPES or not 0 < stored["tp"] <= _MOST_RANKS:
                raise ValueError(f"no folder is {stored['layout']!r}, tp {stored['tp']}, {stored['dtype']!r}")
            settings = Settings.from_json(stored, typed(body.get("own_keywords"), Mapping[str, Any] | None))
            typed(source.get("contents"), str | None), typed(source.get("hf_overrides", {}), Mapping[str, Any])
            storage, written_by = typed(body["storage"], Mapping[str, Any]), typed(body["written_by"], str)
            if storage["layout"] != settings.layout:
                raise ValueError("its settings and its storage are for different layouts")
            created = typed(body.get("created"), float | None)
            return cls(body["key"], source, settings, storage, files, written_by, created)


def file_records(listed: Any) -> dict[str, FileRecord]:
    """Validate and return the `files` of a manifest or of another record."""
    if stray := [name for name in typed(listed, Mapping[str, FileRecord]) if not is_plain_name(name)]:
        raise ValueError(f"{stray[0]!r} leads outside its folder")
    return {name: FileRecord(**record) for name, record in listed.items()}


class Origin(NamedTuple):
    """The remote folder that a mirror stands for, and a function that opens its files by name."""

    url: str
    open: Callable[[str], ByteSource]


@dataclass(frozen=True)
class Folder:
    """A prepared folder whose files are all there, its weights at their full size. Their contents are not checked.

    Example:
        folder = open_folder("llama-tp2")
        with reading(folder):
            print(folder.manifest.settings.tp, list(folder.manifest.weights))
    """

    path: Path
    manifest: Manifest
    config: dict[str, Any]
    origin: Origin | None = None
    """Set if `path` is only the mirror of a folder that is kept elsewhere, and so may lack its weights."""

    @property
    def name(self) -> str:
        """Return the path or URL that the user knows it by."""
        return self.origin.url if self.origin else str(self.path)

    def open(self, file: str) -> ByteSource:
        """Return the byte source of one of its files, wherever that is."""
        path = self.path / file
        return self.origin.open(file) if self.origin and not path.exists() else LocalFile(path)


def is_prepared(path: str | os.PathLike[str]) -> bool:
    """Return whether a local folder has a manifest."""
    return os.path.isfile(os.path.join(path, MANIFEST))


def read_manifest(path: Path) -> Manifest:
    """Return the manifest of a local folder."""
    if not is_prepared(path):
        cause = f"it has no {MANIFEST}" if path.is_dir() else "there is no such folder"
        raise InputError(f"{path} is not a prepared folder: {cause}.", "Make one with `neuron-prep MODEL --tp N`.")
    return Manifest.decode(read_record(path / MANIFEST, MANIFEST_LIMIT, PREPARE_AGAIN), str(path / MANIFEST))


def open_folder(path: str | os.PathLike[str], origin: Origin | None = None) -> Folder:
    """Open a local prepared folder, checking its config.json and the size of its weights."""
    root = user_path(path)
    manifest = read_manifest(root)
    auxiliary = manifest.auxiliary_files
    for name, record in manifest.files.items():
        if (name in auxiliary and (root / name).is_file()) or (origin and record.tensors):
            continue
        if cause := size_error(root / name, record):
            raise NeuronLoaderError(f"{root / name} {cause}.", PREPARE_AGAIN)
    if file_record(root / CONFIG) != manifest.files[CONFIG]:
        raise NeuronLoaderError(f"{root / CONFIG} has changed since the folder was prepared.", PREPARE_AGAIN)
    return Folder(root, manifest, own_config(json.loads((root / CONFIG).read_bytes())), origin)


@contextmanager
def reading(folder: Folder) -> Iterator[None]:
    """Keep an opened folder from being pruned or replaced."""
    with in_use(folder.path):
        if read_manifest(folder.path).weights != folder.manifest.weights:
            raise NeuronLoaderError(f"{folder.path} was replaced just now.", "Run the command again.")
        mark_used(folder.path)
        yield


def file_record(path: Path) -> FileRecord:
    """Return the size and checksum of a whole file."""
    size = path.stat().st_size
    return FileRecord(size, hash_range(path, 0, size).hexdigest())


def size_error(path: Path, record: FileRecord) -> str | None:
    """Say what is wrong with a file's presence or size, or return None."""
    if not path.is_file():
        return "is missing"
    size = path.stat().st_size
    return None if size == record.size else f"has {size} bytes, not {record.size}"


def _checksum_of(body: Mapping[str, Any]) -> str:
    return checksum(json.dumps(body, sort_keys=True).encode())
