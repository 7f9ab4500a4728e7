"""Which of transformers-neuronx's options change its stored weights, and which requests it cannot run correctly."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from neuron_loader.backends.keywords import Only, Rule, check_keywords
from neuron_loader.errors import InputError, UnsupportedError
from neuron_loader.families.config import Architecture
from neuron_loader.plans import heads as arrange
from neuron_loader.plans.heads import Heads
from neuron_loader.plans.outputs import TILE
from neuron_loader.settings import DTYPES, QUANTIZATIONS, TORCH_DTYPES, Settings
from neuron_loader.units import round_up

LIBRARY = "transformers-neuronx"
_ROTARY, _PLAIN = ("llama", "mistral", "mixtral"), ("gpt2", "opt", "bloom")
FAMILIES = _ROTARY + _PLAIN

_SWITCHES = ("on_device_embedding", "fuse_qkv", "qkv_tiling", "weight_tiling", "fuse_mlp")
_LLAMA_ONLY = ("fuse_mlp", "attn_output_transposed", "mlp_out_weight_transpose", "sequence_parallel_norm")
_PERMUTATIONS = ("mlp_in_weight_tiling_permute_order", "mlp_out_weight_tiling_permute_order")
_SAMPLING = {"top_k": 50, "top_p": 1.0, "temperature": 1.0, "top_p_min_tokens": 1}

KEYWORDS: dict[str, Rule] = {
    **dict.fromkeys((*_SWITCHES, *_LLAMA_ONLY), bool),
    "attention_layout": ("HSB", "BSH"),
    "group_query_attention": ("shard-over-heads", "shard-over-batch", "replicated-heads", "all-gather-heads"),
    "quant": {
        "quant_dtype": QUANTIZATIONS,
        "dequant_dtype": DTYPES,
        "quantize_method": Only("vector_dynamic"),
        "quantize_attn": bool,
        "no_quantize_list": Only([]),
    },
    "on_device_generation": {
        **dict.fromkeys((*_SAMPLING, "eos_token_id"), object),
        **dict.fromkeys(("do_sample", "dynamic", "deterministic", "per_batch_line"), bool),
        **dict.fromkeys(("max_length", "global_top_k"), int),
    },
    # These change only the graphs.
    "continuous_batching": {
        **dict.fromkeys(("batch_size_for_shared_caches", "max_num_seqs", "max_model_len"), int),
        **dict.fromkeys(("optimized_paged_attention", "enable_chunked_prefill"), bool),
    },
    "kv_cache_quant": dict.fromkeys(("quant_dtype", "dequant_dtype", "quantize_method"), str),
    "collectives_layout": ("HSB", "BSH"),
    "cache_layout": ("SBH", "BSH"),
    "padding_side": ("left", "right"),
    **dict.fromkeys(("all_reduce_dtype", "cast_logits_dtype"), tuple(TORCH_DTYPES.values())),
    **dict.fromkeys(("bf16_rms_norm", "log_softmax_scores", "output_all_logits", "is_eagle_target"), bool),
    **dict.fromkeys(("sequence_parallel_norm_threshold", "compilation_worker_count"), int),
    **dict.fromkeys(_PERMUTATIONS, list),
    # These are refused.
    **dict.fromkeys(("shard_over_sequence", "duplicate_q_weight_sos", "is_eagle_draft"), Only(False)),
    **dict.fromkeys(("fused_rmsnorm_qkv", "fused_rmsnorm_mlp"), Only(False)),
    "has_pre_attention_norm": Only(True),
    "sparse_attn": Only(None),
}

_GATED = {"hidden_act": ("silu", "swish"), "partial_rotary_factor": (1,), "rope_scaling": ("default",)}
_ASSUMED: dict[str, Mapping[str, tuple[object, ...]]] = {
    "llama": {
        **_GATED,
        "rope_scaling": ("default", "llama3"),
        **dict.fromkeys(("attention_bias", "mlp_bias", "is_eagle"), (False,)),
    },
    "mistral": _GATED,
    "mixtral": _GATED,
    "gpt2": {
        "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
        "layer_norm_epsilon": (1e-5,),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
    },
    "opt": {"activation_function": ("relu", "gelu_new", "silu"), "do_layer_norm_before": (True,)},
    "bloom": {"layer_norm_epsilon": (1e-5,), "apply_residual_connection_post_layernorm": (False,)},
}


def storage(config: Mapping[str, Any], settings: Settings) -> dict[str, Any]:
    model, given = Architecture.of(config), settings.neuron_config
    check_keywords(given, KEYWORDS, LIBRARY)
    for cause, remedy in _refusals(model, settings):
        raise UnsupportedError(f"{cause}.", f"{remedy}.")

    facts: dict[str, Any] = {name: given.get(name) for name in (*_SWITCHES, "attn_output_transposed")}
    if not given.get("weight_tiling"):  # tiling stores the MLP's output matrix one way, whatever these say
        facts["mlp_out_weight_transpose"] = given.get("mlp_out_weight_transpose")
        if model.family in ("gpt2", "bloom") and given.get("attention_layout") == "BSH":
            facts["attention_layout"] = "BSH"
    if heads(model, settings) != heads(model, replace(settings, neuron_config={})):
        facts["group_query_attention"] = given["group_query_attention"]
    if _vocab(model, settings) != round_up(model.vocab, settings.tp):
        facts["NEURON_VOCAB_PAD_DIVISOR"] = settings.vocab_pad_divisor
    facts["sequence_parallel_norm"] = given.get("on_device_embedding") and given.get("sequence_parallel_norm")
    facts["float_attention"] = settings.quantize and not _quantizes_attention(settings)
    # vLLM's sampling tensors are sized by the batch. Loading makes them, so that a new batch size reuses the weights.
    if given.get("on_device_generation") is not None and settings.vllm is None:
        facts["on_device_generation"] = _sampling(given["on_device_generation"], settings.max_num_seqs)
    return facts


def assumed(model: Architecture) -> dict[str, tuple[object, ...]]:
    """The values of config fields that the library's graphs take for granted."""
    return {**_ASSUMED[model.family], "head_dim": (model.even_head_dim,), "word_embed_proj_dim": (model.hidden,)}


