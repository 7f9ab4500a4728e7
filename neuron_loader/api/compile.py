"""`compile`: add a set of compiled graphs to a prepared folder. It needs no weights and no device."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from neuron_loader.backends import BACKENDS
from neuron_loader.backends.backend import Backend
from neuron_loader.capacity.fit import check_fit
from neuron_loader.capacity.subjects import stored_weights
from neuron_loader.compiling.fallbacks import with_fallbacks
from neuron_loader.compiling.sets import Compiled, CompileOptions, Request
from neuron_loader.compiling.supervisor import CompilerMemoryError, JobError, memory_and_swap
from neuron_loader.compiling.toolchain import find_toolchain, mend_path
from neuron_loader.display import notebook_progress
from neuron_loader.doctor.remedies.explain import remedy_for_log
from neuron_loader.errors import InputError, ResourceError, ToolchainError, explaining_os_errors
from neuron_loader.events import Progress, logger, note, warn
from neuron_loader.families.config import Architecture
from neuron_loader.host.instances import find_instance
from neuron_loader.host.packages import installed_version
from neuron_loader.options.commands import command_for_this_host, compile_elsewhere
from neuron_loader.options.keywords import takes_options
from neuron_loader.options.resolve import settings_to_compile
from neuron_loader.options.settings import Settings
from neuron_loader.options.stack import HostInfo
from neuron_loader.options.table import Options, to_flags
from neuron_loader.store.formats.manifest import Folder, reading
from neuron_loader.store.remote.graphs import send_sets
from neuron_loader.store.remote.mirror import open_anywhere
from neuron_loader.units import format_size, parse_size

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["Compiled", "compile", "compile_folder", "compile_request", "with_graphs"]

T = TypeVar("T")


@takes_options("weights", "graphs")
def compile(
    path: str | os.PathLike[str],
    *,
    instance: str | None = None,
    compile_memory: str | int | None = None,
    cached_only: bool = False,
    no_fallback: bool = False,
    ray: str | None = None,
    progress: Progress | None = None,
    **options: Unpack[Options],
) -> Compiled:
    """Compile the prepared folder at `path`, for the shapes that it was prepared with unless `options` give others.

    Compilers share `compile_memory`. If one outgrows all of it, lighter graphs are made, unless `no_fallback` is set.
    With `cached_only`, a graph that is in neither the folder nor the cache is an error. With `ray`, the address of a
    Ray cluster, the compilers run there.
    A folder in S3 or in a store gets the graphs too, and none of its weights is fetched.
    """
    progress = progress or notebook_progress()
    with explaining_os_errors():
        folder, serving = open_anywhere(path, progress), find_instance(instance)
        settings = settings_to_compile(folder, options, serving if instance else None, progress)
        if serving:
            check_fit(Architecture.of(folder.config), stored_weights(folder), settings, serving, progress)
        compiled = compile_folder(
            folder, settings, progress, CompileOptions(compile_memory, cached_only, no_fallback, ray)
        )
        if folder.origin:
            send_sets(folder, progress)
            return compiled.moved(folder.path, folder.name)
        return compiled


def compile_folder(
    folder: Folder, settings: Settings, progress: Progress | None, compile_options: CompileOptions
) -> Compiled:
    """Compile an open folder for exactly these settings."""
    return with_graphs(compile_request, folder, settings, progress, compile_options)


def compile_request(request: Request) -> Compiled:
    """Make one attempt at a request's graphs."""
    return replace(BACKENDS[request.settings.layout].compile(request), fallbacks=request.fallbacks)


def with_graphs(
    action: Callable[[Request], T],
    folder: Folder,
    settings: Settings,
    progress: Progress | None,
    compile_options: CompileOptions,
) -> T:
    """Run an action that may have to compile, with the folder held and the back end's fallbacks at hand."""
    mend_path()
    request = _request(folder, settings, progress, compile_options)
    with reading(folder):
        try:
            return with_fallbacks(action, request, BACKENDS[settings.layout].fallbacks(Architecture.of(folder.config)))
        except CompilerMemoryError as error:
            raise ResourceError(error.message, compile_elsewhere(request)) from error
        except JobError as error:
            if error.log and (remedy := remedy_for_log(error.log)):
                raise type(error)(error.message, remedy) from None
            raise


def _request(folder: Folder, settings: Settings, progress: Progress | None, compile_options: CompileOptions) -> Request:
    """Check the limit and the toolchain before any long work, and say what the graphs are for."""
    memory = (
        None
        if compile_options.compile_memory is None
        else parse_size(compile_options.compile_memory, "--compile-memory")
    )
    if memory == 0:
        raise InputError("--compile-memory is 0.", "Give a size such as 12GiB, or leave it out.")
    _refuse_another_stacks_folder(folder, BACKENDS[settings.layout])
    toolchain = find_toolchain(BACKENDS[settings.layout].requirements)
    logger.debug("The compiler is %s, with %s", toolchain.compiler, dict(toolchain.versions))
    if memory and not compile_options.ray and memory > (available := memory_and_swap()):
        warn(
            progress, f"--compile-memory is above the {format_size(available)} available, so the kernel may act first."
        )
    shapes = "max_model_len", "max_num_seqs", "prompt_buckets", "token_buckets", "target"
    note(progress, f"Graphs for {' '.join(to_flags({name: getattr(settings, name) for name in shapes}))}.")
    return Request(
        folder,
        settings,
        toolchain,
        memory,
        compile_options.cached_only,
        progress,
        compile_options.ray,
        compile_options.no_fallback,
    )


def _refuse_another_stacks_folder(folder: Folder, backend: Backend) -> None:
    """Refuse a folder whose library is missing where another is installed. Installing it could downgrade the SDK."""
    installed = HostInfo.here().layouts
    if installed and not installed_version(backend.distribution):
        raise ToolchainError(
            f"{folder.name} is for {backend.library}, and this host has {BACKENDS[installed[0]].library} instead.",
            f"Prepare it again for this host:\n  {command_for_this_host(folder, installed[0])}",
        )
