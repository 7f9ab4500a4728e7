"""Turns the arguments of vLLM's `load_weights` into our options, losing nothing: what has no equal is refused."""

import enum
from collections.abc import Mapping
from typing import Any

from neuron_loader.errors import UnsupportedError
from neuron_loader.request.vllm_presets import neuron_config_for
from neuron_loader.settings import Options, Settings

DTYPES = {"bfloat16": "bf16", "float16": "f16", "float32": "f32"}

_NXDI_QUANTIZATION = {"quantization_type": "per_channel_symmetric", "quantization_dtype": "int8"}


def tnx_options(version: str, arguments: Mapping[str, Any]) -> Options:
    """From the keywords that vLLM would pass to transformers-neuronx's `from_pretrained`."""
    rest = dict(arguments)
    config = rest.pop("neuron_config")
    # Stated even at the library's default, or an override back to that default would lose to the preset.
    preset_keys = tuple(neuron_config_for(version, Settings("tnx", tp=1, dtype="bf16"), {}))
    options = Options(
        for_vllm=version,
        layout="tnx",
        tp=rest.pop("tp_degree"),
        dtype=rest.pop("amp"),
        quantize=_tnx_quantization(config.quant, arguments["amp"]),
        neuron_config=_tnx_keywords(config, always=preset_keys),
        max_num_seqs=rest.pop("batch_size"),
        max_model_len=max(arguments["n_positions"]),
        prompt_buckets=tuple(rest.pop("context_length_estimate")),
        token_buckets=tuple(rest.pop("n_positions")),
    )
    if rest:
        raise UnsupportedError(f"This vLLM passes {', '.join(rest)} to transformers-neuronx, which we cannot pass on.")
    return options


def nxdi_options(version: str, arguments: Mapping[str, Any]) -> Options:
    """From the dict that vLLM would pass to NxD Inference's NeuronConfig. The user's overrides are already in it."""
    config = dict(arguments["neuron_config"])
    for key in ("lora_config", "lora_serving_config"):
        if config.pop(key, None) is not None:
            raise UnsupportedError("LoRA adapters are not supported.")
    if arguments.get("speculative_config") is not None:
        raise UnsupportedError("Speculative decoding is not supported.")

    sampling = config.get("on_device_sampling_config")
    if sampling is not None and not isinstance(sampling, Mapping):
        config["on_device_sampling_config"] = _keywords(sampling, always=("dynamic", "deterministic"))
    dtype = str(config.pop("torch_dtype")).removeprefix("torch.")
    return Options(
        for_vllm=version,
        layout="nxdi",
        tp=config.pop("tp_degree"),
        dtype=DTYPES.get(dtype, dtype),
        quantize=_pop_nxdi_quantization(config),
        neuron_config={key: _as_json(key, value) for key, value in config.items()},
        max_num_seqs=config["batch_size"],
        max_model_len=config["seq_len"],
    )


def _tnx_keywords(config: Any, always: tuple[str, ...]) -> dict[str, Any]:
    """The keywords that would build this NeuronConfig again."""
    derived = ("quant", "lhs_aligned", "padding_side") if config.continuous_batching else ("quant", "lhs_aligned")
    nested = ("continuous_batching", "on_device_generation", "kv_cache_quant")
    keywords = _keywords(config, always=always, skip=(*derived, *nested))
    for key in nested:
        value = getattr(config, key, None)
        if isinstance(value, Mapping):
            raise UnsupportedError(f"This vLLM hands the override {key} to transformers-neuronx as a bare dict.")
        if value is None:
            keywords |= {key: None} if key in always else {}
        elif key == "continuous_batching":
            count = {"batch_size_for_shared_caches": value.batch_size_for_shared_caches}
            keywords[key] = count | _keywords(value, default=type(value)(**count))
        else:
            keywords[key] = _keywords(value)
    return keywords


def _tnx_quantization(quant: Any, amp: str) -> str | None:
    if quant is None:
        return None
    if isinstance(quant, Mapping):
        raise UnsupportedError("This vLLM hands the override quant to transformers-neuronx as a bare dict.")
    if others := _keywords(quant, default=type(quant)(quant_dtype=quant.quant_dtype, dequant_dtype=amp)):
        raise UnsupportedError(f"Quantising with {others} is not supported.")
    return str(quant.quant_dtype)


def _pop_nxdi_quantization(config: dict[str, Any]) -> str | None:
    config.pop("quantized_checkpoints_path", None)  # where the stock path would keep its own quantised copy
    asked = {
        "quantization_type": config.pop("quantization_type", "per_tensor_symmetric"),
        "quantization_dtype": config.pop("quantization_dtype", "int8"),
    }
    if not config.pop("quantized", False):
        return None
    if asked != _NXDI_QUANTIZATION:
        raise UnsupportedError(f"Quantising with {asked} is not supported, only with {_NXDI_QUANTIZATION}.")
    return "s8"


def _keywords(
    config: Any, *, default: Any = None, always: tuple[str, ...] = (), skip: tuple[str, ...] = ()
) -> dict[str, Any]:
    """The attributes in which a library's config object differs from a default one."""
    usual = vars(default or type(config)())
    values = {key: _as_json(key, value) for key, value in vars(config).items() if key not in skip}
    return {key: value for key, value in values.items() if key in always or value != _as_json(key, usual.get(key))}


def _as_json(key: str, value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, Mapping):
        return {name: _as_json(key, item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(key, item) for item in value]
    if value is None or isinstance(value, str | int | float):
        return value
    raise UnsupportedError(f"The Neuron option {key} holds a {type(value).__name__}, which is not supported.")
