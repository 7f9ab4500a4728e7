"""Reads every byte of a prepared folder against its manifest and, if asked, against its checkpoint."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from neuron_loader.backends import BACKENDS, make_plan, storage_of
from neuron_loader.checkpoint import open_checkpoint
from neuron_loader.checkpoint.types import Checkpoint
from neuron_loader.display import notebook_progress
from neuron_loader.errors import InputError, NeuronLoaderError, explaining_os_errors
from neuron_loader.events import Progress, counter
from neuron_loader.io.limits import keeping_to
from neuron_loader.io.locks import in_use
from neuron_loader.options.settings import DEFAULT_MAX_MEMORY
from neuron_loader.paths import user_path
from neuron_loader.store.cache.entries import check_entry, entry_paths, list_entries
from neuron_loader.store.checking import Fault, Sources, check_files, local_files, open_with_safetensors
from neuron_loader.store.disk.links import EXPORTED
from neuron_loader.store.disk.stamps import check_folder
from neuron_loader.store.formats.manifest import (
    CONFIG,
    GRAPHS,
    PREPARE_AGAIN,
    Manifest,
    file_record,
    is_prepared,
    read_manifest,
)
from neuron_loader.store.prepare.job import PrepareJob
from neuron_loader.store.prepare.reuse import compare_with_source
from neuron_loader.store.remote.folder import RemoteFolder, is_remote, require_remote
from neuron_loader.store.remote.mirror import is_unfetched, mirror_path, mirrored_at, open_origin
from neuron_loader.stream.budget import Budget

_SHOWN = 10


@dataclass(frozen=True)
class Verified:
    """What `verify` read, and what it found wrong."""

    path: Path | str
    """For a folder in S3, its URL."""
    files: int
    tensors: int
    nbytes: int
    source: str | None
    """The checkpoint that it was compared with, if any."""
    faults: tuple[Fault, ...]

    @property
    def ok(self) -> bool:
        """Return whether nothing was wrong."""
        return not self.faults

    def to_json(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        return {
            "ok": self.ok,
            "path": str(self.path),
            "files": self.files,
            "tensors": self.tensors,
            "bytes": self.nbytes,
            "source": self.source,
            "faults": [fault._asdict() for fault in self.faults],
        }


class VerificationError(NeuronLoaderError):
    """A folder failed verification. `result` has every fault, and the message the first few."""

    result: Verified


def verify(
    path: str | os.PathLike[str],
    source: str | os.PathLike[str] | None = None,
    *,
    revision: str | None = None,
    adapter: str | os.PathLike[str] | None = None,
    draft: str | os.PathLike[str] | None = None,
    max_memory: str | int | Budget = DEFAULT_MAX_MEMORY,
    progress: Progress | None = None,
) -> Verified:
    """Check every checksum. With `source`, and any `adapter`, also convert that again without writing, and compare.

    A folder's draft is read from where it came from, unless `draft` says where it is now.
    Raises VerificationError, naming each damaged file and tensor, unless all is well.
    """
    progress = progress or notebook_progress()
    budget = max_memory if isinstance(max_memory, Budget) else Budget.added(max_memory)
    if source is None and (flag := "--adapter" if adapter is not None else draft and "--draft"):
        raise InputError(f"{flag} is for comparing with a source.", "Give --source too, or leave it out.")
    with explaining_os_errors():
        with keeping_to(budget):
            root, manifest, stored, faults, in_graphs = _read(path, progress)
        only_edits = not in_graphs and all(fault.file in manifest.auxiliary_files for fault in faults)
        damaged = bool(faults or in_graphs)
        if source is not None:
            origins = [manifest.source, *(manifest.source.get(role) for role in ("base", "tokenizer", "draft"))]
            commits = {origin["model"]: origin["commit"] for origin in origins if origin}
            tokenizer = manifest.source.get("tokenizer", {}).get("model")
            draft = draft or manifest.source.get("draft", {}).get("model")
            with keeping_to(budget):
                checkpoint = open_checkpoint(
                    source,
                    revision,
                    adapter=adapter,
                    tokenizer=tokenizer,
                    draft=draft,
                    hf_overrides=manifest.source.get("hf_overrides"),
                    commits=commits,
                    progress=progress,
                )
            faults += _against_source(stored, manifest, checkpoint, budget, progress)
    remedy = PREPARE_AGAIN if faults else "Run `neuron-prep compile` on it, with the options that made those graphs."
    faults += in_graphs
    if faults and all(os.path.isabs(fault.file) for fault in faults):
        remedy = "Only this host's mirror is damaged. Delete these files, and they will be fetched again."
    tensors = sum(len(record.tensors) for record in manifest.files.values())
    compared = None if source is None else os.fspath(source)
    result = Verified(root, len(manifest.files), tensors, manifest.nbytes, compared, tuple(faults))
    if faults:
        lines = [f"  {fault}" for fault in faults[:_SHOWN]]
        lines += [f"  and {len(faults) - _SHOWN} more"] if len(faults) > _SHOWN else []
        damage = "is damaged, or was edited" if only_edits else "is damaged"
        verdict = damage if damaged else f"was not made from {compared} as it is now"
        error = VerificationError("\n".join([f"{root} {verdict}:", *lines]), remedy)
        error.result = result
        raise error
    return result


class _Reading(NamedTuple):
    root: Path | str
    manifest: Manifest
    stored: Sources
    faults: list[Fault]
    in_graphs: list[Fault]


def _read(path: str | os.PathLike[str], progress: Progress | None) -> _Reading:
    """Read every byte that a load of `path` could take, wherever that lies."""
    if is_remote(path):
        folder = require_remote(path, progress)
        try:
            mirror = mirror_path(folder)
        except FileNotFoundError:  # a user with no home folder has no cache
            mirror = None
        return _read_remote(folder, mirror, progress)
    root = user_path(path)
    if mirrored_at(root):
        return _read_remote(open_origin(root, progress), root, progress)
    read_manifest(root)  # says best why this is no prepared folder
    with in_use(root):
        manifest = read_manifest(root)
        stored, faults = local_files(root, manifest.files), check_folder(root, manifest, progress)
        faults += _second_opinion(stored, manifest, faults)
        return _Reading(root, manifest, stored, faults, list(_check_sets(root, manifest, progress)))


def _read_remote(folder: RemoteFolder, mirror: Path | None, progress: Progress | None) -> _Reading:
    """Read a remote folder, through no disk, and then what this host's mirror has fetched: a load takes that first."""
    manifest = folder.manifest
    faults = check_files(folder.files, manifest.files, counter(progress, "Verifying", manifest.nbytes))
    faults += _second_opinion(folder.files, manifest, faults)
    in_graphs = [fault for key in folder.set_keys for fault in folder.check_set(key)]
    if mirror and is_prepared(mirror):
        with in_use(mirror):
            known = {fault.file for fault in faults}
            fetched = [fault for fault in check_folder(mirror, manifest, progress) if (mirror / fault.file).exists()]
            faults += [fault._replace(file=str(mirror / fault.file)) for fault in fetched if fault.file not in known]
            in_graphs += [it._replace(file=str(mirror / it.file)) for it in _check_sets(mirror, manifest, progress)]
    return _Reading(folder.url, manifest, folder.files, faults, in_graphs)


