"""Compares prepared folders with a checkpoint, by converting it without writing."""

import json
import tempfile
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import xxhash

from neuron_loader.families.disguise import own_config
from neuron_loader.io.limits import keeping_to
from neuron_loader.plans.outputs import Shard
from neuron_loader.store.checking import Fault, Sources
from neuron_loader.store.disk.replacing import changed_fields
from neuron_loader.store.formats import legacy
from neuron_loader.store.formats.manifest import CONFIG, FileRecord, Manifest, checksum
from neuron_loader.store.prepare.convert import require_unchanged
from neuron_loader.store.prepare.job import PrepareJob
from neuron_loader.stream.executor import execute
from neuron_loader.stream.writer import Writer
from neuron_loader.units import MiB

_QUIET_BYTES = 256 * MiB  # another model is nearly always told apart sooner

K = TypeVar("K")


def compare_with_source(
    job: PrepareJob, manifest: Manifest, stored: Sources, patch_config: Callable[[Any], Any]
) -> Iterator[Fault]:
    """Yield each file and tensor that the job would not give as `manifest` has it.

    `patch_config` is what the layout does to a config.json, which an earlier release may have left undone.
    """
    expected = {name: record.checksum for name, record in _auxiliary_records(job).items()}
    expected |= _header_checksums(job) | {CONFIG: checksum(job.plan.config_json)}
    recorded = {name: record.checksum for name, record in manifest.files.items()}

    def is_earlier_form(name: str) -> bool:
        if name in recorded and name not in stored:
            return False
        if name == CONFIG:
            raw = stored[CONFIG].read(0, manifest.files[CONFIG].size + 1)
            is_ours = checksum(raw) == recorded[CONFIG]
            return is_ours and legacy.is_unpatched_config(raw, job.plan.config_json, patch_config)
        original, copy = job.checkpoint.auxiliary_files.get(name), stored[name] if name in recorded else None
        with keeping_to(job.budget):
            return original is not None and legacy.is_earlier_copy(name, copy, original)

    differing = sorted(name for name in {*expected, *recorded} if expected.get(name) != recorded.get(name))
    differing = [name for name in differing if not is_earlier_form(name)]
    yield from (Fault(name, None, "differs from the source") for name in differing)

    if comparable := tuple(output for output in job.plan.outputs if output.files.isdisjoint(differing)):
        narrowed = replace(job, plan=replace(job.plan, outputs=comparable))
        for shard, digest in _tensor_checksums(narrowed, narrowed.reporter("Comparing")):
            if not _has(manifest, shard, digest):
                yield Fault(shard.file, shard.key, "differs from the source")


def find_reusable(job: PrepareJob, manifests: Mapping[K, Manifest]) -> dict[K, Manifest]:
    """Return the folders that have the job's weights, although its source may have been touched or copied."""
    storage = json.loads(json.dumps(job.storage))
    alike = {where: manifest for where, manifest in manifests.items() if manifest.storage == storage}
    known = {
        where: manifest
        for where, manifest in alike.items()
        if manifest.key == job.key or manifest.source.get("weights") == job.weights_key
    }
    if known:
        return known
    if job.checkpoint.download_bytes:  # a look costs a download, so it is only for another revision
        alike = {where: manifest for where, manifest in alike.items() if is_of_model(manifest, job)}
    with suppress(OSError):  # no room for scratch files, say; converting reports any error in the source
        return _with_same_weights(job, alike)
    return {}


def has_same_small_files(job: PrepareJob, manifest: Manifest, config: Mapping[str, Any]) -> bool:
    """Return whether a folder has the job's config and auxiliary files. With its weights too, it is identical."""
    changed = changed_fields(own_config(config), own_config(json.loads(job.plan.config_json)))
    if changed or manifest.auxiliary_files != _auxiliary_records(job):
        return False
    require_unchanged(job.checkpoint)
    return True


def is_of_model(manifest: Manifest, job: PrepareJob) -> bool:
    """Return whether a folder was made from a model of the name that the job's has."""
    return bool(manifest.source["model"] == job.checkpoint.name)


def _with_same_weights(job: PrepareJob, manifests: Mapping[K, Manifest]) -> dict[K, Manifest]:
    """Return the folders whose weights the job would give. The source is read only until none is left."""
    if not manifests:
        return {}
    headers, report = _header_checksums(job), job.reporter("Comparing with what is already prepared")
    left = {
        path: manifest
        for path, manifest in manifests.items()
        if headers == {name: record.checksum for name, record in manifest.weights.items()}
    }
    if left:
        with closing(_tensor_checksums(job, lambda done: report(done) if done > _QUIET_BYTES else None)) as checksums:
            for shard, digest in checksums:
                if not (left := {path: each for path, each in left.items() if _has(each, shard, digest)}):
                    break
    return left


def _auxiliary_records(job: PrepareJob) -> dict[str, FileRecord]:
    records = {}
    for name in job.checkpoint.auxiliary_files:
        hasher, size = xxhash.xxh3_64(), 0
        for data in job.auxiliary_file(name):
            hasher.update(data)
            size += len(data)
        records[name] = FileRecord(size, hasher.hexdigest())
    return records


def _header_checksums(job: PrepareJob) -> dict[str, str]:
    return {name: checksum(header) for name, header in job.plan.headers().items()}


def _has(manifest: Manifest, shard: Shard, digest: str) -> bool:
    return manifest.files[shard.file].tensors.get(shard.key) == digest


def _tensor_checksums(job: PrepareJob, report: Callable[[int], None]) -> Generator[tuple[Shard, str], None, None]:
    done = 0
    with (
        tempfile.TemporaryDirectory(prefix="neuron-loader-") as scratch,
        closing(execute(job.plan, job.buffers, Path(scratch), Writer(), None, {})) as advances,
    ):
        for shard, rows, digest, nbytes in advances:
            if rows == shard.output.rows:
                yield shard, digest
            report(done := done + nbytes)
    require_unchanged(job.checkpoint)
