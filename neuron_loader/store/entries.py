"""Entries of compiled graphs: folders named by a hash of what went into them, with a checksum for every file.

The cache holds one entry for each graph. A prepared folder's `graphs/` holds one for each set of shapes, in the same
format. An entry appears by rename, so it is whole or absent, and a failed build leaves nothing behind.
"""

import json
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from neuron_loader.errors import InputError, NeuronLoaderError
from neuron_loader.events import Progress, note, warn
from neuron_loader.paths import is_inside, key_of, mark_used
from neuron_loader.store.locks import in_use, try_claim
from neuron_loader.store.manifest import FileRecord, hash_range, size_fault
from neuron_loader.store.publish import staging, sync, write_synced

RECORD = "entry.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Usage:
    """What building an entry took."""

    peak_memory: int = 0
    seconds: float = 0.0


Build = Callable[[Path, Path], Usage | None]
"""Given an empty folder and a scratch folder, puts an entry's files in the first."""


@dataclass(frozen=True)
class Entry:
    path: Path
    name: str
    """For people: `token-seqlen2048-batch1`."""
    facts: Mapping[str, Any]
    """Everything that decided the files. Their hash is the folder's name."""
    files: Mapping[str, FileRecord]
    """Regular files only: a symbolic link points at something that has a checksum elsewhere."""
    created: float
    usage: Usage
    made_for: Mapping[str, Any]
    """The first request that needed it. It only helps to explain a miss."""
    built_now: bool = False

    @property
    def nbytes(self) -> int:
        return sum(record.size for record in self.files.values())

    @classmethod
    def decode(cls, raw: bytes, path: Path) -> "Entry":
        """The entry at `path` whose record is `raw`. A newer format is an InputError, and damage its base class."""
        try:
            body = json.loads(raw)
            if body["format_version"] > FORMAT_VERSION:
                raise InputError(
                    f"{path / RECORD} has format version {body['format_version']}, "
                    f"and this neuron-loader reads up to {FORMAT_VERSION}.",
                    "Upgrade neuron-loader.",
                )
            files = {name: FileRecord(**record) for name, record in body["files"].items()}
            if key_of(body["facts"]) != path.name or not files or not all(map(is_inside, files)):
                raise ValueError("it does not describe this entry")
            usage, made_for = Usage(**body["usage"]), dict(body["made_for"])
            return cls(path, str(body["name"]), dict(body["facts"]), files, float(body["created"]), usage, made_for)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise NeuronLoaderError(f"{path / RECORD} is damaged: {error}.") from error


def entry_paths(root: Path) -> list[Path]:
    """Every entry under `root`, sound or not."""
    return sorted(path for path in root.glob("*") if re.fullmatch("[0-9a-f]{20}", path.name) and path.is_dir())


def list_entries(root: Path) -> list[Entry]:
    """The entries under `root` whose records can be read, oldest first. Their files are not checked."""
    entries = []
    for path in entry_paths(root):
        with suppress(NeuronLoaderError):
            entries.append(read_entry(path))
    return sorted(entries, key=lambda entry: entry.created)


def read_entry(path: Path) -> Entry:
    try:
        return Entry.decode((path / RECORD).read_bytes(), path)
    except FileNotFoundError as error:
        raise NeuronLoaderError(f"{path / RECORD} is missing.") from error


def check_entry(path: Path) -> Entry:
    """The entry at `path`, once every byte of it has matched its checksum."""
    entry = read_entry(path)
    for name, record in entry.files.items():
        if fault := size_fault(path / name, record):
            raise NeuronLoaderError(f"{path / name} {fault}.")
        if file_record(path / name) != record:
            raise NeuronLoaderError(f"{path / name} does not match its checksum.")
    return entry


def remove_entry(path: Path) -> bool:
    """Remove an entry unless it is in use."""
    with try_claim(path) as claimed:
        if claimed:
            shutil.rmtree(path)
    return claimed


