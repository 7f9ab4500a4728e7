"""`neuron_loader.json`: what a prepared folder was made from, and the checksum of every byte in it."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import xxhash

from neuron_loader import __version__
from neuron_loader.errors import InputError, NeuronLoaderError
from neuron_loader.paths import is_inside
from neuron_loader.settings import Settings
from neuron_loader.units import MiB

MANIFEST = "neuron_loader.json"
GRAPHS = "graphs"
"""The subfolder that compiling adds. The manifest does not cover it; each set of graphs has its own checksums."""
FORMAT_VERSION = 1

PREPARE_AGAIN = "Run the command that prepared it again, with --force."


def checksum(data: bytes) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def hash_range(path: Path, offset: int, size: int) -> xxhash.xxh3_64:
    """The state of a checksum after these bytes of a file."""
    hasher = xxhash.xxh3_64()
    with path.open("rb", buffering=0) as file:
        file.seek(offset)
        while size and (data := file.read(min(size, MiB))):
            hasher.update(data)
            size -= len(data)
    return hasher


@dataclass(frozen=True)
class FileRecord:
    size: int
    checksum: str
    """XXH3-64 of the whole file or, for a weights file, of everything before the first tensor."""
    tensors: Mapping[str, str] = field(default_factory=dict)
    """XXH3-64 of each tensor's bytes."""


@dataclass(frozen=True)
class Manifest:
    key: str
    """Changes with the source and with `storage`, and with nothing else."""
    source: Mapping[str, Any]
    """`model` as the user named it, the hub's `commit` or None, and a `fingerprint` of its files."""
    settings: Settings
    """As first asked for. The options that do not change stored bytes are only defaults for `compile` and `load`."""
    storage: Mapping[str, Any]
    """The settings that decided the stored bytes, under the library's own names."""
    files: Mapping[str, FileRecord]

    @property
    def nbytes(self) -> int:
        return sum(record.size for record in self.files.values())

    def encode(self) -> bytes:
        body = {
            "format_version": FORMAT_VERSION,
            "written_by": f"neuron-loader {__version__}",
            "key": self.key,
            "source": self.source,
            "settings": self.settings.to_json(),
            "storage": self.storage,
            "files": {name: vars(record) for name, record in sorted(self.files.items())},
        }
        return json.dumps({**body, "checksum": _checksum_of(body)}, indent=1).encode()

    @classmethod
    def decode(cls, raw: bytes, where: str) -> "Manifest":
        try:
            body = json.loads(raw)
            if body["format_version"] > FORMAT_VERSION:
                raise InputError(
                    f"{where} has format version {body['format_version']}, and this neuron-loader "
                    f"({__version__}) reads up to {FORMAT_VERSION}.",
                    "Upgrade neuron-loader.",
                )
            if body.pop("checksum") != _checksum_of(body):
                raise ValueError("it does not match its own checksum")
            files = {name: FileRecord(**record) for name, record in body["files"].items()}
            if not all(map(is_inside, files)):
                raise ValueError("it names a file outside its folder")
            return cls(body["key"], body["source"], Settings.from_json(body["settings"]), body["storage"], files)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise NeuronLoaderError(f"{where} is damaged: {error}.", PREPARE_AGAIN) from error


@dataclass(frozen=True)
class Folder:
    """A prepared folder whose files are all there at their full size. Only `verify` reads their contents."""

    path: Path
    manifest: Manifest
    config: dict[str, Any]


def is_prepared(path: str | os.PathLike[str]) -> bool:
    return os.path.isfile(os.path.join(path, MANIFEST))


def read_manifest(path: Path) -> Manifest:
    if not is_prepared(path):
        cause = f"it has no {MANIFEST}" if path.is_dir() else "there is no such folder"
        raise InputError(f"{path} is not a prepared folder: {cause}.", "Make one with `neuron-prep MODEL --tp N`.")
    return Manifest.decode((path / MANIFEST).read_bytes(), str(path / MANIFEST))


def open_folder(path: str | os.PathLike[str]) -> Folder:
    root = Path(path).expanduser().absolute()
    manifest = read_manifest(root)
    for name, record in manifest.files.items():
        if fault := size_fault(root / name, record):
            raise NeuronLoaderError(f"{root / name} {fault}.", PREPARE_AGAIN)
    config = (root / "config.json").read_bytes()
    if checksum(config) != manifest.files["config.json"].checksum:
        raise NeuronLoaderError(f"{root / 'config.json'} has changed since the folder was prepared.", PREPARE_AGAIN)
    return Folder(root, manifest, json.loads(config))


def size_fault(path: Path, record: FileRecord) -> str | None:
    if not path.is_file():
        return "is missing"
    size = path.stat().st_size
    return None if size == record.size else f"has {size} bytes, not {record.size}"


def _checksum_of(body: Mapping[str, Any]) -> str:
    return checksum(json.dumps(body, sort_keys=True).encode())
