"""`verify`: read every byte of a prepared folder against its manifest and, if asked, against its checkpoint."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from neuron_loader.api.convert import require_unchanged
from neuron_loader.backends import make_plan
from neuron_loader.checkpoint import open_checkpoint
from neuron_loader.checkpoint.companions import contents
from neuron_loader.checkpoint.local import LocalFile
from neuron_loader.checkpoint.safetensors_file import read_safetensors
from neuron_loader.display import notebook_progress
from neuron_loader.errors import InputError, NeuronLoaderError, explaining_os_errors
from neuron_loader.events import Event, Progress
from neuron_loader.plans.outputs import header
from neuron_loader.settings import DEFAULT_MAX_MEMORY
from neuron_loader.store.entries import check_entry, entry_paths
from neuron_loader.store.locks import in_use
from neuron_loader.store.manifest import (
    GRAPHS,
    PREPARE_AGAIN,
    FileRecord,
    Manifest,
    checksum,
    hash_range,
    read_manifest,
    size_fault,
)
from neuron_loader.stream.budget import Budget, fit
from neuron_loader.stream.executor import execute
from neuron_loader.stream.writer import Writer
from neuron_loader.terminal import printable

_SHOWN = 10


class Fault(NamedTuple):
    file: str
    tensor: str | None
    cause: str

    def __str__(self) -> str:
        return printable(f"{self.file}: {f'tensor {self.tensor} ' if self.tensor else ''}{self.cause}")


@dataclass(frozen=True)
class Verified:
    path: Path
    files: int
    tensors: int
    nbytes: int
    source: str | None
    """The checkpoint that it was compared with, if any."""
    faults: tuple[Fault, ...]

    @property
    def ok(self) -> bool:
        return not self.faults

    def to_json(self) -> dict[str, Any]:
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
    """`result` has every fault; the message has the first few."""

    result: Verified


def verify(
    path: str | os.PathLike[str],
    source: str | os.PathLike[str] | None = None,
    *,
    revision: str | None = None,
    max_memory: str | int | Budget = DEFAULT_MAX_MEMORY,
    progress: Progress | None = None,
) -> Verified:
    """Check every checksum. With `source`, also convert that again without writing, and compare.

    Raises VerificationError, naming each damaged file and tensor, unless all is well.
    """
    root, progress = Path(path).expanduser().absolute(), progress or notebook_progress()
    budget = max_memory if isinstance(max_memory, Budget) else Budget.added(max_memory)
    with explaining_os_errors():
        manifest = read_manifest(root)
        with in_use(root):
            faults = list(_against_manifest(root, manifest, progress))
            in_graphs = list(_graph_faults(root))
        damaged = bool(faults or in_graphs)
        if source is not None:
            faults += _against_source(manifest, source, revision, budget, progress)
    remedy = PREPARE_AGAIN if faults else "Run `neuron-prep compile` on it, with the options that made those graphs."
    faults += in_graphs
    tensors = sum(len(record.tensors) for record in manifest.files.values())
    compared = None if source is None else os.fspath(source)
    result = Verified(root, len(manifest.files), tensors, manifest.nbytes, compared, tuple(faults))
    if faults:
        lines = [f"  {fault}" for fault in faults[:_SHOWN]]
        lines += [f"  and {len(faults) - _SHOWN} more"] if len(faults) > _SHOWN else []
        verdict = "is damaged" if damaged else f"was not made from {compared} as it is now"
        error = VerificationError("\n".join([f"{root} {verdict}:", *lines]), remedy)
        error.result = result
        raise error
    return result


def _against_manifest(root: Path, manifest: Manifest, progress: Progress | None) -> Iterator[Fault]:
    done = 0
    for name, record in manifest.files.items():
        if cause := size_fault(root / name, record):
            yield Fault(name, None, cause)
        else:
            yield from _file_faults(root, name, record)
        done += record.size
        if progress:
            progress(Event("progress", "Verifying", done, manifest.nbytes))


def _file_faults(root: Path, name: str, record: FileRecord) -> Iterator[Fault]:
    path = root / name
    with path.open("rb") as file:
        covered = min(record.size, 8 + int.from_bytes(file.read(8), "little")) if record.tensors else record.size
    if hash_range(path, 0, covered).hexdigest() != record.checksum:
        yield Fault(name, None, "has a damaged header" if record.tensors else "does not match its checksum")
    elif record.tensors:
        for key, tensor in read_safetensors(LocalFile(path)).items():
            if hash_range(path, tensor.offset, tensor.nbytes).hexdigest() != record.tensors.get(key):
                yield Fault(name, key, "does not match its checksum")


def _graph_faults(root: Path) -> Iterator[Fault]:
    for path in entry_paths(root / GRAPHS):
        try:
            check_entry(path)
        except NeuronLoaderError as error:
            yield Fault(f"{GRAPHS}/{path.name}", None, error.message.removeprefix(f"{path}/").removesuffix("."))


def _against_source(
    manifest: Manifest, source: str | os.PathLike[str], revision: str | None, budget: Budget, progress: Progress | None
) -> Iterator[Fault]:
    if revision is None and os.fspath(source) == manifest.source["model"] and not os.path.exists(source):
        revision = manifest.source["commit"]
    checkpoint = open_checkpoint(source, revision, progress=progress)
    try:
        plan = make_plan(checkpoint, manifest.settings)
    except InputError as error:
        yield Fault("config.json", None, f"is for another model: {error.message}")
        return

    expected = {name: checksum(b"".join(contents(place))) for name, place in checkpoint.companions.items()}
    expected |= {name: checksum(header(pieces)) for name, pieces in plan.files.items()}
    expected["config.json"] = checksum(plan.config_json)
    recorded = {name: record.checksum for name, record in manifest.files.items()}
    differing = sorted(name for name in {*expected, *recorded} if expected.get(name) != recorded.get(name))
    yield from (Fault(name, None, "differs from the source") for name in differing)

    comparable = tuple(output for output in plan.outputs if output.files.isdisjoint(differing))
    if not comparable:
        return
    plan = replace(plan, outputs=comparable)
    geometry, done, total = fit(plan, budget, remote=checkpoint.download_bytes > 0), 0, plan.nbytes
    with (
        tempfile.TemporaryDirectory(prefix="neuron-loader-") as scratch,
        closing(execute(plan, geometry, Path(scratch), Writer(), None, {})) as advances,
    ):
        for piece, rows, digest, nbytes in advances:
            if rows == piece.output.rows and digest != manifest.files[piece.file].tensors[piece.key]:
                yield Fault(piece.file, piece.key, "differs from the source")
            done += nbytes
            if progress:
                progress(Event("progress", "Comparing", done, total, memory=budget.used(), budget=budget.limit))
    require_unchanged(checkpoint)