def file_record(path: Path) -> FileRecord:
    size = path.stat().st_size
    return FileRecord(size, hash_range(path, 0, size).hexdigest())


@contextmanager
def obtain(
    root: Path,
    name: str,
    facts: Mapping[str, Any],
    build: Build,
    progress: Progress | None,
    made_for: Mapping[str, Any] | None = None,
) -> Iterator[Entry]:
    """The sound entry for `facts`, built if need be by one process only, and safe from pruning while it is held."""
    path = root / key_of(facts)
    with ExitStack() as held:
        entry = _hold(path, held, lambda fault: None)
        if entry is None:
            with staging(path, lambda: note(progress, f"Waiting for another process that is making {name}.")) as work:
                entry = _hold(path, held, lambda fault: warn(progress, f"{fault} Making {name} again."))
                entry = entry or _build(
                    path, {"name": name, "facts": facts, "made_for": made_for or {}}, build, work, held
                )
        mark_used(path)
        yield entry


def explain_miss(root: Path, name: str, facts: Mapping[str, Any], made_for: Mapping[str, Any] | None = None) -> str:
    """What differs from the most similar entry under `root`."""

    def differences(entry: Entry) -> list[str]:
        found = _differences(facts, entry.facts)
        # Two hashes of graphs tell a reader nothing, but the requests that they came from do.
        if "graph" in found and made_for and entry.made_for and (causes := _differences(made_for, entry.made_for)):
            del found["graph"]
            found |= causes
        return list(found.values())

    entries = [entry for entry in list_entries(root) if entry.facts.keys() == facts.keys()]
    nearest = min(reversed(entries), key=lambda entry: (len(differences(entry)), entry.name != name), default=None)
    if nearest is None:
        return "the cache has nothing like it"
    return f"against {nearest.name}, {'; '.join(differences(nearest))}" if differences(nearest) else "it is damaged"


def link_or_copy(source: Path, destination: Path) -> None:
    try:
        os.link(source, destination)
    except OSError:
        shutil.copyfile(source, destination)


def _differences(wanted: Mapping[str, Any], stored: Mapping[str, Any]) -> dict[str, str]:
    new, old = _flatten(json.loads(json.dumps(wanted))), _flatten(stored)
    return {
        key: f"{key} is {new.get(key)!r}, not {old.get(key)!r}" for key in new | old if new.get(key) != old.get(key)
    }


def _flatten(facts: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in facts.items():
        flat |= _flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def _hold(path: Path, held: ExitStack, on_damage: Callable[[str], None]) -> Entry | None:
    with ExitStack() as attempt:
        try:
            attempt.enter_context(in_use(path))
            entry = check_entry(path)
        except FileNotFoundError:
            return None
        except InputError:
            raise
        except NeuronLoaderError as error:
            on_damage(error.message)
            return None
        held.push(attempt.pop_all())
        return entry


def _build(path: Path, description: Mapping[str, Any], build: Build, work: Path, held: ExitStack) -> Entry:
    new, scratch = work / "new", work / "scratch"
    for folder in (new, scratch):
        shutil.rmtree(folder, ignore_errors=True)  # what a killed run left
        folder.mkdir()
    try:
        usage = build(new, scratch) or Usage()
        made = [file for file in sorted(new.rglob("*")) if file.is_file() and not file.is_symlink()]
        for file in made:
            sync(file)
        record = {
            "format_version": FORMAT_VERSION,
            **description,
            "files": {str(file.relative_to(new)): asdict(file_record(file)) for file in made},
            "created": time.time(),
            "usage": asdict(usage),
        }
        write_synced(new / RECORD, json.dumps(record, indent=1).encode())
        held.enter_context(in_use(new))
        shutil.rmtree(path, ignore_errors=True)  # a damaged one
        new.rename(path)
    finally:
        shutil.rmtree(new, ignore_errors=True)
    return replace(read_entry(path), built_now=True)
