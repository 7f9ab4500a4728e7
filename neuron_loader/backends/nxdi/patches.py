"""Every fault that we cure in NxD Inference 0.8 and 0.9: in its config, in its graphs, and in the loaded model."""

from collections.abc import Mapping
from functools import wraps
from importlib import import_module
from math import log2
from typing import Any

from neuron_loader.backends.graph_patches import WIDEST_KERNEL_HEAD, GraphPatch, Replacement
from neuron_loader.backends.nxd.patches import padded_for_one_token, uncut_at_top_p_1, unmasked_vocabulary
from neuron_loader.backends.nxdi.families import has_no_class
from neuron_loader.backends.refusals import Case
from neuron_loader.families.config import Architecture

_PACKAGE = "neuronx_distributed_inference"
_OBEY_WINDOWS = ("llama", "mistral")


def config_patches(config: Mapping[str, Any], seq_len: int) -> dict[str, Any]:
    """Return the config fields that make NxDI build transformers' model, for graphs of `seq_len` tokens.

    They are applied when compiling, and never written to config.json, so they reach folders of any age.
    """
    model, patches = Architecture.of(config), dict[str, Any]()
    if model.family == "mistral" and not config.get("head_dim"):
        patches["head_dim"] = model.head_dim  # transformers makes it None, which the Llama class would multiply
    if (pad := config.get("pad_token_id")) is not None and not (type(pad) is int and 0 <= pad < model.vocab):
        patches["pad_token_id"] = 0  # prompts are padded with it, and the padding is looked up
    # These two classes obey any window, even one that is left over in a Llama, and make the KV cache that long.
    window = config.get("sliding_window")
    if window and ((model.family == "llama" and window != seq_len) or (model.family == "mistral" and window > seq_len)):
        patches["sliding_window"] = None
    return patches


def window_in_graphs(case: Case) -> int | None:
    """Return the sliding window that NxDI builds into this model's graphs, if any."""
    config = {**case.config, **config_patches(case.config, case.settings.max_model_len)}
    is_librarys = case.family in _OBEY_WINDOWS and not has_no_class(case.config)
    return config.get("sliding_window") if is_librarys else None


def _prompt_buckets(case: Case) -> list[int]:
    """Return the lengths of the prompt graphs, as NxDI chooses them."""
    longest = case.on("max_context_length") or case.settings.max_model_len
    if not (case.on("enable_bucketing") or case.settings.prompt_buckets or case.settings.token_buckets):
        return [longest]
    doubling = [2**power for power in range(7, round(log2(longest)))]
    return list(case.settings.prompt_buckets or case.on("context_encoding_buckets") or [*doubling, longest])


def unfit_for_attention_kernel(case: Case) -> str | None:
    """Return what would reach a closed attention kernel that cannot take it, unless attn_kernel_enabled is false."""
    window, on_trn2 = window_in_graphs(case), case.settings.target == "trn2" or case.on("logical_nc_config") == 2
    shortest = 256 if on_trn2 else 512 if window or case.on("attn_kernel_enabled") else 4096
    for bucket in _prompt_buckets(case):
        if bucket >= shortest and case.model.head_dim > WIDEST_KERNEL_HEAD:
            return f"heads of {case.model.head_dim}"
        if bucket >= shortest and window and not on_trn2 and bucket % (2048 if bucket >= 2048 else 512):
            return f"a sliding window with a prompt bucket of {bucket}"
    return None


def _kept_positions(window: int, speculation_length: int) -> int:
    """Return how many keys of a prompt NxDI gathers into the KV cache of a layer with a window."""
    return window - 1 + max(speculation_length - 1, 0)


def _gathers_past_the_prompt(case: Case) -> bool:
    if not (window := window_in_graphs(case)):
        return False
    return min(_prompt_buckets(case)) < _kept_positions(window, case.on("speculation_length") or 0)


def _keys_padded_to_the_window() -> Replacement:
    """Pad a short prompt bucket's keys and values, since NxDI gathers a whole window of them, out of bounds."""
    from torch.nn.functional import pad

    attention = import_module(f"{_PACKAGE}.modules.attention.attention_base")
    last_window = attention.get_last_kv_window

    def padded(window: int, positions: Any, keys: Any, values: Any, index: int = -1, spec_len: int = 0) -> Any:
        missing = (0, 0, 0, max(_kept_positions(window, spec_len) - keys.shape[2], 0))
        return last_window(window, positions, pad(keys, missing), pad(values, missing), index, spec_len)

    return attention, "get_last_kv_window", padded


def _masks_real_tokens(case: Case) -> bool:
    """Return whether NxDI trims the vocabulary's padding and then masks it too. A head in 8 bits trims nothing."""
    is_quantized = case.on("quantized") and not any(it in "lm_head" for it in case.on("modules_to_not_convert") or ())
    return case.on("on_device_sampling_config") is None and case.model.vocab % case.tp != 0 and not is_quantized


GRAPH_PATCHES = (
    GraphPatch(
        "unmasked vocabulary",
        _masks_real_tokens,
        lambda: unmasked_vocabulary(import_module(f"{_PACKAGE}.models.model_base")),
    ),
    GraphPatch("keys padded to the window", _gathers_past_the_prompt, _keys_padded_to_the_window),
)


def patch_model(model: Any) -> None:
    """Cure the faults of a loaded model that lie outside its graphs."""
    _encode_one_token_prompts(model)
    if model.neuron_config.on_device_sampling_config:
        _keep_the_last_candidate(model)


def _keep_the_last_candidate(model: Any) -> None:
    """Have a top_p of 1 cut nothing on the device."""
    preprocess = model.preprocess_inputs

    def without_cut(*arguments: Any, **keywords: Any) -> Any:
        *inputs, sampling_params = preprocess(*arguments, **keywords)  # which refuses a top_p above 1
        return *inputs, uncut_at_top_p_1(sampling_params)

    model.preprocess_inputs = without_cut


def _encode_one_token_prompts(model: Any) -> None:
    """Have a loaded model answer a prompt of one token from that token. NxDI answers it from its padding."""
    from torch.nn.functional import pad

    forward, pad_inputs = model.forward, model.context_encoding_model.pad_inputs

    @wraps(forward)
    def widened(
        input_ids: Any, seq_ids: Any = None, attention_mask: Any = None, position_ids: Any = None, **rest: Any
    ) -> Any:
        # With one column, NxDI infers an empty mask, and with prefix caching it takes the prompt for a new token.
        if input_ids.shape[1] == 1 and not position_ids.any():
            input_ids, position_ids = input_ids.repeat(1, 2), position_ids.repeat(1, 2)
            attention_mask = pad(position_ids[:, :1] + 1, (0, 1))
        return forward(input_ids, seq_ids=seq_ids, attention_mask=attention_mask, position_ids=position_ids, **rest)

    def padded(*inputs: Any, **keywords: Any) -> Any:
        one_token = inputs[2].amax(1, keepdim=True) == 0
        input_ids, attention_mask, position_ids, *rest = pad_inputs(*inputs, **keywords)
        input_ids, position_ids = padded_for_one_token(input_ids, position_ids, one_token)
        return input_ids, attention_mask, position_ids, *rest

    model.forward, model.context_encoding_model.pad_inputs = widened, padded
