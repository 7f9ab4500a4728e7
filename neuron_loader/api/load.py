"""`load`: put a model on the device in little host memory, preparing and compiling it first if need be."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from neuron_loader.api.compile import with_graphs
from neuron_loader.api.prepare import prepare
from neuron_loader.backends import BACKENDS
from neuron_loader.compiling.sets import CompileOptions, newest_settings
from neuron_loader.display import notebook_progress
from neuron_loader.doctor.remedies.explain import explaining
from neuron_loader.errors import explaining_os_errors
from neuron_loader.events import Progress
from neuron_loader.host.stages import timed_start
from neuron_loader.options.keywords import takes_options
from neuron_loader.options.resolve import settings_for
from neuron_loader.options.settings import DEFAULT_MAX_MEMORY, Settings
from neuron_loader.options.table import Options
from neuron_loader.store.disk.loading import fetching_ahead
from neuron_loader.store.formats.manifest import Folder, open_folder
from neuron_loader.store.remote.mirror import find_anywhere

if TYPE_CHECKING:
    from typing_extensions import Unpack


@takes_options("source", "weights", "graphs")
def load(
    path_or_model: str | os.PathLike[str],
    *,
    max_memory: str | int = DEFAULT_MAX_MEMORY,
    compile_memory: str | int | None = None,
    cached_only: bool = False,
    no_fallback: bool = False,
    ray: str | None = None,
    progress: Progress | None = None,
    **options: Unpack[Options],
) -> Any:
    """Return the Neuron library's own model object, on the device and ready to run.

    `path_or_model` is a prepared folder, here or in S3, or anything that `prepare` takes. A folder needs no source
    checkpoint. Given no shape options, it is loaded with the graphs that were compiled last.
    """
    progress = progress or notebook_progress()
    compile_options = CompileOptions(compile_memory, cached_only, no_fallback, ray)
    with explaining_os_errors(), timed_start(progress):
        if folder := find_anywhere(path_or_model, progress):
            settings = settings_for(folder, options, newest_settings(folder, options))
        else:
            # A model with vLLM's settings can only be driven as vLLM drives it, so they are not taken unasked.
            options["for_vllm"] = options.get("for_vllm") or "none"
            prepared = prepare(
                path_or_model,
                max_memory=max_memory,
                compile="require",
                progress=progress,
                **compile_options._asdict(),
                **options,
            )
            folder, settings = open_folder(prepared.path), prepared.settings
        return load_folder(folder, settings, progress, compile_options)


def load_folder(folder: Folder, settings: Settings, progress: Progress | None, compile_options: CompileOptions) -> Any:
    """Load an open folder with exactly these settings, and return the library's model.

    A failure of the library or the runtime that `doctor` knows becomes our error, with that remedy.
    """
    with explaining(folder.name, settings.tp), fetching_ahead(folder, settings.ranks, progress):
        return with_graphs(BACKENDS[settings.layout].load, folder, settings, progress, compile_options)
