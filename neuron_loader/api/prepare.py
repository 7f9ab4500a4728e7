"""`prepare`: from a checkpoint to a prepared folder, converted if the cache lacks it, and compiled if that can be."""

from __future__ import annotations

import os
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from neuron_loader.backends import BACKENDS, make_plan, storage_of
from neuron_loader.capacity.fit import check_fit
from neuron_loader.checkpoint import open_checkpoint
from neuron_loader.checkpoint.local import LocalFile
from neuron_loader.checkpoint.types import Checkpoint, SourceChangedError
from neuron_loader.compiling.toolchain import find_toolchain
from neuron_loader.display import html_table, notebook_progress
from neuron_loader.errors import InputError, NeuronLoaderError, ToolchainError, explaining_os_errors
from neuron_loader.events import Event, Progress, note, warn
from neuron_loader.host.instances import find_instance
from neuron_loader.host.memory import peak_rss
from neuron_loader.paths import folder_name, key_of, mark_used, weights_dir
from neuron_loader.plans.modules import tied_copies
from neuron_loader.plans.outputs import Plan
from neuron_loader.request.keywords import takes_options
from neuron_loader.request.resolve import resolve
from neuron_loader.request.table import Options, checked, in_groups
from neuron_loader.settings import DEFAULT_MAX_MEMORY, Settings
from neuron_loader.store.manifest import MANIFEST, Folder, Manifest, open_folder
from neuron_loader.store.publish import publish, require_ours, staging, tidy, write_synced
from neuron_loader.stream.budget import Budget, fit
from neuron_loader.units import format_duration, format_size

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from neuron_loader.api.compile import Compiled


@dataclass(frozen=True)
class Prepared:
    """A prepared folder. It can stand wherever a path can."""

    path: Path
    model: str
    settings: Settings
    cached: bool
    """Whether the weights were there already."""
    nbytes: int
    seconds: float
    peak_rss: int
    """Of this process, up to the end of converting."""
    graphs: Compiled | None
    """None if nothing was compiled."""

    def __fspath__(self) -> str:
        return str(self.path)

    def to_json(self) -> dict[str, Any]:
        return {
            "path": str(self.path),
            "model": self.model,
            "settings": self.settings.to_json(),
            "cached": self.cached,
            "bytes": self.nbytes,
            "seconds": round(self.seconds, 3),
            "peak_rss": self.peak_rss,
            "compiled": self.graphs is not None,
            "graphs": self.graphs and self.graphs.to_json(),
        }

    def _repr_html_(self) -> str:
        settings = self.settings
        rows = {
            "folder": self.path,
            "layout": f"{BACKENDS[settings.layout].library}, tp {settings.tp}, {settings.quantize or settings.dtype}",
            "size": format_size(self.nbytes),
            "weights": "found in the cache" if self.cached else f"converted in {format_duration(self.seconds)}",
            "graphs": self.graphs.path if self.graphs else "not compiled",
        }
        return html_table(self.model, rows.items())


@takes_options("source", "weights", "graphs")
def prepare(
    model: str | os.PathLike[str],
    *,
    out: str | os.PathLike[str] | None = None,
    max_memory: str | int | Budget = DEFAULT_MAX_MEMORY,
    instance: str | None = None,
    keep_download: bool = False,
    force: bool = False,
    compile: str = "auto",
    compile_memory: str | int | None = None,
    cached_only: bool = False,
    progress: Progress | None = None,
    **options: Unpack[Options],
) -> Prepared:
    """Write the per-rank files of `model` to `out` or the cache, adding at most `max_memory` to this process.

    `model` is a hub id, a folder or `s3://bucket/prefix`. The keywords mirror `neuron-prep`'s flags.
    """
    began, progress = time.monotonic(), progress or notebook_progress()
    budget = max_memory if isinstance(max_memory, Budget) else Budget.added(max_memory)
    given = checked(options)
    with explaining_os_errors():
        target = find_instance(instance)
        checkpoint = open_checkpoint(
            model, keep_download=keep_download, progress=progress, **in_groups(given, "source")
        )
        settings = resolve(checkpoint, given, progress)
        plan = make_plan(checkpoint, settings)
        for warning in plan.warnings:
            warn(progress, warning)
        check_fit(checkpoint.architecture, plan, settings, target, progress)
        why_not = _why_not_compile("require" if cached_only and compile == "auto" else compile, settings)

        folder, cached = _find_or_convert(checkpoint, plan, settings, out, force, budget, progress)
        seconds, peak = time.monotonic() - began, peak_rss()
        graphs = None
        if why_not:
            note(progress, f"The weights are ready, and the graphs are not compiled: {why_not}")
        else:
            from neuron_loader.api.compile import compile_folder

            note(progress, f"The weights are ready in {folder.path}")
            graphs = compile_folder(
                folder, settings, compile_memory=compile_memory, cached_only=cached_only, progress=progress
            )
    return Prepared(folder.path, checkpoint.name, settings, cached, folder.manifest.nbytes, seconds, peak, graphs)


