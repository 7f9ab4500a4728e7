"""Provides a prepared folder on this machine's disks: in the cache, or where `--out` says."""

from __future__ import annotations

import json
import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING

from neuron_loader.checkpoint.auxiliary import needs_transformers_5
from neuron_loader.errors import InputError, NeuronLoaderError
from neuron_loader.events import note, warn
from neuron_loader.io.disk import files_under, link_or_copy, remove, sync, write_synced
from neuron_loader.io.locks import in_use
from neuron_loader.io.source import SourceChangedError
from neuron_loader.paths import folder_name, mark_used, weights_dir
from neuron_loader.plans.outputs import FileLayout, Shard
from neuron_loader.store.checking import Sources, edited_files, local_files
from neuron_loader.store.disk.replacing import carry_edits, carry_graphs, install, require_compatible
from neuron_loader.store.disk.staging import NEW, staging, tidy
from neuron_loader.store.disk.stamps import mark_valid
from neuron_loader.store.formats.journal import JOURNAL, Reached, read_journal
from neuron_loader.store.formats.manifest import (
    CONFIG,
    MANIFEST,
    FileRecord,
    Folder,
    Manifest,
    checksum,
    file_record,
    hash_range,
    is_prepared,
    open_folder,
    read_manifest,
    size_error,
)
from neuron_loader.store.ownership import require_ours
from neuron_loader.store.prepare.contents import ContentHash
from neuron_loader.store.prepare.job import PrepareJob, Provided

# A cache hit does without the code that converts, so that is imported where it is used.
if TYPE_CHECKING:
    from neuron_loader.stream.executor import Begun

logger = logging.getLogger(__name__)


