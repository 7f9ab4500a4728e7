"""The `vllm.general_plugins` entry point.

vLLM runs it on every platform and in every process. So it does no work itself: it waits for vLLM to import one of the
modules in `_PATCHES`, and patches that. A patch that fails costs one line of the log, and never the import. Refusals
come later, while the model loads.
"""

import functools
import logging
import os
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

import wrapt

from neuron_loader.events import Event, Meter, Progress
from neuron_loader.host.packages import has_module
from neuron_loader.host.vllm_eras import LOADERS

OFF_SWITCH = "NEURON_LOADER_DISABLE"
STOCK_LOAD = "vLLM's own loader will run, and may run out of memory."

# Under vLLM's own logger, to share its handler, format and level.
logger = logging.getLogger("vllm.neuron_loader")

_UNCHECKED = "Some requests may be answered wrongly."
# The modules of vLLM, the function here that patches each, and what follows if that fails.
_PATCHES = (
    (["vllm.engine.arg_utils"], "startup:watch_engine_arguments", "Start a folder in S3 with `neuron-prep serve`."),
    (["vllm.config"], "startup:allow_padded_heads", "The tensor-parallel degree must divide the attention heads."),
    (["vllm.executor.neuron_executor"], "startup:match_block_size_to_length", "Its block size stays as it is."),
    (["vllm.platforms.neuron", "vllm_neuron.platform"], "startup:count_cache_blocks", "Do not use prefix caching."),
    (["optimum.neuron.vllm.platform"], "startup:fit_all_prompts_in_a_step", _UNCHECKED),
    (["vllm.worker.neuron_worker", "vllm_neuron.worker.neuron_worker"], "startup:watch_loading", _UNCHECKED),
    (["optimum.neuron.vllm.worker"], "startup:watch_loading", _UNCHECKED),
    (["vllm.worker.neuronx_distributed_model_runner"], "engine_v0:let_text_prompts_through", "It runs as it is."),
    (["vllm.core.scheduler"], "engine_v0:validate_requests", _UNCHECKED),
    (["vllm.v1.engine.processor", "vllm.v1.engine.input_processor"], "engine_v1:validate_requests", _UNCHECKED),
    (["vllm.entrypoints.openai.serving_completion"], "startup:validate_token_prompts", _UNCHECKED),
    (
        [f"vllm.entrypoints.openai.{name}protocol" for name in ("", "completion.", "chat_completion.")],
        "startup:validate_http_requests",
        _UNCHECKED,
    ),
)


def register() -> None:
    """Arrange for vLLM's modules to be patched as they are imported, unless the plugin is switched off."""
    if not is_switched_off():
        _watch_imports()


def is_switched_off() -> bool:
    """Return whether the user has asked for unmodified vLLM."""
    return os.environ.get(OFF_SWITCH, "") not in ("", "0")


def log_progress() -> Progress:
    """Return a progress callback that writes lines of vLLM's log."""
    meter = Meter()

    def log(event: Event) -> None:
        if event.kind != "progress":
            level = logging.WARNING if event.kind == "warning" else logging.INFO
            logger.log(level, "neuron-loader: %s", event.message)
        elif meter.due(event):
            logger.info("neuron-loader: %s: %s", event.message, meter.describe(event))

    return log


@functools.cache
def _watch_imports() -> None:
    _once_imported("vllm.model_executor.model_loader", "load_format:add", "There is no --load-format neuron_loader.")
    for loader in LOADERS:
        _once_imported(loader.module, "takeover:install", STOCK_LOAD, loader)
    if any(has_module(loader.library.replace("-", "_")) for loader in LOADERS) or has_module("optimum.neuron"):
        for modules, patch, otherwise in _PATCHES:
            for module in modules:
                _once_imported(module, patch, otherwise)


def _once_imported(name: str, patch: str, otherwise: str, *arguments: Any) -> None:
    def patch_or_warn(module: ModuleType) -> None:
        try:
            resolve_name(f"{__package__}.{patch}")(module, *arguments)
        except Exception as error:
            logger.warning("neuron-loader: cannot patch %s: %r. %s", name, error, otherwise)

    wrapt.register_post_import_hook(patch_or_warn, name)
