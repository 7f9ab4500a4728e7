"""What NxD Inference takes: its options, and the requests on which it fails or computes wrongly."""

from collections.abc import Mapping
from typing import Any

from neuron_loader.backends.nxd.patches import common_refusals
from neuron_loader.backends.nxdi import eight_bits, kernels, speculation
from neuron_loader.backends.nxdi.decoder import options as decoder
from neuron_loader.backends.nxdi.families import has_no_class
from neuron_loader.backends.nxdi.patches import unfit_for_attention_kernel, window_in_graphs
from neuron_loader.backends.refusals import Case, Only, Refusal, Rule, check_keywords, refuse_any
from neuron_loader.errors import UnsupportedError
from neuron_loader.families.config import Architecture
from neuron_loader.options.settings import TORCH_DTYPES, Settings

PARTS_OF_A_PAGED_SEQUENCE = 128
"""NxD Inference cuts a sequence's blocks into so many, and fails to compile a shorter one."""

REFUSALS = (
    Refusal(
        lambda c: c.settings.for_library not in (None, *kernels.RELEASES),
        "These weights depend on the release of NxD Inference, and we do not know those of {settings.for_library}",
        f"Use NxD Inference {' or '.join(kernels.RELEASES)}, and name it with --for-library if it is not installed",
        UnsupportedError,
    ),
    Refusal(
        lambda c: c.on("fused_qkv") and c.family in ("mistral", "mixtral"),
        "NxD Inference has no fused_qkv for {family}",
        "Leave it out",
    ),
    Refusal(
        lambda c: c.on("cast_type") == "as-declared" and c.family not in ("llama", "mistral", "qwen3", "qwen3_moe"),
        "--neuron-config: cast_type as-declared is not supported for {family}",
        "Leave it out",
        UnsupportedError,
    ),
    Refusal(
        lambda c: c.on("attn_kernel_enabled") and unfit_for_attention_kernel(c),
        "--neuron-config has attn_kernel_enabled, and NxD Inference's attention kernel cannot take {found}",
        "Leave it out",
    ),
    Refusal(
        lambda c: c.on("is_prefix_caching") and window_in_graphs(c),
        "NxD Inference cannot trace prefix caching with a sliding_window, and this model's is {found}",
        "Turn prefix caching off, or give a --max-model-len below {found}",
    ),
    Refusal(
        lambda c: c.on("is_prefix_caching") and c.settings.max_model_len < PARTS_OF_A_PAGED_SEQUENCE,
        "NxD Inference cannot compile prefix caching for a --max-model-len of {settings.max_model_len}",
        f"Give at least {PARTS_OF_A_PAGED_SEQUENCE}, or turn prefix caching off",
    ),
    *kernels.REFUSALS,
    *eight_bits.REFUSALS,
    *speculation.REFUSALS,
    Refusal(
        lambda c: c.model.experts and c.model.tied,
        "NxD Inference cannot run a {family} model with tie_word_embeddings",
        "Use an untied model",
    ),
    *common_refusals("NxD Inference"),
)


LIBRARY = "NxD Inference"