def heads(model: Architecture, settings: Settings) -> Heads:
    """The first rule that applies wins. A strategy that cannot apply falls through, as it does in the library."""
    tp, strategy = settings.tp, settings.neuron_config.get("group_query_attention")
    query, key_value = arrange.as_stored(model.heads), arrange.as_stored(model.kv_heads)
    padded, ungrouped = round_up(model.heads, tp), model.heads == model.kv_heads
    if (
        strategy == "all-gather-heads"
        and model.kv_heads * model.head_dim % tp == 0
        and (padded - model.heads) % model.kv_heads == 0
    ):
        query = arrange.group_padded(query, model.kv_heads, tp)
        return Heads(query, query if ungrouped else key_value)
    if ungrouped:
        return arrange.one_kv_head_each(model, tp)
    if _by_batch(model, settings):
        return Heads(arrange.end_padded(query, tp), key_value)
    if model.kv_heads % tp == 0 and strategy != "replicated-heads":
        return Heads(query, key_value)
    if model.kv_heads < tp and tp % model.kv_heads == 0:
        if model.heads >= tp:
            return arrange.one_kv_head_a_rank(model, tp)
        copies = arrange.repeated(model.kv_heads, model.heads // model.kv_heads)
        return Heads(*(arrange.group_padded(order, model.kv_heads, tp) for order in (query, copies)))
    if padded // tp == model.heads // model.kv_heads:
        return Heads(arrange.end_padded(query, tp), arrange.end_padded(key_value, tp))
    return arrange.one_kv_head_each(model, tp)


def doubts(model: Architecture, settings: Settings) -> Iterator[str]:
    """Requests whose weights are sound, but whose graphs the library may fail to build."""
    on = settings.neuron_config.get
    if on("fuse_mlp") and not on("mlp_out_weight_transpose"):
        yield f"fuse_mlp without mlp_out_weight_transpose runs on {LIBRARY} 0.12, but not on 0.13."
    tp, fails = settings.tp, f"The weights are right, but {LIBRARY} will fail to build its graphs"
    share = len(heads(model, settings).key_value) * model.head_dim // tp
    if share % model.head_dim and (on("fuse_qkv") or (model.head_dim % share and not _by_batch(model, settings))):
        yield f"{fails}: this group_query_attention cuts KV heads at --tp {tp}. Leave it out."
    if on("fuse_qkv") and model.heads == model.kv_heads and model.heads % tp and model.family in _ROTARY:
        yield f"{fails}: fuse_qkv needs --tp to divide {model.heads} ungrouped heads. Set it to false."
    if model.family == "opt" and on("attention_layout") == "BSH" and not on("weight_tiling"):
        yield f"{fails}: OPT cannot take attention_layout BSH. Leave it out."


def _by_batch(model: Architecture, settings: Settings) -> bool:
    on = settings.neuron_config.get
    asked = on("group_query_attention") == "shard-over-batch" and model.heads > model.kv_heads
    return asked and settings.max_num_seqs % settings.tp == 0 and on("continuous_batching") is None


def _refusals(model: Architecture, settings: Settings) -> Iterator[tuple[str, str]]:
    """Causes and remedies, for requests on which the library fails or silently builds a wrong model."""
    tp, family, on = settings.tp, model.family, settings.neuron_config.get
    if settings.ranks is not None:
        yield f"--ranks cannot apply: each file of {LIBRARY} holds every rank", "Leave it out, or use --layout nxdi"
    for name in _LLAMA_ONLY:
        if on(name) and family != "llama":
            yield f"{name} is for Llama only: a {family} graph would expect weights that it never gets", "Leave it out"
    query, key_value = (len(order) * model.head_dim for order in heads(model, settings))
    if key_value % tp:
        yield (
            f"group_query_attention cannot share the {key_value} KV columns among {tp} ranks",
            "Leave it out, or change --tp",
        )
    if _by_batch(model, settings) and model.heads % tp and model.kv_heads > 1:
        yield (
            f"group_query_attention shard-over-batch would pad the {model.heads} query heads for {tp} ranks in a way "
            "that pairs some with the wrong KV head",
            "Leave it out, or choose a --tp that divides the heads",
        )
    if _vocab(model, settings) % tp:
        yield f"NEURON_VOCAB_PAD_DIVISOR gives a vocabulary that {tp} ranks cannot share", "Make it a multiple of --tp"
    if on("fuse_mlp") and model.mlp % tp:
        yield f"fuse_mlp needs --tp to divide the MLP size, {model.mlp}", "Leave it out, or change --tp"

    for name in ("qkv_tiling", "weight_tiling"):
        if on(name) and model.hidden % TILE:
            yield f"{name} needs a hidden size that is a multiple of {TILE}, not {model.hidden}", "Turn it off"
    if on("qkv_tiling"):
        if not on("fuse_qkv"):
            yield "qkv_tiling needs fuse_qkv", "Turn that on too"
        if query // tp % TILE or (query + 2 * key_value) // tp % TILE:
            yield f"qkv_tiling needs a rank's Q and QKV to fill whole tiles of {TILE}", "Turn it off, or change --tp"
    if on("weight_tiling"):
        if on("fuse_mlp") and (model.mlp % (TILE * tp) or not on("mlp_out_weight_transpose")):
            yield (
                f"fuse_mlp with weight_tiling needs mlp_out_weight_transpose and whole tiles of {TILE} on each rank",
                "Turn one of them off",
            )
        if family in _PLAIN:
            if round_up(model.mlp // tp, TILE) * tp < model.mlp:
                yield f"weight_tiling cannot pad a {family} MLP of {model.mlp} for {tp} ranks", "Change --tp"
            for name in _PERMUTATIONS:
                if on(name) not in (None, [1, 2, 0, 3]):
                    yield f"{name} changes a {family} graph but not its weights", "Leave it out"

    if family == "bloom" and settings.quantize and _quantizes_attention(settings):
        yield (
            f"--quantize cannot cover BLOOM's attention: {LIBRARY} scales its output matrix along the wrong axis",
            """Quantise the MLP alone, with --neuron-config '{"quant": {"quantize_attn": false}}'""",
        )
    if family == "mixtral":
        if settings.quantize:
            yield f"--quantize cannot cover Mixtral: {LIBRARY} scales its experts along the wrong axis", "Leave it out"
        for name, used in (
            ("weight_tiling", on("weight_tiling")),
            ("attention_layout", on("attention_layout") == "BSH"),
        ):
            if used:
                yield f"Mixtral's graph cannot take this {name}", "Leave it out"
        if (model.experts % tp and tp % model.experts) or model.experts * model.mlp % tp:
            yield (
                f"--tp {tp} would cut Mixtral's {model.experts} experts of width {model.mlp} in the wrong places",
                "Choose a divisor of the number of experts, or a multiple of it that cuts each one evenly",
            )


def _sampling(given: Mapping[str, Any], batch: int) -> dict[str, Any]:
    """The values that go into tensors. Static sampling builds them into its graphs instead."""
    if not given.get("dynamic"):
        return {"dynamic": False}
    values = {name: default if given.get(name) is None else given[name] for name, default in _SAMPLING.items()}
    for name, value in values.items():
        each = value if isinstance(value, list) and given.get("per_batch_line") else [value] * batch
        kinds = (int, type(_SAMPLING[name]))
        if len(each) != batch or not all(type(number) in kinds and abs(number) < 1 << 31 for number in each):
            raise InputError(
                f"--neuron-config: on_device_generation.{name} is {value}.",
                f"Give a number such as {_SAMPLING[name]} or, with per_batch_line, {batch} of them (--max-num-seqs).",
            )
        values[name] = each if given.get("per_batch_line") else value
    return {"dynamic": True, **values}


def _vocab(model: Architecture, settings: Settings) -> int:
    return round_up(model.vocab, settings.vocab_pad_divisor or settings.tp)


def _quantizes_attention(settings: Settings) -> bool:
    return (settings.neuron_config.get("quant") or {}).get("quantize_attn") is not False
