"""Refuses to start a server whose model would not be the one that the user asked for.

The launcher and the plugin both ask these questions, so that plain `vllm serve` gets the same answers.
"""

import math
from collections.abc import Mapping
from typing import Any

from neuron_loader.backends import BACKENDS
from neuron_loader.backends.nxdi.options import PARTS_OF_A_PAGED_SEQUENCE
from neuron_loader.checkpoint import open_checkpoint
from neuron_loader.checkpoint.names import is_multimodal
from neuron_loader.errors import InputError, MiscomputedError, NeuronLoaderError, UnworkableError
from neuron_loader.io.schemes import is_url
from neuron_loader.store.formats.manifest import is_prepared
from neuron_loader.vllm.plugin import OFF_SWITCH, STOCK_LOAD
from neuron_loader.vllm.plugin_options import lost_on_stock


def refuse_remote_code(model: str, config: Mapping[str, Any]) -> None:
    """Refuse --trust-remote-code for a model that has code of its own, since that code is never run on Neuron."""
    auto_map = config.get("auto_map")
    if isinstance(auto_map, Mapping) and (code := auto_map.get("AutoModelForCausalLM") or auto_map.get("AutoModel")):
        raise InputError(
            f"--trust-remote-code asks for the code of {model}, {code}, and Neuron would run the library's own "
            f"{config.get('model_type')} model instead.",
            "If that is the same model, as it is for Phi-3, give the same command without --trust-remote-code.",
        )


def refuse_images(model: str, config: Any) -> None:
    """Refuse a model that vLLM, having read this `config`, would give images to. Our graphs would ignore them."""
    if getattr(config, "vision_config", None) and is_multimodal(config.to_dict()):
        raise UnworkableError(
            f"vLLM takes {model} for a model that reads images, and we serve its text model alone.",
            "Start it with `neuron-prep serve`, which shows vLLM only that.",
        )


def cache_blocks(max_model_len: int, block_size: int, max_num_seqs: int) -> int:
    """Return how many blocks a paged KV cache on the device has. Left alone, vLLM would hand out more."""
    if max_model_len % block_size or max_model_len < PARTS_OF_A_PAGED_SEQUENCE:
        usable = max(max_model_len // block_size, math.ceil(PARTS_OF_A_PAGED_SEQUENCE / block_size)) * block_size
        raise InputError(
            f"With prefix caching, --block-size {block_size} must divide --max-model-len {max_model_len}, which must "
            f"be at least {PARTS_OF_A_PAGED_SEQUENCE}.",
            f"Give --max-model-len {usable}.",
        )
    return max_model_len // block_size * max_num_seqs


def leave_to_stock(
    model: str, layout: str, error: Exception, options: Mapping[str, Any], *, has_graphs: bool = False
) -> str:
    """Return the warning with which vLLM's own loader gets a model that we failed on. Raise if it must not get it.

    If vLLM `has_graphs` to load as they are, it needs nothing of the model but its config.
    """
    only_we_can_read = (is_prepared(model) and not has_graphs) or is_url(model)
    if isinstance(error, UnworkableError) or only_we_can_read or lost_on_stock(options):
        raise error
    cause = error.message if isinstance(error, NeuronLoaderError) else f"{error!r}."
    if isinstance(error, MiscomputedError):
        raise wrong_on_stock(cause, error.remedy) from error
    if fault := _stock_fault(model, layout):
        raise wrong_on_stock(cause if fault in cause else f"{cause} Besides, {fault}.", None) from error
    return " ".join(f"Cannot take over loading {model}. {cause} {STOCK_LOAD}".split())


def wrong_on_stock(cause: str, remedy: str | None) -> MiscomputedError:
    """Return the error for a model that vLLM's own loader would start, and answer wrongly from."""
    way_out = f"To start vLLM's own loader regardless, run `vllm serve` with {OFF_SWITCH}=1."
    return MiscomputedError(f"{cause} vLLM's own loader would give wrong answers.", f"{remedy or ''} {way_out}".strip())


def _stock_fault(model: str, layout: str) -> str | None:
    """Return what the library would get wrong in this checkpoint, whatever else it was that stopped us."""
    backend = BACKENDS[layout]
    try:
        checkpoint = open_checkpoint(model, estimating=True)
        if checkpoint.architecture.family not in backend.families:
            return None
        if checkpoint.recipe:
            return f"{backend.library} would take its quantised or adapted tensors as they are stored"
        return backend.unsupported_reason(checkpoint.config) or backend.vllm.stock_fault(checkpoint.config, "bf16")
    except MiscomputedError as error:
        return error.message.removesuffix(".")
    except (NeuronLoaderError, OSError):  # we cannot tell, and the library may know the model
        return None
