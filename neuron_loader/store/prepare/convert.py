"""Converts a checkpoint into any destination, carrying on from whatever an interrupted run left there."""

import logging
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from threading import Event
from typing import Protocol

from neuron_loader.checkpoint.types import Checkpoint
from neuron_loader.errors import NeuronLoaderError, ResourceError
from neuron_loader.host.stages import stage
from neuron_loader.io.disk import FlushingFile, remove, write_synced
from neuron_loader.paths import free_disk
from neuron_loader.plans.outputs import FileLayout, Shard
from neuron_loader.store.checking import Sources, open_with_safetensors
from neuron_loader.store.disk.staging import NEW
from neuron_loader.store.formats.journal import JOURNAL, Reached, extend_journal, read_journal, start_journal
from neuron_loader.store.formats.manifest import CONFIG, FileRecord, Manifest, checksum, file_record
from neuron_loader.store.prepare.contents import ContentHash
from neuron_loader.store.prepare.job import PrepareJob
from neuron_loader.stream import linux
from neuron_loader.stream.budget import BufferSizes
from neuron_loader.stream.executor import Begun, execute
from neuron_loader.stream.prefetcher import spool_bytes
from neuron_loader.stream.schedule import spill_bytes
from neuron_loader.stream.writer import Writer
from neuron_loader.units import MiB, format_size

logger = logging.getLogger(__name__)

JOURNAL_EVERY = 128 * MiB
"""A kill loses at most this, plus the bands in flight."""


class Destination(Protocol):
    """Where a prepared folder is written: a disk (`on_disk.py`), or a prefix in S3 (`in_s3.py`).

    `convert` makes these calls, in this order:

    1. `begin`, once.
    2. `resume`, for each shard that the journal mentions.
    3. `write`, for each header and each run of a shard's bytes, with a `checkpoint` now and then.
    4. `finish`, after which the files are opened with safetensors.
    5. `commit`. Until then, no folder exists.
    """

    name: str
    """The folder's path or URL, once it is published."""
    work: Path
    """A local work area, for the journal and scratch files."""
    buffers: BufferSizes
    is_local: bool
    """Whether the files are in `work/new`. The workers then write shards there themselves, all at once."""

    def begin(self, layout: FileLayout, small_files: Path) -> None:
        """Claim the place, open the weights files, and leave in `work` the journal that they match, if any."""

    def resume(self, shard: Shard, start: int, reached: Reached) -> Begun | None:
        """Return how much of a shard an earlier run left, or None if it has to be made again."""

    def write(self, file: str, offset: int, data: memoryview, cancelled: Event) -> None:
        """Write bytes of a weights file. Setting `cancelled` ends any wait."""

    def checkpoint(self, done: int) -> None:
        """Keep the journal, which has grown, where the next run will find it. `done` counts the bytes converted."""

    def finish(self, small_files: Path) -> Sources:
        """Store the config and the auxiliary files, make every file durable, and return the weights files."""

    def commit(self, manifest: Manifest) -> None:
        """Write the manifest."""


def convert(job: PrepareJob, destination: Destination) -> None:
    """Write a whole prepared folder to `destination`."""
    layout, small_files = job.plan.file_layout(), destination.work / "small"
    _require_disk(job, destination)
    remove(small_files)
    names = copy_small_files(job, small_files)  # first, so that a bad tokenizer is refused before any claim
    destination.begin(layout, small_files)
    records = {name: file_record(small_files / name) for name in names}
    contents = ContentHash(job.checkpoint)
    is_all_local = destination.is_local and not job.checkpoint.download_bytes
    with stage("converting", "disk" if is_all_local else "network", destination.buffers.workers):
        if job.side_work:
            job.side_work.start(destination.name)
        weights = weight_records(job, layout, _write_weights(job, destination, layout, contents))
        source_hash = contents.finish()
        require_unchanged(job.checkpoint)
        files = destination.finish(small_files)
    for fault in open_with_safetensors(files, weights, destination.work):
        raise NeuronLoaderError(
            f"Nothing was published, since {fault}.",
            "Run the command again with --force. If that fails too, please report it as a bug in neuron-loader.",
        )
    if destination.is_local:
        for name in weights:
            linux.drop_cached(destination.work / NEW / name)  # what the kernel read ahead of each header
    destination.commit(job.manifest(records | weights, source_hash))