class DiskDestination:
    """A `Destination` that fills `work/new`, which is then renamed into place. The work area's lock is its claim."""

    is_local = True

    def __init__(self, job: PrepareJob, final: Path, work: Path, key: str) -> None:
        self.name, self.work, self.buffers = str(final), work, job.buffers
        self._job, self._folder, self._key = job, work / NEW, key

    def begin(self, layout: FileLayout, small_files: Path) -> None:
        """Allocate the weights files, after discarding any work that is another job's or has lost a file."""
        from neuron_loader.stream import linux

        entries = read_journal(self.work / JOURNAL, self._job.id)
        begun = {file for file, _ in entries or ()}
        if entries is None or any(size_error(self._folder / it, FileRecord(layout.sizes[it], "")) for it in begun):
            for leftover in (JOURNAL, NEW, "spool"):
                remove(self.work / leftover)
        for name, size in layout.sizes.items():
            (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
            linux.allocate(self._folder / name, size)

    def resume(self, shard: Shard, start: int, reached: Reached) -> Begun | None:
        """Return the rows that the journal vouches for. A half-written shard is read, for its checksum to go on."""
        from neuron_loader.stream.executor import Begun

        if reached.rows == shard.output.rows:
            return Begun(reached.rows, None)
        hasher = hash_range(self._folder / shard.file, start, reached.rows * shard.output.row_bytes)
        return Begun(reached.rows, hasher) if hasher.hexdigest() == reached.checksum else None

    def write(self, file: str, offset: int, data: memoryview, cancelled: Event) -> None:
        """Write through the page cache, which suits a header."""
        with (self._folder / file).open("r+b") as opened:
            opened.seek(offset)
            opened.write(data)

    def checkpoint(self, done: int) -> None:
        """Do nothing, since the journal lies beside the files already."""

    def finish(self, small_files: Path) -> Sources:
        """Move the small files in, and sync the weights."""
        for path in files_under(small_files):
            moved = self._folder / path.relative_to(small_files)
            moved.parent.mkdir(parents=True, exist_ok=True)
            path.replace(moved)
        for name in self._job.plan.files:
            sync(self._folder / name)
        return local_files(self._folder, self._job.plan.files)

    def commit(self, manifest: Manifest) -> None:
        """Write the manifest, under the key that the folder's name in the cache has."""
        write_synced(self._folder / MANIFEST, replace(manifest, key=self._key).encode())


@contextmanager
def provide_on_disk(job: PrepareJob, out: Path | None, force: bool) -> Iterator[Provided]:
    """Yield the job's folder, found or made. One that replaces another is published only if the block succeeds."""
    keys = job.known_keys
    final = _path_in_cache(job, keys) if out is None else out.resolve()
    if not force and (folder := _open_with_key(final, keys)):
        tidy(final)
        yield _found(folder, job)
        return

    logger.debug("%s does not hold key %s", final, job.key)
    from neuron_loader.store.prepare.reuse import find_reusable  # before the budget is divided, which counts it

    job.buffers  # noqa: B018 (refuses a budget that is too small)
    alike = weights_dir().glob(f"[!.]*-{job.settings.layout}-tp{job.settings.tp}-*") if out is None else [final]
    reusable = {} if force else find_reusable(job, _with_whole_weights(job, alike))
    if folder := _find_identical(job, reusable):
        job.note_identical(folder.manifest, folder.path)
        yield _found(folder, job)
        return

    waiting = f"Waiting for another process that is preparing {final}."
    with staging(final, lambda: note(job.progress, waiting)) as work:
        if not force and (folder := _open_with_key(final, keys)):
            provided = _found(folder, job)
        else:
            key = job.key if out is not None else final.name.rpartition("-")[2]
            _require_replaceable(final, job, key, force)
            provided = _make(job, DiskDestination(job, final, work, key), reusable, final)
            if is_prepared(final):
                carry_graphs(final, provided.folder)
                try:
                    yield provided
                except NeuronLoaderError:
                    note(job.progress, f"{final} stays as it was. The new weights are kept aside for the next run.")
                    raise
                _publish(provided, final, job, force)
                return
            provided = _publish(provided, final, job, force)
    yield provided


def _path_in_cache(job: PrepareJob, keys: list[str]) -> Path:
    name = folder_name(job.checkpoint.name, job.settings.layout, job.settings.tp, job.key)
    paths = [weights_dir() / name, *(path for key in keys for path in sorted(weights_dir().glob(f"*-{key}")))]
    return next(filter(is_prepared, paths), paths[0])


def _open_with_key(path: Path, keys: list[str]) -> Folder | None:
    """Return the folder at `path`, if it is whole and has one of these keys."""
    with suppress(NeuronLoaderError):
        if (folder := open_folder(path)).manifest.key in keys:
            return folder
    return None


def _with_whole_weights(job: PrepareJob, paths: Iterable[Path]) -> dict[Path, Manifest]:
    """Return the manifests of the folders whose weights are all there: the same model's first, then the newest."""
    from neuron_loader.store.prepare.reuse import is_of_model

    manifests, ranks = {}, {}
    for path in paths:
        with suppress(NeuronLoaderError, OSError):
            manifest = manifests[path] = read_manifest(path)
            if not any(size_error(path / name, record) for name, record in manifest.weights.items()):
                ranks[path] = not is_of_model(manifest, job), -path.stat().st_mtime
    return {path: manifests[path] for path in sorted(ranks, key=ranks.__getitem__)}


def _find_identical(job: PrepareJob, reusable: Iterable[Path]) -> Folder | None:
    from neuron_loader.store.prepare.reuse import has_same_small_files

    for path in reusable:
        try:
            folder = open_folder(path)
        except NeuronLoaderError:
            continue
        if has_same_small_files(job, folder.manifest, folder.config):
            return folder
    return None


def _found(folder: Folder, job: PrepareJob) -> Provided:
    logger.debug("Cache hit: %s", folder.path)
    mark_used(folder.path)
    _warn_of_edits(folder, job)
    if needs_transformers_5(folder.path):
        warn(
            job.progress,
            f"{folder.path}/tokenizer_config.json loads only under transformers 5, which no Neuron library runs on. "
            "To have it patched, delete it and run this again: the weights are kept.",
        )
    return Provided(folder, folder.path, cached=True)


def _warn_of_edits(folder: Folder, job: PrepareJob) -> None:
    for name in edited_files(local_files(folder.path, folder.manifest.files), folder.manifest.files):
        remedy = "To have the source's again, delete it and run this again."
        warn(job.progress, f"{folder.path / name} differs from the source's, and is kept as it is. {remedy}")


def _require_replaceable(final: Path, job: PrepareJob, key: str, force: bool) -> None:
    """Refuse now, before converting, what `install` would refuse at the end."""
    from neuron_loader.store.prepare.convert import weight_records

    require_ours(final)
    if final.exists() and not os.access(final, os.W_OK):
        raise InputError(f"{final} cannot be written to.", "Change its permissions, or give another --out.")
    if force or not is_prepared(final):
        return
    config = job.plan.config_json
    records = weight_records(job, job.plan.file_layout(), {}) | {CONFIG: FileRecord(len(config), checksum(config))}
    require_compatible(final, Folder(final, replace(job.manifest(records), key=key), json.loads(config)))
    try:
        open_folder(final)
    except NeuronLoaderError as error:
        warn(job.progress, f"{error.message} Preparing it again.")


def _make(job: PrepareJob, destination: DiskDestination, reusable: Mapping[Path, Manifest], final: Path) -> Provided:
    """Make the whole folder in the work area, from reusable weights if there are any."""
    from neuron_loader.store.prepare.convert import convert
    from neuron_loader.store.prepare.reuse import is_of_model

    new, lender = destination.work / NEW, next(iter(reusable), None)
    is_resumed = new.exists()
    remove(new / MANIFEST)
    try:
        is_linked = lender is not None and _link_weights(job, destination, lender, reusable[lender])
        if not is_linked:
            convert(job, destination)
    except (InputError, SourceChangedError):  # no later run could use what was written
        remove(new)
        raise
    folder = open_folder(new)
    if lender and is_linked:
        note(job.progress, f"The weights in {lender} are this source's too, so only its other files are copied.")
        if lender != final:
            carry_graphs(lender, folder)
            if is_of_model(reusable[lender], job):
                carry_edits(lender, folder, True, job.progress)
    elif not is_resumed:
        mark_valid(new, folder.manifest)
    return Provided(folder, final, cached=is_linked)


def _link_weights(job: PrepareJob, destination: DiskDestination, lender: Path, manifest: Manifest) -> bool:
    """Fill the destination as converting would, with links to another folder's weights. False if that has gone."""
    from neuron_loader.store.prepare.convert import copy_small_files, require_unchanged

    new = destination.work / NEW
    with suppress(FileNotFoundError), in_use(lender):
        if read_manifest(lender) == manifest:
            for leftover in (JOURNAL, NEW):  # a conversion that resumed would write through the links
                remove(destination.work / leftover)
            for name in manifest.weights:
                link_or_copy(lender / name, new / name)
            small = {name: file_record(new / name) for name in copy_small_files(job, new)}
            has_same_files = manifest.source.get("weights") == job.weights_key
            contents = manifest.source.get("contents") if has_same_files else ContentHash(job.checkpoint).finish()
            require_unchanged(job.checkpoint)
            destination.commit(job.manifest(manifest.weights | small, contents))
            return True
    return False


def _publish(made: Provided, final: Path, job: PrepareJob, force: bool) -> Provided:
    install(made.folder, final, job.progress, force=force, wait=True)
    folder = replace(made.folder, path=final)
    _warn_of_edits(folder, job)
    return made._replace(folder=folder)
