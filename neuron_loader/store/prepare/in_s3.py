"""Provides a prepared folder under a prefix in S3. Its weights touch no disk on their way there."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Event

from neuron_loader.errors import InputError, NeuronLoaderError, ResourceError
from neuron_loader.io.bucket import Bucket, PartWriter, Upload, part_size, parts_touched
from neuron_loader.io.disk import files_under, remove
from neuron_loader.io.limits import keeping_to
from neuron_loader.io.source import SourceChangedError
from neuron_loader.io.waiting import DaemonPool
from neuron_loader.paths import key_of, mirrors_dir
from neuron_loader.plans.outputs import FileLayout, Plan, Shard
from neuron_loader.store.cache.inventory import describe_folder
from neuron_loader.store.checking import Sources, check_files
from neuron_loader.store.disk.staging import staging
from neuron_loader.store.formats.journal import JOURNAL, Reached
from neuron_loader.store.formats.manifest import CONFIG, MANIFEST, Manifest
from neuron_loader.store.prepare.convert import convert
from neuron_loader.store.prepare.job import PrepareJob, Provided
from neuron_loader.store.prepare.reuse import find_reusable, has_same_small_files
from neuron_loader.store.remote import prefix
from neuron_loader.store.remote.folder import RemoteFolder, under_prefix
from neuron_loader.store.remote.graphs import send_sets
from neuron_loader.store.remote.mirror import mirror
from neuron_loader.stream.budget import BufferSizes
from neuron_loader.stream.executor import Begun
from neuron_loader.units import MiB

logger = logging.getLogger(__name__)

_IN_FLIGHT = (32, 24, 16, 12, 8, 6, 4, 3)
_FEWEST_IN_FLIGHT = 2
_CLIENT, _CONNECTION = 12 * MiB, 2 * MiB  # what boto3 has yet to load, and what it takes to send a part
_GOOD_BAND = 8 * MiB
_BYTES_A_JOURNAL_BYTE = 100  # it is sent whole each time, so a long one is sent less often


class S3Destination:
    """A `Destination` that sends each weights file as a multipart upload. Close it to end its threads."""

    is_local = False

    def __init__(self, job: PrepareJob, bucket: Bucket, work: Path, force: bool) -> None:
        self.name, self.work = bucket.url, work
        self.buffers, in_flight = _share_budget(job)
        self._job, self._bucket, self._force = job, bucket, force
        self._pool = DaemonPool(in_flight)
        self._parts = PartWriter(bucket, self._pool, in_flight)
        self._uploads: dict[str, Upload] = {}
        self._adopted: list[str] = []
        """The files that another run may have written."""
        self._next_journal_at = 0
        names = [*job.plan.files, *job.checkpoint.auxiliary_files, CONFIG]
        self._claim = prefix.Claim(job.id, job.checkpoint.name, names, job.plan.config_json.decode())

    def begin(self, layout: FileLayout, small_files: Path) -> None:
        """Claim the prefix, and take up the uploads and the journal of any other run of this job."""
        bucket = self._bucket
        if self._force:
            prefix.remove_folder(bucket, self._job.progress)
        (small_files / CONFIG).write_bytes(prefix.claim(bucket, self._claim).config.encode())
        remove(self.work / JOURNAL)
        if journal := prefix.read_work(bucket, prefix.JOURNAL):
            (self.work / JOURNAL).write_bytes(journal)
        ids: dict[str, str] = {}
        with suppress(ValueError, TypeError, KeyError):
            ids = dict(json.loads(prefix.read_work(bucket, prefix.UPLOADS) or "{}")[self._job.id])
        existing = bucket.files("")

        def open_upload(name: str, size: int) -> Upload:
            if name in existing:
                return Upload(name, size, None)
            resumed = bucket.resume_upload(name, size, ids[name]) if name in ids else None
            return resumed or bucket.begin_upload(name, size)

        self._uploads = {it.name: it for it in self._pool.map(open_upload, layout.sizes, layout.sizes.values())}
        raw = json.dumps({self._job.id: {name: it.id for name, it in self._uploads.items() if it.id}}).encode()
        bucket.put(prefix.UPLOADS, [raw], len(raw))

    def resume(self, shard: Shard, start: int, reached: Reached) -> Begun | None:
        """Skip a shard that S3 has all of. Any other is made again for its checksum, but no part is sent twice."""
        is_sent = reached.rows == shard.output.rows and self._uploads[shard.file].has(start, shard.output.nbytes)
        return Begun(reached.rows, None) if is_sent else None

    def write(self, file: str, offset: int, data: memoryview, cancelled: Event) -> None:
        """Gather bytes into parts, and send those that are full."""
        self._parts.write(self._uploads[file], offset, data, cancelled)

    def checkpoint(self, done: int) -> None:
        """Send the journal. S3 itself says which parts it has, but no checksum can be had from those."""
        if done >= self._next_journal_at:
            prefix.require_claim(self._bucket, self._claim)
            journal = (self.work / JOURNAL).read_bytes()
            self._bucket.put(prefix.JOURNAL, [journal], len(journal))
            self._next_journal_at = done + _BYTES_A_JOURNAL_BYTE * len(journal)

    def finish(self, small_files: Path) -> Sources:
        """Complete the uploads and send the small files, leaving any object that exists as it is."""
        bucket = self._bucket
        self._parts.drain()
        prefix.require_claim(bucket, self._claim)
        completed = self._pool.map(lambda it: bucket.complete_upload(it, overwrite=False), self._uploads.values())
        self._adopted = [name for name, is_ours in zip(self._uploads, completed, strict=True) if not is_ours]
        for path in files_under(small_files):
            if not prefix.create_from(bucket, name := path.relative_to(small_files).as_posix(), path):
                self._adopted.append(name)
        files = bucket.files("")
        if not files.keys() >= self._uploads.keys():
            raise NeuronLoaderError(f"Files were removed from {bucket.url} as they arrived.", "Run the command again.")
        return files

    def commit(self, manifest: Manifest) -> None:
        """Write the manifest, once any file that another run wrote has been read and has matched it."""
        bucket, adopted = self._bucket, {name: manifest.files[name] for name in self._adopted}
        with keeping_to(self._job.budget):
            faults = check_files(bucket.files(""), adopted) if adopted else []
        prefix.require_claim(bucket, self._claim)
        if faults:
            raise NeuronLoaderError(
                f"Nothing was published, since another run wrote {bucket.url}/{faults[0]}.",
                "Stop any other run that writes there, then run this again with --force.",
            )
        prefix.create(bucket, MANIFEST, manifest.encode())

    def abandon(self) -> None:
        """Abort the uploads. The claim stays, since we cannot know that no other run of this job is at work."""
        list(self._pool.map(self._bucket.abort_upload, self._uploads.values()))

    def close(self) -> None:
        """Let the threads end."""
        self._pool.shutdown()


@contextmanager
def provide_in_s3(job: PrepareJob, bucket: Bucket, force: bool, compiling: bool) -> Iterator[Provided]:
    """Yield the mirror of the job's folder, found or made. What the block compiles there is sent afterwards."""
    found = None if force else under_prefix(bucket)
    is_made = not found and _write(job, bucket, force)
    if not (published := found or under_prefix(bucket)):
        raise NeuronLoaderError(f"{bucket.url} was removed just now.", "Run the command again.")
    if not found or not published.files.keys().isdisjoint([prefix.CLAIM, prefix.JOURNAL, prefix.UPLOADS]):
        prefix.tidy(bucket, published)
    published.require_whole()
    if published.manifest.key not in job.known_keys and not _is_identical(published, job):
        raise InputError(
            f"{bucket.url} holds another folder ({describe_folder(published.manifest)}), and a prefix is written once.",
            f"{prefix.new_prefix(bucket, job.key)} --force removes that folder first, and no host can start meanwhile.",
        )
    with keeping_to(job.budget):
        folder = mirror(published, job.progress, graphs=compiling)
    yield Provided(folder, bucket.url, cached=not is_made)
    if compiling:
        with keeping_to(job.budget):
            send_sets(folder, job.progress)


