"""Our prepare and load leave the attributes, device bytes and graphs that the library's ordinary load does."""

import random
import re

import pytest

from neuron_loader.errors import UnsupportedError
from tests.backends.tnx.oracle import CONFIGS, LibraryRefusedError, differences
from tests.support.skipping import Inapplicable

BSH = {"fuse_qkv": True, "attention_layout": "BSH", "collectives_layout": "BSH"}
BATCHING = {"continuous_batching": {"batch_size_for_shared_caches": 2}}
SAMPLING = {"on_device_generation": {"max_length": 32, "do_sample": True, "dynamic": True, "global_top_k": 64}}
ON_DEVICE = {"on_device_embedding": True}
NINE_HEADS = {"hidden_size": 72, "num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": True}
TILEABLE = {"hidden_size": 128, "intermediate_size": 300, "num_key_value_heads": 8}
FUSED_MLP = {"fuse_mlp": True, "mlp_out_weight_transpose": True}

CASES = {
    **{family: ({"family": family}, {}) for family in CONFIGS},
    **{f"{family}-device-embedding": ({"family": family}, {"neuron_config": ON_DEVICE}) for family in CONFIGS},
    **{f"{family}-s8": ({"family": family}, {"quantize": "s8"}) for family in ("llama", "mistral", "gpt2", "opt")},
    "fp8": ({}, {"quantize": "f8e4m3fn"}),
    "9-heads-3-kv": (NINE_HEADS, {}),
    "9-heads-3-kv-tp4": (NINE_HEADS, {"tp": 4}),
    "copied-kv-heads": ({}, {"tp": 8}),
    "f32-source-as-f16": ({"dtype": "float32"}, {"dtype": "f16"}),
    "buckets": ({}, {"max_num_seqs": 2, "prompt_buckets": [8, 16], "token_buckets": [16, 32]}),
    "gpt2-batch": ({"family": "gpt2"}, {"max_num_seqs": 2}),
    "square-attention-output": ({"num_key_value_heads": 8}, {"tp": 1, "neuron_config": BSH}),
    "vllm-0.4": ({}, {"max_num_seqs": 2, "neuron_config": BATCHING}),
    "vllm-0.6": ({}, {"max_num_seqs": 2, "neuron_config": BATCHING | BSH}),
    "vllm-0.6-sampling": ({}, {"max_num_seqs": 2, "neuron_config": BATCHING | BSH | SAMPLING}),
    "tiled": (TILEABLE, {"neuron_config": {"weight_tiling": True}}),
    "tiled-s8": (TILEABLE, {"quantize": "s8", "neuron_config": {"weight_tiling": True}}),
    "fused-mlp": ({}, {"neuron_config": FUSED_MLP}),
    "transposed-outputs": ({}, {"neuron_config": {"attn_output_transposed": True, "mlp_out_weight_transpose": True}}),
}


@pytest.mark.parametrize("name", CASES)
def test_named_case(on_double, tmp_path, tnx_release, name):
    try:
        assert on_double(differences, tmp_path, *CASES[name]) == {}
    except LibraryRefusedError as error:
        if tnx_release == (0, 13):
            raise
        raise Inapplicable(f"this version's ordinary load fails: {error}") from error


def draw(seed):
    """A model and options that nobody chose."""
    pick = random.Random(seed).choice

    def sometimes(keywords):
        return pick([keywords, {}, {}, {}])

    family = pick([*CONFIGS, "llama", "llama", "llama"])
    kv_heads, group = pick([1, 2, 3, 4, 6, 8]), pick([1, 1, 2, 3, 4])
    tiling = sometimes({"weight_tiling": True})
    if tiling:
        kv_heads, group = pick([1, 2, 4, 8]), pick([1, 2, 4])
    heads = kv_heads * group
    hidden = 128 if tiling else heads * pick([4, 8])
    config = {"family": family, "dtype": pick(["bfloat16", "float16", "float32"]), "vocab_size": pick([64, 67, 320])}
    config["tie_word_embeddings"] = pick([True, False])
    if "num_key_value_heads" in CONFIGS[family]:
        config |= {"hidden_size": hidden, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
        config["intermediate_size"] = pick([48, 50, 96, 257])
    elif family == "opt":
        config |= {"hidden_size": hidden, "num_attention_heads": heads, "ffn_dim": 4 * hidden}
    else:
        config |= {"n_embd" if family == "gpt2" else "hidden_size": hidden, "n_head": heads}

    keywords = tiling | sometimes(ON_DEVICE) | sometimes(BSH) | sometimes({"fuse_qkv": True})
    strategies = ["shard-over-heads", "shard-over-batch", "replicated-heads", "all-gather-heads"]
    keywords |= sometimes({"group_query_attention": pick(strategies)})
    if family == "llama":
        keywords |= sometimes(pick([FUSED_MLP, {"mlp_out_weight_transpose": True}]))
        keywords |= sometimes({"attn_output_transposed": True}) | sometimes(BATCHING)
    return config, {
        "tp": pick([1, 2, 2, 3, 4, 4, 6, 8, 12]),
        "dtype": pick(["bf16", "f16", "f32"]),
        "quantize": pick([None, None, None, "s8", "f8e4m3fn"]),
        "max_num_seqs": 2 if "continuous_batching" in keywords else pick([1, 4]),
        "neuron_config": keywords,
    }


def copies_kv_heads_into_padding(config, options):
    """Version 0.11, which calls itself 0.10, gives padding heads copies of KV heads. Later versions give zeros."""
    heads, kv_heads, tp = config.get("num_attention_heads"), config.get("num_key_value_heads"), options["tp"]
    return kv_heads and kv_heads < heads and heads % tp and (heads + -heads % tp) % kv_heads == 0


def expected_refusal(config, options):
    """Words of our refusal, for the draws that the library would build into a wrong model."""
    family, tp, experts = config["family"], options["tp"], CONFIGS["mixtral"]["num_local_experts"]
    if options["quantize"] and family in ("bloom", "mixtral"):
        return "^quantize cannot cover"
    if family == "mixtral" and {"attention_layout", "weight_tiling"} & set(options["neuron_config"]):
        return "Mixtral's graph cannot take"
    if family == "mixtral" and experts % tp and tp % experts:
        return "experts of width"
    return None


@pytest.mark.parametrize("seed", range(60))
def test_drawn_case(on_double, tmp_path, tnx_release, seed):
    config, options = draw(seed)
    if refusal := expected_refusal(config, options):
        with pytest.raises(UnsupportedError, match=refusal):
            on_double(differences, tmp_path, config, options)
        return
    try:
        found = on_double(differences, tmp_path, config, options)
        if found and tnx_release < (0, 12) and copies_kv_heads_into_padding(config, options):
            # Only the bytes of the attention's inputs may differ, under their own names and where graphs take them.
            named = [pair for path, pair in found.items() if re.search(r"\.attn_[qkv]_", path)]
            assert all(pair in named and pair[0][:2] == pair[1][:2] for pair in found.values())
            raise Inapplicable("this version pads KV heads otherwise; test_load.py checks our logits for such a case")
        assert found == {}
    except LibraryRefusedError as error:
        raise Inapplicable(f"the ordinary load fails: {error}") from error
