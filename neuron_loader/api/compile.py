"""`compile`: add a set of compiled graphs to a prepared folder. It needs no weights and no device."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from neuron_loader.backends import BACKENDS
from neuron_loader.compiling.sets import Compiled, Request
from neuron_loader.compiling.toolchain import find_toolchain
from neuron_loader.display import notebook_progress
from neuron_loader.errors import InputError, explaining_os_errors
from neuron_loader.events import Progress, note, warn
from neuron_loader.host.memory import available_memory
from neuron_loader.request.keywords import takes_options
from neuron_loader.request.resolve import settings_for
from neuron_loader.request.table import Options
from neuron_loader.settings import Settings
from neuron_loader.store.manifest import Folder, open_folder, reading
from neuron_loader.units import format_size, parse_size

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["Compiled", "compile", "compile_folder", "make_request"]


@takes_options("weights", "graphs")
def compile(
    path: str | os.PathLike[str],
    *,
    compile_memory: str | int | None = None,
    cached_only: bool = False,
    progress: Progress | None = None,
    **options: Unpack[Options],
) -> Compiled:
    """Compile the prepared folder at `path`, for the shapes that it was prepared with unless `options` give others.

    Compilers run one at a time, and one that passes `compile_memory` is stopped. With `cached_only`, a graph that is
    in neither the folder nor the cache is an error.
    """
    progress = progress or notebook_progress()
    with explaining_os_errors():
        folder = open_folder(path)
        settings = settings_for(folder, options)
        return compile_folder(
            folder, settings, compile_memory=compile_memory, cached_only=cached_only, progress=progress
        )


def compile_folder(
    folder: Folder,
    settings: Settings,
    *,
    compile_memory: str | int | None = None,
    cached_only: bool = False,
    progress: Progress | None = None,
) -> Compiled:
    """`compile`, for exactly these settings."""
    request = make_request(folder, settings, compile_memory, cached_only, progress)
    with reading(folder):
        return BACKENDS[settings.layout].compile(request)


def make_request(
    folder: Folder, settings: Settings, compile_memory: str | int | None, cached_only: bool, progress: Progress | None
) -> Request:
    """Check the limit and the toolchain before any long work, and say what the graphs are for."""
    memory = None if compile_memory is None else parse_size(compile_memory, "--compile-memory")
    if memory == 0:
        raise InputError("--compile-memory is 0.", "Give a size such as 12GiB, or leave it out.")
    toolchain = find_toolchain(settings.layout)
    if memory and memory > (available := available_memory()):
        warn(
            progress, f"--compile-memory is above the {format_size(available)} available, so the kernel may act first."
        )
    buckets = {"prompt": settings.prompt_buckets, "token": settings.token_buckets}
    shapes = "".join(f", {kind} buckets {','.join(map(str, sizes))}" for kind, sizes in buckets.items() if sizes)
    note(
        progress, f"Graphs for --max-model-len {settings.max_model_len} --max-num-seqs {settings.max_num_seqs}{shapes}."
    )
    return Request(folder, settings, toolchain, memory, cached_only, progress)