def _write(job: PrepareJob, bucket: Bucket, force: bool) -> bool:
    """Convert into the prefix. Return False if another writer published a folder there first."""
    with staging(mirrors_dir() / f"upload-{key_of(bucket.url)}") as work:
        destination = S3Destination(job, bucket, work, force)
        try:
            convert(job, destination)
        except prefix.PublishedError:
            logger.debug("Another writer has published %s", bucket.url)
            destination.abandon()
            return False
        except SourceChangedError:  # no later run could use what was sent
            destination.abandon()
            raise
        finally:
            destination.close()
    return True


def _is_identical(folder: RemoteFolder, job: PrepareJob) -> bool:
    """Return whether a folder has the job's bytes under another key, as when a local source was copied or touched."""
    manifest, config = folder.manifest, folder.files[CONFIG]
    with suppress(ValueError):
        fields = json.loads(config.read(0, config.size))
        if has_same_small_files(job, manifest, fields) and find_reusable(job, {folder.url: manifest}):
            job.note_identical(manifest, folder.url)
            return True
    return False


def _share_budget(job: PrepareJob) -> tuple[BufferSizes, int]:
    """Return buffer sizes, and as many parts in flight as leave converting its speed. Refuse too small a budget."""
    fixed, each = _upload_memory(job.plan)

    def with_parts(count: int) -> BufferSizes:
        return job.buffers_leaving(fixed + count * each)

    for count in _IN_FLIGHT:
        with suppress(ResourceError):
            if (buffers := with_parts(count)).band >= _GOOD_BAND:
                return buffers, count
    return with_parts(_FEWEST_IN_FLIGHT), _FEWEST_IN_FLIGHT


def least_upload_memory(plan: Plan) -> int:
    """Return the least of the budget that sending this plan's files takes."""
    fixed, each = _upload_memory(plan)
    return fixed + _FEWEST_IN_FLIGHT * each


def _upload_memory(plan: Plan) -> tuple[int, int]:
    """Return the memory that sending always takes, and what each part in flight adds."""
    return _unfinished_bytes(plan) + _CLIENT, part_size(max(plan.file_layout().sizes.values())) + _CONNECTION


def _unfinished_bytes(plan: Plan) -> int:
    """Return the most that parts ever hold while they wait for more. Shards are made in turn, each from its start."""
    headers, sizes, starts = plan.file_layout()
    filled: dict[tuple[str, int], int] = {}
    most = 0
    for output in plan.outputs:
        held = sum(filled.values())
        for rank in output.ranks:
            shard = Shard(output, rank)
            size, step = sizes[shard.file], part_size(sizes[shard.file])
            held += min(output.nbytes, -starts[shard] % step + step)  # in its first part, and in the one being filled
            for number, inside, whole in parts_touched(size, starts[shard], output.nbytes):
                at_first = len(headers[shard.file]) if number == 1 else 0
                count = filled.pop((shard.file, number), at_first) + len(inside)
                if count < whole:
                    filled[shard.file, number] = count
        most = max(most, held)
    return most + sum(map(len, headers.values()))
