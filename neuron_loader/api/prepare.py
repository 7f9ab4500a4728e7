"""Turns a checkpoint into a prepared folder: converted if the cache lacks it, and compiled if that can be."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from neuron_loader.backends import BACKENDS, make_plan, storage_of
from neuron_loader.capacity.fit import check_fit
from neuron_loader.checkpoint import open_checkpoint
from neuron_loader.checkpoint.auxiliary import has_tokenizer
from neuron_loader.compiling.sets import Compiled, CompileOptions
from neuron_loader.compiling.toolchain import find_toolchain, require_recent
from neuron_loader.display import html_table, notebook_progress
from neuron_loader.errors import NeuronLoaderError, ResourceError, ToolchainError, explaining_os_errors
from neuron_loader.events import Progress, note, warn
from neuron_loader.host.instances import find_instance
from neuron_loader.host.memory import peak_rss
from neuron_loader.host.stages import timed_start
from neuron_loader.io.limits import keeping_to
from neuron_loader.io.schemes import is_url
from neuron_loader.options.keywords import takes_options
from neuron_loader.options.resolve import resolve
from neuron_loader.options.settings import DEFAULT_MAX_MEMORY, Settings
from neuron_loader.options.table import Options, checked, in_groups, to_flags
from neuron_loader.paths import cache_root, user_path
from neuron_loader.store.formats.manifest import read_manifest
from neuron_loader.store.formats.records import DamagedError
from neuron_loader.store.prepare.job import PrepareJob, Provided, SideWork
from neuron_loader.store.prepare.on_disk import provide_on_disk
from neuron_loader.stream.budget import Budget
from neuron_loader.units import MiB, format_duration, format_size, type_name

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from neuron_loader.io.bucket import Bucket

_LATER_IMPORTS = 16 * MiB  # what is loaded between our look at the budget and the conversion's own


@dataclass(frozen=True)
class Prepared:
    """A prepared folder. It can stand wherever a path can."""

    path: Path | str
    """For a folder in S3, its URL."""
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
        """Return what `--json` prints."""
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
        stored_as = type_name(settings.quantize or settings.dtype)
        rows = {
            "folder": self.path,
            "layout": f"{BACKENDS[settings.layout].library}, tp {settings.tp}, {stored_as}",
            "size": format_size(self.nbytes),
            "weights": "found in the cache" if self.cached else f"converted in {format_duration(self.seconds)}",
            "graphs": self.graphs.url or self.graphs.path if self.graphs else "not compiled",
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
    no_fallback: bool = False,
    ray: str | None = None,
    progress: Progress | None = None,
    **options: Unpack[Options],
) -> Prepared:
    """Write the per-rank files of `model` to `out` or the cache, adding at most `max_memory` to this process.

    `model` is a hub id, a folder or `s3://bucket/prefix`, and `out` either of the last two.
    Any graphs are compiled meanwhile, so `progress` may be called from several threads.
    The keywords mirror `neuron-prep`'s flags.
    """
    began, progress = time.monotonic(), progress or notebook_progress()
    budget = max_memory if isinstance(max_memory, Budget) else Budget.added(max_memory)
    given = checked(options)
    with explaining_os_errors(), timed_start(progress), ExitStack() as held:
        destination = _open_out(out, progress)
        given = {**_inherited(destination, given, progress), **given}
        target = find_instance(instance)
        with keeping_to(budget):
            checkpoint = open_checkpoint(
                model, keep_download=keep_download, progress=progress, **in_groups(given, "source")
            )
        settings = resolve(checkpoint, given, progress, target if instance else None, out)
        plan = make_plan(checkpoint, settings)
        for warning in plan.warnings:
            warn(progress, warning)
        if not has_tokenizer(checkpoint.auxiliary_files):
            warn(progress, f"{checkpoint.name} has no tokenizer, and a server needs one. --tokenizer MODEL adds it.")
        check_fit(checkpoint.architecture, plan, settings, target, progress)
        why_not = _why_not_compile("require" if (cached_only or ray) and compile == "auto" else compile, settings)

        job = PrepareJob(checkpoint, settings, plan, storage_of(checkpoint.config, settings), budget, progress)
        if not why_not:
            from neuron_loader.api.compile_early import compiling_early

            early = held.enter_context(
                compiling_early(job, CompileOptions(compile_memory, cached_only, no_fallback, ray))
            )
            job = _with_side_work(job, early, destination)
        with _provide(job, destination, force, compiling=not why_not) as (folder, path, cached):
            seconds, peak = time.monotonic() - began, peak_rss()
            graphs = None
            if why_not:
                note(progress, f"The weights are ready, and the graphs are not compiled: {why_not}")
            else:
                note(progress, f"The weights are ready {'in' if folder.name == str(path) else 'to replace'} {path}")
                with keeping_to(budget) if folder.origin else nullcontext():  # for graphs that are fetched from S3
                    graphs = early.finish(folder)
    graphs = graphs and graphs.moved(folder.path, path)
    return Prepared(path, checkpoint.name, settings, cached, folder.manifest.nbytes, seconds, peak, graphs)


def _open_out(out: str | os.PathLike[str] | None, progress: Progress | None) -> Path | Bucket | None:
    if out is None:
        return None
    if not is_url(out):
        return user_path(out)
    from neuron_loader.io.bucket import Bucket

    return Bucket(os.fspath(out), progress)


def _settings_at(out: Path | Bucket | None) -> Settings | None:
    """Return the settings of the folder that is at `out` already, if it has a manifest that can be read."""
    if isinstance(out, Path):
        with suppress(NeuronLoaderError):
            return read_manifest(out).settings
    elif out:
        from neuron_loader.store.remote.folder import under_prefix

        with suppress(DamagedError):
            if folder := under_prefix(out):
                return folder.manifest.settings
    return None


def _inherited(out: Path | Bucket | None, given: Mapping[str, Any], progress: Progress | None) -> dict[str, Any]:
    """Return the layout, TP degree and stack of the folder at `out`, less any that `given` names."""
    if not (settings := _settings_at(out)):
        return {}
    options: dict[str, Any] = {"tp": settings.tp}
    if given.get("layout", settings.layout) == settings.layout and "sdk" not in given:  # a stack goes with its layout
        options |= {"layout": settings.layout, "for_vllm": settings.vllm or "none", "for_library": settings.for_library}
    implied = BACKENDS[given.get("layout", settings.layout)].implied(given.get("neuron_config", {}))
    options = {name: value for name, value in options.items() if value and name not in {*given, *implied}}
    if options:
        note(progress, f"Keeping {' '.join(to_flags(options))}, from the folder that is there already.")
    return options


def _with_side_work(job: PrepareJob, work: SideWork, out: Path | Bucket | None) -> PrepareJob:
    """Return the job with `work` beside its conversion, unless the budget is too small for both."""
    shared, sending = replace(job, side_work=work), 0
    if out is not None and not isinstance(out, Path):
        from neuron_loader.store.prepare.in_s3 import least_upload_memory

        sending = least_upload_memory(job.plan)
    try:
        shared.buffers_leaving(sending + _LATER_IMPORTS)
    except ResourceError:
        note(job.progress, "--max-memory or the host leaves no room to compile while converting, so that comes after.")
        return job
    return shared


def _provide(
    job: PrepareJob, out: Path | Bucket | None, force: bool, compiling: bool
) -> AbstractContextManager[Provided]:
    if out is None or isinstance(out, Path):
        return provide_on_disk(job, out, force)
    from neuron_loader.store.prepare.in_s3 import provide_in_s3

    return provide_in_s3(job, out, force, compiling)


def _why_not_compile(mode: str, settings: Settings) -> str | None:
    if mode == "skip":
        return "compiling was skipped."
    needs = BACKENDS[settings.layout].requirements
    require_recent(needs)
    try:
        find_toolchain(needs)
    except ToolchainError:
        if mode == "require":
            raise
        return "no Neuron compiler is ready here. `neuron-prep compile` says what to install."
    cache_root()  # graphs are kept there, so a host with no place for it is refused before converting
    return None
