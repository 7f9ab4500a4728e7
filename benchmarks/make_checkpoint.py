"""Write a checkpoint with a real model's shapes and random weights.

python benchmarks/make_checkpoint.py OUT [--shapes llama-3-8b] [--layers N] [--sparse]
"""

import argparse
import json
import math
import os
from pathlib import Path

import ml_dtypes
import numpy as np

_COMMON = {
    "hidden_act": "silu",
    "rms_norm_eps": 1e-5,
    "num_key_value_heads": 8,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_hidden_layers": 32,
}
_LLAMA = {
    **_COMMON,
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
    "bos_token_id": 128000,
    "eos_token_id": 128001,
}
SHAPES = {
    "llama-3-8b": _LLAMA,
    "llama-3-405b": {
        **_LLAMA,
        "hidden_size": 16384,
        "intermediate_size": 53248,
        "num_attention_heads": 128,
        "num_hidden_layers": 126,
    },
    "mixtral-8x7b": {
        **_COMMON,
        "architectures": ["MixtralForCausalLM"],
        "model_type": "mixtral",
        "vocab_size": 32000,
        "max_position_embeddings": 32768,
        "rope_theta": 1e6,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
    "qwen3-235b": {
        **_COMMON,
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "vocab_size": 151936,
        "max_position_embeddings": 40960,
        "rope_theta": 1e6,
        "num_hidden_layers": 94,
        "num_attention_heads": 64,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 1536,
        "norm_topk_prob": True,
    },
}
SHARD_BYTES = 5 * 10**9
RUN = 4 << 20


def tensor_shapes(config):
    hidden, mlp, vocab = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    head = config.get("head_dim", hidden // config["num_attention_heads"])
    queries, kv = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    attention = {"q": (queries, hidden), "k": (kv, hidden), "v": (kv, hidden), "o": (hidden, queries)}
    layer = {f"self_attn.{name}_proj": shape for name, shape in attention.items()}
    if experts := config.get("num_local_experts"):
        layer["block_sparse_moe.gate"] = experts, hidden
        for expert in range(experts):
            for name, shape in {"w1": (mlp, hidden), "w2": (hidden, mlp), "w3": (mlp, hidden)}.items():
                layer[f"block_sparse_moe.experts.{expert}.{name}"] = shape
    elif experts := config.get("num_experts"):
        mlp = config["moe_intermediate_size"]
        layer |= {"mlp.gate": (experts, hidden), "self_attn.q_norm": (head,), "self_attn.k_norm": (head,)}
        for expert in range(experts):
            for name, shape in {"gate": (mlp, hidden), "up": (mlp, hidden), "down": (hidden, mlp)}.items():
                layer[f"mlp.experts.{expert}.{name}_proj"] = shape
    else:
        layer |= {"mlp.gate_proj": (mlp, hidden), "mlp.up_proj": (mlp, hidden), "mlp.down_proj": (hidden, mlp)}
    layer |= {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    shapes = {"model.embed_tokens": (vocab, hidden)}
    for index in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{index}.{name}": shape for name, shape in layer.items()}
    shapes |= {"model.norm": (hidden,), "lm_head": (vocab, hidden)}
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def make_checkpoint(out, config, sparse=False):
    """With `sparse` the weights are holes that read as zeros: no disk, and enough to plan from."""
    out.mkdir(parents=True, exist_ok=True)
    shards, size = [{}], 0
    for name, shape in tensor_shapes(config).items():
        nbytes = 2 * math.prod(shape)
        if size and size + nbytes > SHARD_BYTES:
            shards, size = [*shards, {}], 0
        shards[-1][name] = {"dtype": "BF16", "shape": shape, "data_offsets": [size, size + nbytes]}
        size += nbytes

    # Drawing eight billion values would take minutes, so each run is a random slice of one pool.
    random = np.random.default_rng(0)
    pool = random.normal(0, 0.02, 2 * RUN).astype(ml_dtypes.bfloat16).view(np.uint16)
    homes = {}
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        homes |= dict.fromkeys(shard, name)
        header = json.dumps({"__metadata__": {"format": "pt"}, **shard}).encode()
        header += b" " * (-len(header) % 8)
        elements = sum(math.prod(entry["shape"]) for entry in shard.values())
        with (out / name).open("wb") as file:
            file.write(len(header).to_bytes(8, "little") + header)
            file.truncate(file.tell() + 2 * elements)
            for done in range(0, 0 if sparse else elements, RUN):
                start = random.integers(RUN)
                file.write(pool[start : start + min(RUN, elements - done)])
                if done % (64 * RUN) == 0:
                    _settle(file)
            _settle(file)
    (out / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))
    (out / "config.json").write_text(json.dumps(config, indent=2))
    return out


def _settle(file):
    file.flush()
    os.fdatasync(file.fileno())
    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("--shapes", choices=SHAPES, default="llama-3-8b")
    parser.add_argument("--layers", type=int)
    parser.add_argument("--sparse", action="store_true", help="leave the weights as holes")
    arguments = parser.parse_args()
    if arguments.out.exists() and any(arguments.out.iterdir()):
        parser.error(f"{arguments.out} is not empty")
    shapes = SHAPES[arguments.shapes]
    layers = arguments.layers or shapes["num_hidden_layers"]
    make_checkpoint(arguments.out, {**shapes, "num_hidden_layers": layers}, arguments.sparse)
