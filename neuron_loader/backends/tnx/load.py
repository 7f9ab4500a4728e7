"""Loads a prepared folder into transformers-neuronx: fills a weightless model with its tensors, one by one."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from neuron_loader.backends.generation import GenerationDefaults
from neuron_loader.backends.tnx.compile import fetch_own_set, gathered, graphs_of, publish_set
from neuron_loader.backends.tnx.patches import patch_model
from neuron_loader.compiling.sets import Request, can_add_sets
from neuron_loader.errors import InputError, ToolchainError
from neuron_loader.events import note
from neuron_loader.host.stages import stage
from neuron_loader.io.prefetch import Pace
from neuron_loader.store.remote.mirror import fetch_weights


def load_model(request: Request) -> Any:
    """Return the library's own model, on the device.

    Nothing touches the device until the weights are known to fit the model and every NEFF is in hand.
    """
    try:
        with stage("importing", "CPU"):
            from neuron_loader.backends.tnx.blueprint import plan_model
            from neuron_loader.backends.tnx.upload import match, upload
    except (ImportError, OSError) as error:
        raise ToolchainError(
            f"transformers-neuronx cannot be imported: {error}", "Run `neuron-prep doctor`."
        ) from error

    defaults = GenerationDefaults.read(request.folder.path, request.folder.config["vocab_size"])
    with stage("tracing", "CPU"):
        model = plan_model(request.folder.config, request.settings)
    fetch_weights(request.folder, (), request.progress)  # none, but a mirror drops any that it has with damage
    binding = match(model, request.folder)
    kernels = graphs_of(model)
    fetch_own_set(request)
    with gathered([graph for graph, _ in kernels], request) as neffs:
        for graph, kernel in kernels:
            kernel.neff_bytes = neffs[graph.file_name].path.read_bytes()
        if can_add_sets(request.folder):
            publish_set(neffs, request)
    with stage("loading", "network" if request.folder.origin else "device", threads=1):
        upload(model, binding, request.progress, pace := Pace())
        model.setup()
    if pace.nbytes:
        note(request.progress, pace.describe(request.folder.name, "device"))
    patch_model(model, defaults)
    if request.settings.vllm:
        model.sample = _explaining(model.sample, request)
    return model


def _explaining(sample: Callable[..., Any], request: Request) -> Callable[..., Any]:
    """Return `sample`, with a clear error for graphs that only vLLM can drive. The library's gives no hint."""

    @wraps(sample)
    def explained(*arguments: Any, **keywords: Any) -> Any:
        try:
            return sample(*arguments, **keywords)
        except Exception as error:
            raise InputError(
                f"sample failed ({error!r}). These graphs are for vLLM {request.settings.vllm}, which takes one step "
                "at a time with model(input_ids, cache_ids, seq_ids).",
                f"To sample, use neuron_loader.load({request.folder.name!r}, for_vllm='none', max_num_seqs=1), "
                "which compiles other graphs for the same weights.",
            ) from error

    return explained