_GRAPHS_ONLY = """
    allow_input_truncation apply_seq_ids_mask async_mode attention_dtype attn_kernel_enabled batch_size
    bucket_n_active_tokens buckets capacity_factor cc_pipeline_tiling_factor context_encoding_buckets ctx_batch_size
    disable_argmax_kernel disable_kv_cache_tiling disable_numeric_cc_token dma_order_config enable_bucketing
    enable_cte_modular_flow enable_output_completion_notifications enable_spill_reload_dge flash_decoding_enabled
    is_block_kv_layout is_continuous_batching is_prefix_caching k_cache_transposed kv_cache_batch_size
    kv_cache_padding_size kv_cache_quant kv_quant_config layer_boundary_markers lm_head_pad lm_head_pad_alignment_size
    local_ranks_size logical_nc_config max_batch_size max_context_length max_length max_new_tokens
    moe_mask_padded_tokens n_active_tokens n_positions on_device_sampling_config output_logits pa_block_size
    pa_num_blocks padding_side prefix_buckets quantized_checkpoints_path return_expert_index return_router_logits
    rpl_reduce_dtype scratchpad_page_size seq_len seq_len_threshold_for_cc_tiling sequence_parallel_enabled
    skip_sharding skip_warmup spec_batch_size speculation_length start_rank_id switch_cc target tkg_batch_size
    token_generation_batches token_generation_buckets use_index_calc_kernel weight_gather_seq_len_threshold
    weights_to_skip_layout_optimization windowed_context_encoding_size
"""
_TUNING_KERNELS = """
    attn_block_cte_nki_kernel_enabled attn_block_tkg_nki_kernel_cache_update
    attn_block_tkg_nki_kernel_cascaded_attention attn_block_tkg_nki_kernel_disable_gpsimd_sb2sb
    attn_block_tkg_nki_kernel_use_online_softmax eagle_rolling_buffer_kernel_enabled mlp_kernel_fuse_residual_add
    qkv_cte_nki_kernel_fuse_rope qkv_kernel_fuse_residual_add qkv_kernel_nbsd_layout quantize_clamp_bound
    rmsnorm_quantize_kernel_enabled
"""
# Outdated or misspelt, but AWS's own guides give them.
_IDLE = "kv_cache_tiling logical_neuron_cores mode_mask_padded_tokens scratch_pad_size trace_tokengen_model"
_TUNING_EXPERTS = "block_sharding_strategy block_size skip_dma_token skip_dma_weight use_block_parallel"
_MUST_BE_ONE = "attention_dp_degree cp_degree ep_degree mlp_cp_degree moe_ep_degree moe_tp_degree pp_degree"
_MUST_BE_OFF = """
    fused_rmsnorm_skip_gamma is_eagle3 is_eagle_draft is_full_model_shuffled is_medusa is_mxfp4_compute
    moe_fused_nki_kernel_enabled on_cpu qk_layernorm strided_context_parallel_kernel_enabled
"""
_MUST_BE_ABSENT = """
    activation_quantization_type chunked_prefill_config hybrid_sharding_config lora_config padded_hidden_size
    padded_intermediate_size quantization_block_axis quantization_block_size router_config token_tree_config
"""

KEYWORDS: dict[str, Rule] = {
    **dict.fromkeys(("fused_qkv", "vocab_parallel", "quantized", eight_bits.MLP_KERNEL, *kernels.KEYWORDS), bool),
    "quantization_type": str,
    "quantization_dtype": str,
    **dict.fromkeys(("modules_to_not_convert", "draft_model_modules_to_not_convert"), list),
    **dict.fromkeys((speculation.FUSED, speculation.EAGLE, speculation.INPUT_NORM), bool),
    **dict.fromkeys(("tp_degree", "world_size"), int),
    "torch_dtype": tuple(TORCH_DTYPES.values()),
    **dict.fromkeys(f"{_GRAPHS_ONLY} {_TUNING_KERNELS} {_IDLE}".split(), object),
    **dict.fromkeys(_MUST_BE_ONE.split(), Only(1)),
    **dict.fromkeys(_MUST_BE_OFF.split(), Only(False)),
    **dict.fromkeys(_MUST_BE_ABSENT.split(), Only(None)),
    **dict.fromkeys(("glu_mlp", "save_sharded_checkpoint"), Only(True)),
    "cast_type": ("config", "as-declared"),
    "blockwise_matmul_config": {
        **dict.fromkeys(_TUNING_EXPERTS.split(), object),
        "parallelize_token_to_block_mapping": Only(True),
        "use_shard_on_intermediate_dynamic_while": Only(False),
    },
}


def storage(config: Mapping[str, Any], settings: Settings) -> dict[str, Any]:
    """Return the keywords that decide stored bytes, and refuse any request that NxDI would get wrong."""
    model, given = Architecture.of(config), settings.neuron_config
    check_keywords(given, KEYWORDS, LIBRARY)
    case = Case(config, model, settings)
    if has_no_class(config):
        refuse_any(decoder.REFUSALS, case)
    refuse_any(REFUSALS, case)
    return {
        "fused_qkv": given.get("fused_qkv"),
        "vocab_parallel": given.get("vocab_parallel") and model.family == "llama",  # the others ignore it
        "cast_type": given.get("cast_type") == "as-declared" and settings.dtype != "f32" and "as-declared",
        "ranks": settings.ranks and list(settings.ranks),
        **kernels.storage_fields(model, settings),
        **eight_bits.storage_fields(case),
        **{name: given.get(name) for name in (speculation.FUSED, speculation.EAGLE)},
    }
