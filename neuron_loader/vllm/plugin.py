"""The `vllm.general_plugins` entry point.

vLLM runs it on every platform and in every process. So it does no work itself: it waits for vLLM to import one of the
modules below, and patches that. A patch that fails costs one line of the log, and never the import. Refusals come
later, from inside `load_weights`.
"""

import copy
import functools
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

from neuron_loader.host.packages import has_module
from neuron_loader.host.vllm_eras import LOADERS, Loader
from neuron_loader.vllm.log import STOCK_LOAD, logger

OFF_SWITCH = "NEURON_LOADER_DISABLE"


def register() -> None:
    if not is_switched_off():
        _watch_imports()


def is_switched_off() -> bool:
    return os.environ.get(OFF_SWITCH, "") not in ("", "0")


@functools.cache
def _watch_imports() -> None:
    for loader in LOADERS:
        _once_imported(loader.module, functools.partial(_take_over, loader), STOCK_LOAD)
    _once_imported("vllm.executor.neuron_executor", _match_block_size_to_length, "Its block size stays as it is.")
    _once_imported("vllm.worker.neuronx_distributed_model_runner", _let_text_prompts_through, "It runs as it is.")
    _once_imported("vllm.config", _allow_padded_heads, "The tensor-parallel degree must divide the attention heads.")
    _once_imported("vllm.engine.arg_utils", _open_folders_in_s3, "Start a folder in S3 with `neuron-prep serve`.")
    _once_imported("vllm.model_executor.model_loader", _add_load_format, "There is no --load-format neuron_loader.")


def _once_imported(name: str, patch: Callable[[ModuleType], None], otherwise: str) -> None:
    def patch_or_warn(module: ModuleType) -> None:
        try:
            patch(module)
        except Exception as error:
            logger.warning("neuron-loader: cannot patch %s: %r. %s", name, error, otherwise)

    wrapt.register_post_import_hook(patch_or_warn, name)


def _take_over(loader: Loader, module: ModuleType) -> None:
    from neuron_loader.vllm import takeover

    takeover.install(module, loader)


def _match_block_size_to_length(module: ModuleType) -> None:
    """The back end asserts that a sequence has one block, yet before 0.6 no flag can make a block that large."""
    start = module.NeuronExecutor._init_executor

    @functools.wraps(start)
    def start_with_one_block_each(executor: Any) -> None:
        # The scheduler, which is made after the executor, reads this same object.
        executor.cache_config.block_size = executor.model_config.max_model_len
        start(executor)

    module.NeuronExecutor._init_executor = start_with_one_block_each


def _let_text_prompts_through(module: ModuleType) -> None:
    """0.10.1 takes an empty set of images for a full one, so its NxD Inference runner dies on the first prompt."""
    runner = module.NeuronxDistributedModelRunner
    if process := vars(runner).get("process_multi_modal_data_neuron"):
        runner.process_multi_modal_data_neuron = lambda self, images: process(self, images) if list(images) else images


def _allow_padded_heads(module: ModuleType) -> None:
    """vLLM refuses a degree that does not divide the heads, which holds for its own layers. Neuron pads them."""
    if not _has_neuron_library():
        return
    verify = module.ModelConfig.verify_with_parallel_config

    @functools.wraps(verify)
    def verify_as_one_rank(model_config: Any, parallel_config: Any) -> None:
        if _is_in_tree_neuron():  # vllm-neuron lifts the rule itself
            parallel_config = copy.copy(parallel_config)
            parallel_config.tensor_parallel_size = 1
        verify(model_config, parallel_config)

    module.ModelConfig.verify_with_parallel_config = verify_as_one_rank


def _open_folders_in_s3(module: ModuleType) -> None:
    """Which of these first looks at the model depends on the release, and on when it registered its plugins."""

    def with_mirror(method: Callable[..., Any], arguments: Any, args: Any, kwargs: Any) -> Any:
        if isinstance(arguments.model, str) and (arguments.model.startswith("s3://") or "/weights/" in arguments.model):
            from neuron_loader.vllm.remote_models import point_at_mirror

            point_at_mirror(arguments)
        return method(*args, **kwargs)

    for name in ("__post_init__", "create_engine_config", "create_model_config") if _has_neuron_library() else ():
        if hasattr(module.EngineArgs, name):
            wrapt.wrap_function_wrapper(module.EngineArgs, name, with_mirror)


def _has_neuron_library() -> bool:
    return any(has_module(loader.library.replace("-", "_")) for loader in LOADERS)


def _is_in_tree_neuron() -> bool:
    platform = getattr(sys.modules.get("vllm.platforms"), "current_platform", None)
    is_neuron = getattr(platform, "is_neuron", None) or getattr(sys.modules.get("vllm.utils"), "is_neuron", None)
    return bool(is_neuron and is_neuron())


def _add_load_format(module: ModuleType) -> None:
    if hasattr(module, "register_model_loader"):
        from neuron_loader.vllm import load_format

        module.register_model_loader(load_format.NAME)(load_format.loader_class())
