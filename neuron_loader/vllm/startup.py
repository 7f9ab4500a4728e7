"""Patches the way that vLLM starts: its arguments, its config, and the steps around loading the model."""

import copy
import sys
from collections.abc import Callable
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import wrapt

from neuron_loader.backends.vllm_adapter import Capabilities
from neuron_loader.errors import NeuronLoaderError
from neuron_loader.io.schemes import is_url
from neuron_loader.vllm import engine_v0, engine_v1, plugin_options, refusals, takeover, validation
from neuron_loader.vllm.plugin import log_progress, logger
from neuron_loader.vllm.plugin_options import CONFIG_OVERRIDES

_OVERRIDES_ATTRIBUTE = "neuron_loader_overrides"
_configs: list[Any] = []
"""The engine configs that this process has made. An HTTP server's is the last."""


def watch_engine_arguments(module: ModuleType) -> None:
    """Let vLLM open a prepared folder in S3, and attach to its config what our other patches need."""

    def with_mirror(method: Callable[..., Any], arguments: Any, args: Any, kwargs: Any) -> Any:
        if isinstance(arguments.model, str) and (is_url(arguments.model) or "/weights/" in arguments.model):
            _point_at_mirror(arguments)
        return method(*args, **kwargs)

    def annotate_config(method: Callable[..., Any], arguments: Any, args: Any, kwargs: Any) -> Any:
        given = {name: getattr(arguments, name, None) for name in CONFIG_OVERRIDES}
        # A function is refused when the model loads, and might not survive being sent to another process.
        overrides = {name: "a function" if callable(value) else copy.deepcopy(value) for name, value in given.items()}
        config = method(*args, **kwargs)
        setattr(config.scheduler_config, _OVERRIDES_ATTRIBUTE, overrides)
        validation.open_channel(config.scheduler_config)
        _configs.append(config)
        return config

    # Which of these first looks at the model depends on the release, and on when it registered its plugins.
    for name in ("__post_init__", "create_engine_config", "create_model_config"):
        if hasattr(module.EngineArgs, name):
            wrapt.wrap_function_wrapper(module.EngineArgs, name, with_mirror)
    wrapt.wrap_function_wrapper(module.EngineArgs, "create_engine_config", annotate_config)


def _point_at_mirror(arguments: Any) -> None:
    """Give vLLM the mirror of a remote folder. If we cannot look, vLLM may have a way of its own to read the model."""
    given = arguments.model
    try:
        arguments.model = takeover.local_model(given, log_progress())
    except NeuronLoaderError as error:
        logger.warning("neuron-loader: leaving %s to vLLM. %s", given, error)
    if arguments.model != given:
        arguments.served_model_name = getattr(arguments, "served_model_name", None) or given
        if arguments.tokenizer == given:
            arguments.tokenizer = arguments.model


