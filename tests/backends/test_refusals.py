"""What a library would fail on, or silently get wrong, is refused by name."""

import json

import pytest

from neuron_loader import InputError, UnsupportedError
from tests.conformance.checkpoint import write_checkpoint
from tests.support.cases import load_case
from tests.support.checkpoints import prepare

LLAMA, MISTRAL, MIXTRAL = "tnx/llama-gqa-tp2", "tnx/mistral-tp2", "tnx/mixtral-tp2"
GPT2, BLOOM, OPT = "tnx/gpt2-unprefixed-tp2", "tnx/bloom-6h-tp4-pad", "tnx/opt-tp2"
QWEN2, QWEN3_MOE = "nxdi/qwen2-tp2-tied", "nxdi/qwen3-moe-tp4"
OPTIMUM = "optimum/llama-gqa-tp2"
YARN = {"rope_scaling": {"type": "yarn", "factor": 4.0}}
FACTORS = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 128}
LLAMA3 = {"rope_scaling": {"rope_type": "llama3", **FACTORS}}


def options(**keywords):
    return {"neuron_config": keywords}


UNSUPPORTED = [
    (LLAMA, {"head_dim": 16}, {}, 'head_dim = 16, not 4.*\nUse layout="nxdi"'),
    (LLAMA, {"attention_bias": True}, {}, "attention_bias"),
    (LLAMA, {"mlp_bias": True}, {}, "mlp_bias"),
    (LLAMA, {"hidden_act": "gelu"}, {}, "hidden_act"),
    (LLAMA, YARN, {}, "yarn"),
    (LLAMA, {"partial_rotary_factor": 0.5}, {}, "partial_rotary_factor"),
    (MIXTRAL, LLAMA3, {}, "llama3"),
    (MISTRAL, {**LLAMA3, "sliding_window": 4}, {}, "sliding_window"),
    (MIXTRAL, {"sliding_window": 4}, {}, "sliding_window"),
    (LLAMA, {"rotary_percentage": 0.5}, {}, "rotary_percentage"),
    (QWEN3_MOE, {"norm_topk_prob": None}, {}, "norm_topk_prob = false"),
    (GPT2, {"activation_function": "relu"}, {}, "activation_function"),
    (GPT2, {"scale_attn_by_inverse_layer_idx": True}, {}, "scale_attn_by_inverse_layer_idx"),
    (OPT, {"word_embed_proj_dim": 16}, {}, "word_embed_proj_dim"),
    (OPT, {"do_layer_norm_before": False}, {}, "do_layer_norm_before"),
    (BLOOM, {"apply_residual_connection_post_layernorm": True}, {}, "apply_residual"),
    (LLAMA, {"model_type": "gptj"}, {}, "no presharded form"),
    (LLAMA, {"model_type": "gpt_neox"}, {}, "no presharded form"),
    (LLAMA, {}, options(fuse_qvk=True), "fuse_qvk.*\n.*fuse_qkv"),
    (LLAMA, {}, options(on_device_generation={"topk": 1}), "on_device_generation.topk"),
    (LLAMA, {}, options(shard_over_sequence=True), "shard_over_sequence"),
    (LLAMA, {}, options(fused_rmsnorm_qkv=True), "fused_rmsnorm_qkv"),
    (LLAMA, {}, options(quant={"quantize_method": "direct_cast"}), "quantize_method"),
    (LLAMA, {}, options(weight_tiling=True), "weight_tiling"),
    (LLAMA, {}, {"tp": 5, **options(fuse_mlp=True)}, "fuse_mlp"),
    (LLAMA, {}, {"ranks": "0"}, "^ranks cannot"),
    (
        "tnx/llama-9h-3kv-tied-tp2",
        {},
        {"max_num_seqs": 2, **options(group_query_attention="shard-over-batch")},
        "wrong KV head",
    ),
    (
        "tnx/llama-qkv-tiling-tp2",
        {"num_attention_heads": 8},
        {"tp": 8, **options(fuse_qkv=True, qkv_tiling=True)},
        "qkv_tiling",
    ),
    ("tnx/llama-qkv-tiling-tp2", {}, options(qkv_tiling=True), "needs fuse_qkv"),
    (
        "tnx/llama-weight-tiling-tp2",
        {"intermediate_size": 200},
        options(fuse_mlp=True, mlp_out_weight_transpose=True, weight_tiling=True),
        "fuse_mlp with weight_tiling",
    ),
    (MISTRAL, {}, options(attn_output_transposed=True), "attn_output_transposed"),
    (BLOOM, {}, {"quantize": "s8"}, "quantize_attn"),
    (MIXTRAL, {}, {"quantize": "s8"}, "Mixtral"),
    (MIXTRAL, {}, options(attention_layout="BSH"), "attention_layout"),
    (MIXTRAL, {}, {"tp": 3}, "experts"),
    (MIXTRAL, {"intermediate_size": 25}, {"tp": 8}, "experts"),
    (QWEN2, {}, {"layout": "tnx"}, 'layout="nxdi"'),
    (GPT2, {}, {"layout": "nxdi"}, 'layout="tnx"'),
    (QWEN3_MOE, YARN, {}, "yarn.*\nNo layout"),
    (QWEN3_MOE, {}, {"quantize": "s8"}, "with experts"),
    (QWEN2, {}, options(qkv_kernel_enabled=True), "qkv_kernel_enabled"),
    (QWEN2, {}, options(tp_degree=4), "tp_degree"),
    (QWEN3_MOE, {}, {"tp": 3}, "vocabulary"),
    (QWEN3_MOE, {"norm_topk_prob": False}, {}, "norm_topk_prob"),
    (MISTRAL, {}, {"layout": "nxdi", **options(fused_qkv=True)}, "fused_qkv"),
    (OPTIMUM, {"attention_bias": True}, {}, 'attention_bias.*\nUse layout="nxdi"\\.'),
    (OPTIMUM, {"head_dim": 16}, {}, "head_dim = 16, not 8"),
    (OPTIMUM, {"intermediate_size_mlp": 16}, {}, "intermediate_size_mlp"),
    (OPTIMUM, YARN, {}, 'yarn.*\nUse layout="nxdi"'),
    (OPTIMUM, {"mlp_bias": True}, {"tp": 5}, "cannot pad the biases"),
    (OPTIMUM, {}, {"quantize": "s8"}, 'no quantised.*\n.*Or use layout="tnx" or layout="nxdi"'),
    (OPTIMUM, {}, {"ranks": "0"}, 'every rank.*\n.*Or use layout="nxdi"\\.'),
    (OPTIMUM, {}, options(speculation_length=4), "speculation_length"),
    (OPTIMUM, {}, {"for_vllm": "0.11", **options(continuous_batching=False)}, "overwrite the KV cache"),
    ("optimum/qwen2-tied-tp2", {}, options(fused_qkv=True), "no fused_qkv for qwen2"),
    (MISTRAL, {"sliding_window": 4}, {"for_vllm": "0.6.6"}, "longer than its sliding_window of 4"),
    (MISTRAL, {"sliding_window": 4}, {"layout": "nxdi", **options(is_prefix_caching=True)}, "prefix caching"),
    ("nxdi/qwen3-tp2-tied", {}, {"max_model_len": 127, **options(is_prefix_caching=True)}, "at least 128"),
    ("nxdi/qwen3-tp2-tied", {}, options(qkv_cte_nki_kernel_fuse_rope=True), "before it norms them"),
    (
        MISTRAL,
        {"sliding_window": 4},
        {"layout": "nxdi", "max_model_len": 600, **options(attn_kernel_enabled=True)},
        "a prompt bucket of 600",
    ),
    ("optimum/qwen3-moe-one-dense-layer-tp2", {}, {"max_num_seqs": 2}, "the result of the first"),
    ("optimum/qwen3-wide-heads-tp2", {"attention_bias": True}, {}, "attention_bias"),
    ("optimum/phi3-mha-tp2", {"partial_rotary_factor": 0.75}, {}, "partial_rotary_factor"),
    ("optimum/smollm3-tied-tp2", LLAMA3, {}, "llama3"),
    ("optimum/mixtral-tp2", LLAMA3, {}, "llama3"),
    ("optimum/mixtral-tp2", {"tie_word_embeddings": True}, {}, 'tie_word.*\n.*Or use layout="tnx"\\.'),
    ("optimum/qwen3-moe-one-dense-layer-tp2", {"norm_topk_prob": False}, {}, "norm_topk_prob"),
    (MISTRAL, {"sliding_window": 4}, {"layout": "optimum"}, 'past 4.*\n.*Or use layout="tnx" or layout="nxdi"'),
    (QWEN3_MOE, {"tie_word_embeddings": True}, {"layout": "tnx"}, 'qwen3_moe.\nUse layout="optimum"\\.'),
    (QWEN3_MOE, {}, {"layout": "tnx", "quantize": "s8"}, 'or layout="optimum", though not with all of these options'),
]
MISTAKEN = [
    ({"tp": 0}, "^tp is"),
    ({"tp": "2"}, "^tp is"),
    ({"dtype": "int4"}, "^dtype is"),
    ({"tensor_parallel": 2}, "tensor_parallel"),
    ({"max_memory": "lots"}, "^max_memory"),
    ({"compile": "yes"}, "^compile is"),
    ({"revision": "main"}, "^revision"),
    ({"neuron_config": "{fuse_qkv: true}"}, "not JSON"),
    ({"neuron_config": "[]"}, "not an object"),
    (options(fuse_qkv="false"), "fuse_qkv"),
    (options(attention_layout="bsh"), "attention_layout"),
    (options(on_device_generation={"dynamic": True, "top_k": [1, 2]}), "top_k"),
    ({"max_num_seqs": 2, **options(continuous_batching={"batch_size_for_shared_caches": 4})}, "max_num_seqs=4"),
    ({"max_model_len": 64, "prompt_buckets": "32,128"}, "^prompt_buckets"),
    ({"layout": "nxdi", "ranks": "0-2"}, "^ranks has"),
    ({"for_library": "new"}, "^for_library is"),
    ({"layout": "nxdi", "quantize": "s8", **options(modules_to_not_convert=["model.layers.0"])}, "model.layers.0"),
]


def source(name, changes, folder):
    case = load_case(name)
    if changes.get("tie_word_embeddings"):  # a tied model that stored another head would be untied
        case["tensors"].pop("lm_head.weight")
    write_checkpoint(case, folder)
    (folder / "config.json").write_text(json.dumps({**case["config"], **changes}))
    return folder


@pytest.mark.parametrize(("name", "changes", "keywords", "named"), UNSUPPORTED, ids=[row[3] for row in UNSUPPORTED])
def test_unsupported(name, changes, keywords, named, tmp_path, private_cache):
    with pytest.raises(UnsupportedError, match=named):
        prepare(source(name, changes, tmp_path), **{"layout": name.split("/")[0], **keywords})
    assert not list(private_cache.iterdir())


@pytest.mark.parametrize(("keywords", "named"), MISTAKEN, ids=[row[1] for row in MISTAKEN])
def test_mistaken(keywords, named, tmp_path):
    with pytest.raises(InputError, match=named):
        prepare(source(LLAMA, {}, tmp_path), **keywords)
