"""`load`: put a model on the device in little host memory, preparing and compiling it first if need be."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from neuron_loader.api.compile import compile_folder, make_request
from neuron_loader.api.prepare import prepare
from neuron_loader.backends.tnx.compile import gathered, publish_set
from neuron_loader.backends.tnx.trace import graphs_of
from neuron_loader.compiling.sets import Request, can_add_sets, newest_settings
from neuron_loader.display import notebook_progress
from neuron_loader.errors import InputError, ToolchainError, explaining_os_errors
from neuron_loader.events import Progress
from neuron_loader.paths import mark_used
from neuron_loader.request.resolve import settings_for
from neuron_loader.settings import DEFAULT_MAX_MEMORY, Options, Settings
from neuron_loader.store.locks import in_use
from neuron_loader.store.manifest import Folder, is_prepared, open_folder

if TYPE_CHECKING:
    from typing_extensions import Unpack

_SHAPE_OPTIONS = ("max_model_len", "max_num_seqs", "prompt_buckets", "token_buckets", "for_vllm")


def load(
    path_or_model: str | os.PathLike[str],
    *,
    revision: str | None = None,
    max_memory: str | int = DEFAULT_MAX_MEMORY,
    compile_memory: str | int | None = None,
    cached_only: bool = False,
    progress: Progress | None = None,
    **options: Unpack[Options],
) -> Any:
    """The Neuron library's own model object, on the device and ready to run.

    `path_or_model` is a prepared folder, or anything that `prepare` takes. A folder needs no network and no source
    checkpoint. Given no shape options, it is loaded with the graphs that were compiled last.
    """
    progress = progress or notebook_progress()
    with explaining_os_errors():
        if is_prepared(os.path.expanduser(path_or_model)):
            if revision:
                raise InputError(
                    f"{path_or_model} is a prepared folder, which has no revisions.", "Leave revision out."
                )
            folder = open_folder(path_or_model)
            shapes_given = any(options.get(name) is not None for name in _SHAPE_OPTIONS)
            settings = settings_for(folder, options, None if shapes_given else newest_settings(folder))
        else:
            prepared = prepare(
                path_or_model,
                revision=revision,
                max_memory=max_memory,
                compile="require",
                compile_memory=compile_memory,
                cached_only=cached_only,
                progress=progress,
                **options,
            )
            folder, settings = open_folder(prepared.path), prepared.settings
        return load_folder(folder, settings, compile_memory=compile_memory, cached_only=cached_only, progress=progress)


def load_folder(
    folder: Folder,
    settings: Settings,
    *,
    compile_memory: str | int | None = None,
    cached_only: bool = False,
    progress: Progress | None = None,
) -> Any:
    """`load`, for exactly these settings."""
    with in_use(folder.path):
        mark_used(folder.path)
        if settings.layout == "tnx":
            return _load_tnx(make_request(folder, settings, compile_memory, cached_only, progress))
        graphs = compile_folder(
            folder, settings, compile_memory=compile_memory, cached_only=cached_only, progress=progress
        )
        from neuron_loader.backends.nxdi.load import load_model

        return load_model(folder, settings, graphs.path)


def _load_tnx(request: Request) -> Any:
    """Nothing touches the device until the weights are known to fit the model and every NEFF is in hand."""
    try:
        from neuron_loader.backends.tnx.blueprint import plan_model
        from neuron_loader.backends.tnx.upload import match, upload
    except (ImportError, OSError) as error:
        raise ToolchainError(
            f"transformers-neuronx cannot be imported: {error}", "Run `neuron-prep doctor`."
        ) from error

    model = plan_model(request.folder.config, request.settings)
    binding = match(model, request.folder)
    kernels = graphs_of(model)
    with gathered([graph for graph, _ in kernels], request) as neffs:
        for graph, kernel in kernels:
            kernel.neff_bytes = neffs[graph.file_name].path.read_bytes()
        if can_add_sets(request.folder):
            publish_set(neffs, request)
    upload(model, binding, request.progress)
    model.setup()
    return model