def allow_padded_heads(module: ModuleType) -> None:
    """Lift vLLM's rule that the tensor-parallel degree divide the attention heads, since Neuron pads them."""

    def verify_as_one_rank(method: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> None:
        parallel_config = args[0] if args else kwargs["parallel_config"]
        if _is_in_tree_neuron():  # vllm-neuron lifts the rule itself
            parallel_config = copy.copy(parallel_config)
            parallel_config.tensor_parallel_size = 1
        method(parallel_config)

    wrapt.wrap_function_wrapper(module.ModelConfig, "verify_with_parallel_config", verify_as_one_rank)


def match_block_size_to_length(module: ModuleType) -> None:
    """Give each sequence the one block that the back end counts on. Before 0.6 no flag can make a block that large."""

    def with_one_block_each(method: Callable[..., Any], executor: Any, args: Any, kwargs: Any) -> None:
        # The scheduler, which is made after the executor, reads this same object.
        executor.cache_config.block_size = executor.model_config.max_model_len
        executor.cache_config.enable_prefix_caching = False  # equal prompts would share a slot of the KV cache
        method(*args, **kwargs)

    wrapt.wrap_function_wrapper(module.NeuronExecutor, "_init_executor", with_one_block_each)


def count_cache_blocks(module: ModuleType) -> None:
    """Keep vLLM from handing out blocks of a paged KV cache that the device does not have."""
    is_in_tree = module.__name__.startswith("vllm.")

    def with_block_count(method: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> None:
        method(*args, **kwargs)
        config = args[0] if args else kwargs["vllm_config"]
        cache = config.cache_config
        if not (config.model_config and cache and cache.enable_prefix_caching):
            return
        length = config.model_config.max_model_len
        if is_in_tree and cache.block_size == length:  # not paged
            return
        blocks = refusals.cache_blocks(length, cache.block_size, config.scheduler_config.max_num_seqs)
        if cache.num_gpu_blocks_override is None:
            overrides = (getattr(config, "additional_config", None) or {}).get("override_neuron_config") or {}
            cache.num_gpu_blocks_override = overrides.get("pa_num_blocks", blocks)
            method(*args, **kwargs)  # vllm-neuron adds a block of its own to that number

    if hasattr(module.NeuronPlatform, "check_and_update_config"):
        wrapt.wrap_function_wrapper(module.NeuronPlatform, "check_and_update_config", with_block_count)


def fit_all_prompts_in_a_step(module: ModuleType) -> None:
    """Make a step under optimum-neuron long enough for a whole batch of prompts.

    Its runner cannot cut a prompt into chunks, and it overwrites the KV cache of a sequence that a step leaves out.
    """

    def with_long_steps(method: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> None:
        method(*args, **kwargs)
        config = args[0] if args else kwargs["vllm_config"]
        if config.model_config:
            scheduler = config.scheduler_config
            scheduler.max_num_batched_tokens = config.model_config.max_model_len * scheduler.max_num_seqs

    wrapt.wrap_function_wrapper(module.OptimumNeuronPlatform, "check_and_update_config", with_long_steps)


def watch_loading(module: ModuleType) -> None:
    """Check vLLM's settings before its worker loads the model, and correct its model runner afterwards."""

    def load_model(method: Callable[..., Any], worker: Any, args: Any, kwargs: Any) -> Any:
        runner = worker.model_runner
        config = runner.model_config
        # Releases that load plugins too late for us to see their arguments keep the overrides in the config.
        overrides = {name: getattr(config, name, None) for name in CONFIG_OVERRIDES}
        options = plugin_options.overrides_in(getattr(runner.scheduler_config, _OVERRIDES_ATTRIBUTE, overrides))
        if config.trust_remote_code:
            refusals.refuse_remote_code(config.model, config.hf_config.to_dict())
        with takeover.serving_with_tokenizer(config.tokenizer), plugin_options.adding(options):
            result = method(*args, **kwargs)
        if loaded := takeover.how_loaded(runner.model):
            _correct_runner(runner, loaded)
        return result

    worker_class = getattr(module, "OptimumNeuronWorker", None) or module.NeuronWorker
    wrapt.wrap_function_wrapper(worker_class, "load_model", load_model)


def _correct_runner(runner: Any, loaded: takeover.Loaded) -> None:
    config, graphs = runner.model_config, loaded.adapter.capabilities(runner.model.model)
    # Only our own loader has the cure for a prompt of one token.
    limits = validation.Limits(config.get_vocab_size(), config.max_model_len, graphs, 2 if loaded.is_stock else 1)
    if not loaded.loader.platform:
        limits = limits._replace(has_grammars=find_spec("vllm.model_executor.guided_decoding") is not None)
        engine_v0.correct_runner(runner, limits, loaded.adapter)
    elif loaded.loader.add_on:
        engine_v1.correct_vllm_neuron(runner, limits)
    else:
        engine_v1.correct_optimum(runner, limits)
    validation.publish(runner.scheduler_config, limits)
    if graphs.device_top_k is None:
        logger.info("neuron-loader: Sampling on the host.")
    else:
        logger.warning("neuron-loader: Sampling on the device. %s", validation.device_advice(limits))


def validate_http_requests(module: ModuleType) -> None:
    """Check a request as it is parsed, so that even a client that streams gets its refusal as an HTTP 400."""

    def to_sampling_params(method: Callable[..., Any], request: Any, args: Any, kwargs: Any) -> Any:
        if not (limits := _server_limits()):
            return method(*args, **kwargs)
        _hold_to_the_chosen_tool(request)
        params = method(*args, **kwargs)
        validation.check_http_request(request, params, limits)
        return params

    for name in ("CompletionRequest", "ChatCompletionRequest"):
        if hasattr(module, name):
            wrapt.wrap_function_wrapper(getattr(module, name), "to_sampling_params", to_sampling_params)


def _hold_to_the_chosen_tool(request: Any) -> None:
    """Give a request that forces a tool call the grammar of that call.

    From 0.13, vLLM does so only under --tool-call-parser, and otherwise returns free text as the call's arguments.
    """
    parsers = sys.modules.get("vllm.tool_parsers")
    if parsers and getattr(request, "tools", None) and request.structured_outputs is None:
        parsers.ToolParser(None).adjust_request(request)


def validate_token_prompts(module: ModuleType) -> None:
    """Check a prompt's token ids before vLLM decodes them, which in older releases fails with an HTTP 500."""

    async def create_completion(method: Callable[..., Any], server: Any, args: Any, kwargs: Any) -> Any:
        try:
            if limits := _server_limits():
                validation.check_token_prompts((args[0] if args else kwargs["request"]).prompt, limits)
        except ValueError as error:
            return server.create_error_response(str(error))
        return await method(*args, **kwargs)

    wrapt.wrap_function_wrapper(module.OpenAIServingCompletion, "create_completion", create_completion)


def _server_limits() -> validation.Limits | None:
    """Return the limits of this process's HTTP server, or None if it serves no model that we answer for."""
    if not _configs:
        return None
    if limits := validation.published(_configs[-1].scheduler_config):
        return limits
    # Before 0.8 an engine in another process makes a config of its own, so here we know only what always holds.
    config = _configs[-1].model_config
    limits = validation.Limits(config.get_vocab_size(), config.max_model_len, Capabilities(config.max_model_len))
    return limits if _is_in_tree_neuron() else None


def _is_in_tree_neuron() -> bool:
    platform = getattr(sys.modules.get("vllm.platforms"), "current_platform", None)
    is_neuron = getattr(platform, "is_neuron", None) or getattr(sys.modules.get("vllm.utils"), "is_neuron", None)
    return bool(is_neuron and is_neuron())
