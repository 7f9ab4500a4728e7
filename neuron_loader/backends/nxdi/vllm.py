"""Translates between vLLM and NxD Inference."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from neuron_loader.backends.nxdi import eight_bits, kernels, speculation
from neuron_loader.backends.nxdi.families import has_no_class
from neuron_loader.backends.nxdi.options import KEYWORDS, LIBRARY
from neuron_loader.backends.refusals import suggestion
from neuron_loader.backends.vllm_adapter import Capabilities, VllmAdapter, as_json, keywords_of
from neuron_loader.errors import InputError, UnsupportedError
from neuron_loader.families.config import Architecture, rope_kind
from neuron_loader.host.packages import source_of
from neuron_loader.host.vllm_eras import Trait
from neuron_loader.options.settings import Settings

# vLLM reads these among the overrides, for features that we leave to it.
_FOR_VLLM_ITSELF = """
    draft_overrides lora_ckpt_json lora_modules lora_serving_config target_modules text_neuron_config
    vision_neuron_config
""".split()  # noqa: SIM905
_DECIDING_WEIGHTS = (
    *("fused_qkv", "vocab_parallel", "cast_type", *kernels.KEYWORDS, speculation.LENGTH),
    *("quantized", "quantization_type", "quantization_dtype", "modules_to_not_convert", eight_bits.MLP_KERNEL),
)
_METHODS = (None, "draft_model", "eagle")
_CONFIG_MODULE = "neuronx_distributed_inference.models.config"


class NxdiVllmAdapter(VllmAdapter):
    """Covers vllm-neuron, and the back end that vLLM 0.9 to 0.10.1 and AWS's builds have built in."""

    known_releases = ((0, 8), (0, 9))
    sampling_keyword = "on_device_sampling_config"
    artifacts_variable = "NEURON_COMPILED_ARTIFACTS"
    scheduler_keywords = ("is_block_kv_layout", "is_prefix_caching", "pa_block_size", "pa_num_blocks")

    def preset(self, traits: Trait, settings: Settings) -> dict[str, Any]:
        config = {
            "batch_size": settings.max_num_seqs,
            "ctx_batch_size": 1,
            "seq_len": settings.max_model_len,
            "max_context_length": settings.max_model_len,
            "enable_bucketing": True,
            "padding_side": "right",
            "is_continuous_batching": Trait.ALWAYS_BATCHES in traits or settings.max_num_seqs > 1,
        }
        if Trait.SPLITS_SEQUENCES in traits:
            config["sequence_parallel_enabled"] = True
        if Trait.COUNTS_BLOCKS in traits:  # with prefix caching off, each sequence has one block of its full length
            config["is_block_kv_layout"] = False
            config |= {"pa_block_size": settings.max_model_len, "pa_num_blocks": settings.max_num_seqs}
        if Trait.CACHES_PREFIXES in traits:
            config["is_prefix_caching"] = False
        return config

    def sampling_preset(self, traits: Trait, settings: Settings, sampling: str | None) -> dict[str, Any]:
        if sampling != "device":
            return {self.sampling_keyword: None}
        top_k = {"global_topk": 64} if Trait.TOP_64 in traits else {}
        return {self.sampling_keyword: {"dynamic": True, "deterministic": False, **top_k}}

    def translate(self, traits: Trait, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Read the dict that vLLM would pass to NeuronConfig, which has the user's overrides in it already."""
        self.refuse_misspelt(arguments.get("override_neuron_config") or ())
        config = dict(arguments["neuron_config"])
        if config.pop("lora_config", None) or config.pop("lora_serving_config", None):
            raise UnsupportedError("Serving LoRA adapters beside their base model is not supported.")
        if draft := _draft_in(arguments):
            config.pop(speculation.EAGLE, None)  # the draft's tensors decide that: see `draft_flags`

        sampling = config.get("on_device_sampling_config")
        if sampling is not None and not isinstance(sampling, Mapping):
            config["on_device_sampling_config"] = keywords_of(sampling, always=("dynamic", "deterministic"))
        if "is_block_kv_layout" in config:  # None, where vLLM's switch for prefix caching was not thrown either way
            config["is_block_kv_layout"] = config["is_block_kv_layout"] or False
        return {
            "draft": draft,
            "tp": config.pop("tp_degree"),
            "dtype": str(config.pop("torch_dtype")).removeprefix("torch."),
            "quantize": _pop_quantization(config),
            "neuron_config": {key: as_json(key, value) for key, value in config.items()},
            "max_num_seqs": config["batch_size"],
            "max_model_len": config["seq_len"],
        }

    def sampling_override(self, arguments: Mapping[str, Any]) -> str | None:
        overrides = arguments.get("override_neuron_config") or {}
        if self.sampling_keyword not in overrides:
            return None
        return "device" if overrides[self.sampling_keyword] else "host"

    def check_keywords(self, traits: Trait, theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> None:
        """Refuse a paged KV cache other than the one in which vLLM hands out blocks."""
        is_paged = theirs.get("is_block_kv_layout") or ours.get("is_block_kv_layout")
        for name in self.scheduler_keywords:
            if is_paged and name in ours and ours[name] != theirs.get(name, ours[name]):
                raise InputError(
                    f"--neuron-config has {name} = {ours[name]}, but vLLM will schedule for {theirs[name]}.",
                    "Leave it out. Give vLLM --enable-prefix-caching, --block-size or --num-gpu-blocks-override.",
                )

    def stock_fault(self, config: Mapping[str, Any], dtype: str) -> str | None:
        model = Architecture.of(config)
        if has_no_class(config):
            return f"{LIBRARY} has no class that computes this {model.family} model{_with_rope(config)}"
        if model.sliding_window or (model.family == "llama" and config.get("sliding_window")):
            return f"{LIBRARY} gets its sliding_window wrong"
        return None

    def make_stock_sample_on_host(self, arguments: Mapping[str, Any], vocab_size: int) -> None:
        config = arguments["neuron_config"]
        # On the host the library would mask the last tokens of a padded vocabulary, and a draft needs the device.
        if vocab_size % config["tp_degree"] == 0 and not config.get(speculation.FUSED):
            config[self.sampling_keyword] = None

    def capabilities(self, model: Any) -> Capabilities:
        config = model.config.neuron_config
        longest = config.max_context_length
        if config.enable_bucketing and config.context_encoding_buckets:
            longest = min(longest, max(config.context_encoding_buckets))
        if not (sampler := config.on_device_sampling_config):
            return Capabilities(longest)
        takes_settings = sampler.dynamic and not sampler.deterministic and sampler.global_topk > 0
        if not config.enable_fused_speculation:
            return Capabilities(longest, device_top_k=sampler.global_topk if takes_settings else 1)
        # With any other draft, the target keeps a drafted token only if it is its own likeliest.
        takes_settings = takes_settings and config.enable_eagle_speculation and sampler.do_sample
        return Capabilities(longest, config.speculation_length, sampler.global_topk if takes_settings else 1)

    def implied_options(self, flags: Mapping[str, Any], environ: Mapping[str, str]) -> dict[str, Any]:
        match flags.get("speculative_config"):
            case {"model": str(draft), "num_speculative_tokens": length, **rest} if rest.get("method") in _METHODS:
                return {"draft": draft, "neuron_config": {speculation.LENGTH: length}}
        return {}

    def weight_keywords(self, own_keywords: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in own_keywords.items() if name in _DECIDING_WEIGHTS}

    def draft_flags(self, settings: Settings, draft: str) -> dict[str, str]:
        """Name EAGLE, the one method that vLLM 0.11 admits. It only counts tokens, so any fused draft serves."""
        length = settings.neuron_config[speculation.LENGTH]
        return {
            "--speculative-config": json.dumps({"method": "eagle", "model": draft, "num_speculative_tokens": length})
        }

    def refuse_misspelt(self, overrides: Iterable[str]) -> None:
        """Refuse a keyword that the installed library never names. One that only we do not know may be valid."""
        named = {*KEYWORDS, *_FOR_VLLM_ITSELF, *re.findall(r"\w+", source_of(_CONFIG_MODULE))}
        if name := next((keyword for keyword in overrides if keyword not in named), None):
            raise InputError(f"override_neuron_config: {LIBRARY} has no option {name}.", suggestion(name, KEYWORDS))

    def hand_over(self, holder: Any, model: Any) -> None:
        super().hand_over(holder, model)
        if hasattr(holder, "config"):  # vllm-neuron keeps none
            holder.config.neuron_config = model.config.neuron_config


def _with_rope(config: Mapping[str, Any]) -> str:
    return f", with its {kind} rope_scaling" if (kind := rope_kind(config)) else ""


def _draft_in(arguments: Mapping[str, Any]) -> str | None:
    """Return the draft's name. vllm-neuron passes vLLM's own settings, and the loaders before it only a name."""
    if (speculative := arguments.get("speculative_config")) is None:
        return arguments.get("draft_model_name_or_path")
    if speculative.method not in _METHODS:
        raise UnsupportedError(f"Speculative decoding by {speculative.method} is not supported.")
    if getattr(speculative, "revision", None):
        raise UnsupportedError("A revision of the draft is not supported.", "Download it, and name its folder.")
    return str(speculative.draft_model_config.model)


def _pop_quantization(config: dict[str, Any]) -> str | None:
    """Return --quantize and remove the keywords that say the same, so that a model prepared with it is a hit."""
    quantize = eight_bits.implied(config)
    config.pop("quantized_checkpoints_path", None)  # where the stock path would keep its own quantised copy
    is_quantized = config.pop("quantized", False) and not config.get(eight_bits.MLP_KERNEL)
    asked = {
        "quantization_type": config.pop("quantization_type", eight_bits.PER_TENSOR),
        "quantization_dtype": config.pop("quantization_dtype", "int8"),
    }
    usual = eight_bits.PER_CHANNEL, *eight_bits.DTYPES.values()
    config |= {name: value for name, value in asked.items() if is_quantized and value not in usual}
    return quantize
