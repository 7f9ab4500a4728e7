"""When our decoder runs a model, and the requests that it refuses."""

from collections.abc import Mapping
from typing import Any

from neuron_loader.backends.refusals import Case, Refusal
from neuron_loader.families.config import Architecture
from neuron_loader.families.traits import Traits

KEYWORD = "neuron_loader_decoder"
"""Among a model's NeuronConfig keywords, and so in its graphs' cache key, it says that our decoder traces them."""
REVISION = 2
"""That keyword's value. Raise it when a change to the decoder changes any graph."""

UNTRIED = (
    "NxD Inference has no right class for this model, so neuron-loader's own decoder runs it. Its graphs have matched "
    "transformers on a CPU, but the Neuron compiler has seen none of them. Check the server with "
    "`neuron-prep compare --server`."
)

# Any other keyword may lead the library around the decoder's hooks, as its kernels and its paged KV cache do.
_TAKEN = """
    attn_kernel_enabled batch_size buckets cc_pipeline_tiling_factor context_encoding_buckets ctx_batch_size
    enable_bucketing fused_qkv is_continuous_batching layer_boundary_markers local_ranks_size logical_nc_config
    max_batch_size max_context_length max_length max_new_tokens modules_to_not_convert n_positions
    on_device_sampling_config output_logits pa_block_size pa_num_blocks quantization_dtype quantization_type quantized
    quantized_checkpoints_path save_sharded_checkpoint scratchpad_page_size seq_len sequence_parallel_enabled
    skip_sharding skip_warmup start_rank_id target tkg_batch_size token_generation_buckets torch_dtype tp_degree
    world_size
""".split()  # noqa: SIM905
_USUAL: Mapping[str, Any] = {
    "padding_side": "right",
    "cast_type": "config",
    **dict.fromkeys(("attention_dp_degree", "cp_degree", "ep_degree", "mlp_cp_degree", "pp_degree"), 1),
}
_OURS = "neuron-loader's own decoder, which runs this {family} model,"


def _untaken(case: Case) -> str | None:
    given = case.settings.neuron_config
    return next(
        (name for name, value in given.items() if value and name not in _TAKEN and value != _USUAL.get(name)), None
    )


def _other_batch_size(case: Case) -> str | None:
    """Return a keyword under which a step's rows would be neither one prompt nor all the slots."""
    slots = case.settings.max_num_seqs
    allowed = {"max_batch_size": [slots], "tkg_batch_size": [slots], "ctx_batch_size": [slots, 1]}
    return next((name for name, sizes in allowed.items() if case.on(name) not in (None, *sizes)), None)


def layers_stand_alone(model: Architecture) -> bool:
    """Return whether only the residual stream passes between layers, so that each can be compiled by itself."""
    return not model.per_layer_width and not model.lending_layers


REFUSALS = (
    Refusal(lambda c: c.settings.draft_config, f"{_OURS} takes no --draft", "Leave it out"),
    Refusal(
        lambda c: c.on("is_prefix_caching") or c.on("is_block_kv_layout"),
        f"{_OURS} has no paged KV cache, and so no prefix caching",
        "Give vLLM --no-enable-prefix-caching, as `neuron-prep serve` does, and leave both out of --neuron-config",
    ),
    Refusal(_untaken, _OURS + " does not take {found}", "Leave it out of --neuron-config"),
    Refusal(_other_batch_size, _OURS + " takes no {found} but --max-num-seqs", "Leave it out of --neuron-config"),
    Refusal(
        lambda c: c.on("layer_boundary_markers") and not layers_stand_alone(c.model),
        "This model's layers share more than the residual stream, so layer_boundary_markers cannot set them apart",
        "Leave it out of --neuron-config",
    ),
    Refusal(
        lambda c: c.model.rope_changes_at and c.settings.max_model_len > c.model.rope_changes_at,
        "This model's LongRoPE takes other frequencies past {model.rope_changes_at} tokens, and the keys that are "
        "cached by then would be stale",
        "Set --max-model-len {model.rope_changes_at} or less",
    ),
    Refusal(
        lambda c: Traits.of(c.config).has_bias("mlp") and c.model.mlp % c.tp,
        "NxD Inference cannot pad the biases of an MLP of {model.mlp} for --tp {tp}",
        "Choose a --tp that divides it",
    ),
)
"""For the models that the decoder runs."""
