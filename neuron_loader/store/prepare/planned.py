"""Stands in for a folder that is still being converted, so that it can be compiled meanwhile.

Compiling reads only a folder's config and the headers of its weights files, and a job's plan already has both.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from neuron_loader.io.disk import link_or_copy, remove
from neuron_loader.paths import graphs_dir, key_of
from neuron_loader.store.cache.entries import Entry, list_entries, obtain
from neuron_loader.store.checking import HeaderOnly
from neuron_loader.store.disk.staging import staging
from neuron_loader.store.formats.manifest import (
    CONFIG,
    GRAPHS,
    MANIFEST,
    FileRecord,
    Folder,
    Origin,
    checksum,
    open_folder,
)
from neuron_loader.store.prepare.convert import weight_records
from neuron_loader.store.prepare.job import PrepareJob


@contextmanager
def planned_folder(job: PrepareJob, name: str) -> Iterator[Folder]:
    """Yield a folder in a work area of the cache that has all but the job's tensors. Messages call it `name`."""
    layout, config = job.plan.file_layout(), job.plan.config_json
    manifest = job.manifest(weight_records(job, layout, {}) | {CONFIG: FileRecord(len(config), checksum(config))})
    headers = {file: HeaderOnly(f"{name}/{file}", size, layout.headers[file]) for file, size in layout.sizes.items()}
    with staging(graphs_dir() / f"planned-{key_of([name, job.key])}") as work:
        remove(path := work / "folder")  # what a killed run left
        path.mkdir()
        (path / CONFIG).write_bytes(config)
        (path / MANIFEST).write_bytes(manifest.encode())
        yield open_folder(path, Origin(name, headers.__getitem__))


def hand_over_sets(planned: Folder, folder: Folder) -> None:
    """Give `folder` the sets that were compiled for `planned`, if it has just the config and headers that they fit."""

    def what_graphs_fit(each: Folder) -> object:
        headers = {name: record.checksum for name, record in each.manifest.weights.items()}
        return each.manifest.files[CONFIG], headers, key_of(each.manifest.storage)

    if what_graphs_fit(planned) == what_graphs_fit(folder):
        for entry in list_entries(planned.path / GRAPHS):
            with obtain(folder.path / GRAPHS, entry.name, entry.facts, partial(_link_files, entry), None):
                pass


def _link_files(entry: Entry, new: Path, _: Path) -> None:
    for name in entry.files:
        link_or_copy(entry.path / name, new / name)
