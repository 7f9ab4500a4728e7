"""Describes what is to be prepared, wherever it goes."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from time import time
from typing import Any, NamedTuple, Protocol

from neuron_loader import __version__
from neuron_loader.checkpoint.auxiliary import contents
from neuron_loader.checkpoint.types import Checkpoint
from neuron_loader.events import Event, Progress, note
from neuron_loader.io.limits import keeping_to
from neuron_loader.io.remote import memorise, recall
from neuron_loader.options.settings import Settings
from neuron_loader.paths import key_of
from neuron_loader.plans.outputs import Plan
from neuron_loader.store.formats.manifest import FileRecord, Folder, Manifest
from neuron_loader.stream.budget import Budget, BufferSizes, fit


class SideWork(Protocol):
    """Work that runs in this process beside a conversion."""

    memory: int
    """What it takes of the budget."""

    def start(self, name: str) -> None:
        """Begin, now that the folder which messages call `name` is claimed and has room on its disk."""

    def check(self) -> None:
        """Raise if the conversion should not go on. It is called after every band."""


@dataclass(frozen=True)
class PrepareJob:
    """A checkpoint, the plan for converting it, and the budget to do so in.

    Example:
        job = PrepareJob(checkpoint, settings, plan, storage, budget, progress)
        with provide_on_disk(job, Path("llama-tp2"), force=False) as (folder, path, cached):
            ...  # compile the folder
    """

    checkpoint: Checkpoint
    settings: Settings
    plan: Plan
    storage: Mapping[str, Any]
    """The settings that decide the stored bytes, as the layout's back end names them."""
    budget: Budget
    progress: Progress | None
    side_work: SideWork | None = None

    @cached_property
    def key(self) -> str:
        """Return the cache key, which changes with the source and the storage and with nothing else."""
        return self._key_of(self.checkpoint)

    @property
    def id(self) -> str:
        """Return what two runs must share to carry on each other's work."""
        return f"{__version__} {self.key}"

    @cached_property
    def weights_key(self) -> str:
        """Return the cache key without the auxiliary files, which are only copied."""
        return self._key_of(replace(self.checkpoint, auxiliary_files={}))

    @property
    def known_keys(self) -> list[str]:
        """Return its own key, and that of any folder which was found to be identical."""
        return [self.key, *(recall(f"same as {self.key}") or {}).values()]

    def note_identical(self, manifest: Manifest, where: object) -> None:
        """Remember that this folder has the job's bytes, to save comparing them again."""
        memorise(f"same as {self.key}", {"key": manifest.key})
        note(self.progress, f"{self.checkpoint.name} has the same bytes as the source of {where}.")

    @cached_property
    def buffers(self) -> BufferSizes:
        """Return buffer sizes that keep the budget, or refuse one that is too small. A cache hit needs none."""
        return self.buffers_leaving(0)

    def buffers_leaving(self, nbytes: int) -> BufferSizes:
        """Return buffer sizes that leave this much of the budget to the destination, and the side work its share."""
        beside = self.side_work.memory if self.side_work else 0
        return fit(self.plan, self.budget, self.checkpoint.is_spooled, nbytes + beside)

    def manifest(self, files: Mapping[str, FileRecord], contents: str | None = None) -> Manifest:
        """Return the manifest of a folder that this job filled with `files`. `contents` is a local source's hash."""
        source: dict[str, Any] = {
            "model": self.checkpoint.name,
            "commit": self.checkpoint.commit,
            "fingerprint": key_of(self.checkpoint.identity),
            "weights": self.weights_key,
        }
        others = {"base": self.checkpoint.base, "tokenizer": self.checkpoint.tokenizer}
        if self.checkpoint.overrides:
            source["hf_overrides"] = self.checkpoint.overrides
        if draft := self.checkpoint.draft:
            others["draft"] = {"model": draft.name, "commit": draft.commit}
        source |= {role: origin for role, origin in others.items() if origin}
        if contents:
            source["contents"] = contents
        return Manifest(self.key, source, self.settings, self.storage, files, created=time())

    def auxiliary_file(self, name: str) -> Iterator[bytes]:
        """Yield the bytes of an auxiliary file, checked within the budget."""
        with keeping_to(self.budget):
            yield from contents(self.checkpoint.auxiliary_files[name])

    def reporter(self, stage: str) -> Callable[[int], None]:
        """Return a function to call with the bytes of weights that are done so far."""
        total, budget = self.plan.nbytes, self.budget

        def report(done: int) -> None:
            if self.progress:
                self.progress(Event("progress", stage, done, total, memory=budget.used(), budget=budget.limit))

        return report

    def _key_of(self, checkpoint: Checkpoint) -> str:
        return key_of([key_of(checkpoint.identity), self.storage])


class Provided(NamedTuple):
    """A prepared folder that was found or made for a job."""

    folder: Folder
    """The whole folder, to compile. If it replaces another, it has not been published yet."""
    path: Path | str
    """Where it is once it has been: in S3, a URL."""
    cached: bool
    """Whether its weights were there already."""