def _second_opinion(stored: Sources, manifest: Manifest, faults: Iterable[Fault]) -> list[Fault]:
    damaged = {fault.file for fault in faults}
    return list(
        open_with_safetensors(stored, {name: it for name, it in manifest.weights.items() if name not in damaged})
    )


def _check_sets(root: Path, manifest: Manifest, progress: Progress | None) -> Iterator[Fault]:
    """Check each set of graphs, and what a library finds where our links should be: copying may have followed them."""
    for path in entry_paths(root / GRAPHS):
        if mirrored_at(root) and is_unfetched(path):
            continue
        inside = f"{GRAPHS}/{path.name}"
        try:
            check_entry(path)
        except NeuronLoaderError as error:
            yield Fault(inside, None, error.message.removeprefix(f"{path}/").removesuffix("."))
        seen = local_files(path, manifest.weights)
        copies = {name: manifest.files[name] for name in seen if (path / name).resolve() != (root / name).resolve()}
        advance = counter(progress, f"Verifying {inside}", sum(record.size for record in copies.values()))
        yield from (fault._replace(file=f"{inside}/{fault.file}") for fault in check_files(seen, copies, advance))
    for name in EXPORTED:
        if (root / name).is_symlink() or not (root / name).is_file():
            continue
        if file_record(root / name) not in [entry.files.get(name) for entry in list_entries(root / GRAPHS)]:
            yield Fault(name, None, "is not that of any of the folder's sets of graphs")


def _against_source(
    stored: Sources,
    manifest: Manifest,
    checkpoint: Checkpoint,
    budget: Budget,
    progress: Progress | None,
) -> Iterable[Fault]:
    try:
        plan = make_plan(checkpoint, manifest.settings)
    except InputError as error:
        return [Fault(CONFIG, None, f"is for another model: {error.message}")]
    settings = manifest.settings
    job = PrepareJob(checkpoint, settings, plan, storage_of(checkpoint.config, settings), budget, progress)
    return compare_with_source(job, manifest, stored, BACKENDS[settings.layout].library_config)