def copy_small_files(job: PrepareJob, folder: Path) -> list[str]:
    """Write the config and the auxiliary files into a local folder, and return their names."""
    for name in job.checkpoint.auxiliary_files:
        with FlushingFile(folder / name) as file:
            for data in job.auxiliary_file(name):
                file.write(data)
    write_synced(folder / CONFIG, job.plan.config_json)
    return [*job.checkpoint.auxiliary_files, CONFIG]


def weight_records(job: PrepareJob, layout: FileLayout, checksums: Mapping[Shard, str]) -> dict[str, FileRecord]:
    """Return the record of each weights file. A shard that has no checksum counts as empty."""
    records = {}
    for name, shards in job.plan.files.items():
        tensors = {shard.key: checksums.get(shard, checksum(b"")) for shard in shards}
        records[name] = FileRecord(layout.sizes[name], checksum(layout.headers[name]), tensors)
    return records


def require_unchanged(checkpoint: Checkpoint) -> None:
    """Raise SourceChangedError if a file of the checkpoint has changed since it was opened."""
    for source in (*checkpoint.sources, *checkpoint.auxiliary_files.values()):
        source.require_unchanged()


def _write_weights(
    job: PrepareJob, destination: Destination, layout: FileLayout, contents: ContentHash
) -> dict[Shard, str]:
    """Write the headers and every shard that is not there yet, and return the checksum of each shard."""
    work, writer, report = destination.work, Writer(), job.reporter("Converting")
    checksums, begun = _resume(job, destination, layout)
    done = recorded = sum(each.rows * shard.output.row_bytes for shard, each in begun.items())
    logger.debug("Converting job %s with %s, from byte %d", job.id, destination.buffers, done)
    report(done)
    for name, header in layout.headers.items():
        destination.write(name, 0, memoryview(header), Event())
    unrecorded: dict[Shard, Reached] = {}

    def locate(shard: Shard) -> tuple[Path, int]:
        return work / NEW / shard.file, layout.starts[shard]

    def send(shard: Shard, offset: int, data: memoryview, cancelled: Event) -> None:
        destination.write(shard.file, layout.starts[shard] + offset, data, cancelled)

    def record() -> None:
        writer.sync()
        require_unchanged(job.checkpoint)
        extend_journal(work / JOURNAL, unrecorded.values())
        unrecorded.clear()
        destination.checkpoint(done)

    local, sink = (locate, None) if destination.is_local else (None, send)
    with closing(execute(job.plan, destination.buffers, work, writer, local, begun, sink, contents.add)) as advances:
        for shard, rows, digest, nbytes in advances:
            checksums[shard], unrecorded[shard] = digest, Reached(shard.file, shard.key, rows, digest)
            done += nbytes
            if done - recorded >= JOURNAL_EVERY:
                record()
                recorded = done
            report(done)
            if job.side_work:
                job.side_work.check()
    record()
    return checksums


def _resume(
    job: PrepareJob, destination: Destination, layout: FileLayout
) -> tuple[dict[Shard, str], dict[Shard, Begun]]:
    """Return the checksums and the progress of the shards that an earlier run left, or start a journal."""
    checksums: dict[Shard, str] = {}
    begun: dict[Shard, Begun] = {}
    entries = read_journal(destination.work / JOURNAL, job.id)
    if entries is None:
        start_journal(destination.work / JOURNAL, job.id)
        return checksums, begun
    for shard, start in layout.starts.items():
        if (reached := entries.get((shard.file, shard.key))) and (left := destination.resume(shard, start, reached)):
            checksums[shard], begun[shard] = reached.checksum, left
    return checksums, begun


def _require_disk(job: PrepareJob, destination: Destination) -> None:
    plan, work = job.plan, destination.work
    needed = MiB + sum(source.size for source in job.checkpoint.auxiliary_files.values() if source.path)
    needed += spill_bytes(plan, destination.buffers)
    if job.checkpoint.is_spooled:
        needed += spool_bytes(plan)
    if destination.is_local:
        needed += plan.nbytes + 256 * sum(len(output.ranks) for output in plan.outputs)
    needed -= sum(path.stat().st_blocks * 512 for path in work.rglob("*") if path.is_file())
    if needed > (free := free_disk(work)):
        raise ResourceError(
            f"The prepared folder needs {format_size(needed)} of disk, and {work.parent} has {format_size(free)} free.",
            f"Free {format_size(needed - free)} (`neuron-prep cache prune` may help), or point --out or "
            "NEURON_LOADER_CACHE at a larger disk.",
        )