def _why_not_compile(mode: str, settings: Settings) -> str | None:
    if mode == "skip":
        return "compiling was skipped."
    try:
        find_toolchain(settings.layout)
    except ToolchainError:
        if mode == "require":
            raise
        return "no Neuron compiler is ready here. `neuron-prep compile` says what to install."
    return None


def _find_or_convert(
    checkpoint: Checkpoint,
    plan: Plan,
    settings: Settings,
    out: str | os.PathLike[str] | None,
    force: bool,
    budget: Budget,
    progress: Progress | None,
) -> tuple[Folder, bool]:
    source = {"model": checkpoint.name, "commit": checkpoint.commit, "fingerprint": key_of(checkpoint.identity)}
    storage = storage_of(checkpoint.config, settings)
    key = key_of([source["fingerprint"], storage])
    in_cache = weights_dir() / folder_name(checkpoint.name, settings.layout, settings.tp, key)
    final = in_cache if out is None else Path(out).expanduser().resolve()
    if not force and (folder := _holding(final, key)):
        tidy(final)
        return folder, True

    # A cache hit does without this import, and the budget has to count it.
    from neuron_loader.api.convert import convert

    require_ours(final)
    geometry = fit(plan, budget, remote=checkpoint.download_bytes > 0)
    total = plan.nbytes

    def report(done: int) -> None:
        if progress:
            progress(Event("progress", "Converting", done, total, memory=budget.used(), budget=budget.limit))

    with staging(final, lambda: note(progress, f"Waiting for another process that is preparing {final}.")) as work:
        if not force and (folder := _holding(final, key)):
            return folder, True
        _warn_of_second_head(checkpoint, settings, progress)
        try:
            files = convert(checkpoint, plan, key, geometry, work, report)
        except (InputError, SourceChangedError):  # no later run could use what was written
            shutil.rmtree(work / "new", ignore_errors=True)
            raise
        write_synced(work / "new" / MANIFEST, Manifest(key, source, settings, storage, files).encode())
        publish(work, final)
        return open_folder(final), False


def _holding(path: Path, key: str) -> Folder | None:
    """The folder at `path`, if it is whole and has these weights."""
    try:
        folder = open_folder(path)
    except NeuronLoaderError:
        return None
    if folder.manifest.key != key:
        return None
    mark_used(path)
    return folder


def _warn_of_second_head(checkpoint: Checkpoint, settings: Settings, progress: Progress | None) -> None:
    """transformers and the two libraries disagree on which one counts."""
    if not (pair := tied_copies(checkpoint)):
        return
    where = {(tensor.place, tensor.offset, tensor.strides) for tensor in pair}
    if len(where) == 1:
        return
    differs = "may differ"  # comparing would mean fetching both
    if all(isinstance(tensor.place, LocalFile) for tensor in pair):
        streams = (tensor.place.stream(tensor.offset, tensor.extent) for tensor in pair)
        if len({(tensor.dtype, tensor.strides) for tensor in pair}) == 1 and all(map(bytes.__eq__, *streams)):
            return
        differs = "differs"
    used = "that head" if BACKENDS[settings.layout].prefers_stored_head else "the embedding"
    warn(
        progress,
        f"{checkpoint.name} has tie_word_embeddings, yet stores an lm_head.weight that {differs} from its embedding. "
        f"Like {BACKENDS[settings.layout].library}, we use {used} for the output.",
    )
