"""The script that a careful user would write: transformers-neuronx's files for a Llama, a tensor at a time.

It holds one layer's output, because safetensors writes a file from whole tensors. It handles only sizes that divide.
"""

import argparse
import json
import re
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file

# For each source module: its key, the key of its scales, and whether ranks share its outputs or its inputs.
LINEAR = {
    "q_proj": ("attn_q_weight", "attn_q_scales", "outputs"),
    "k_proj": ("attn_k_weight", "attn_k_scales", "outputs"),
    "v_proj": ("attn_v_weight", "attn_v_scales", "outputs"),
    "o_proj": ("attn_out_weight", "attn_out_scales", "inputs"),
    "gate_proj": ("extra_parameter0", "extra_parameter1", "outputs"),
    "up_proj": ("extra_parameter2", "extra_parameter3", "outputs"),
    "down_proj": ("extra_parameter4", "extra_parameter5", "inputs"),
    "lm_head": ("lm_head_weight", None, "outputs"),
}
NORMS = {
    "input_layernorm": "pre_attn_ln_weight",
    "post_attention_layernorm": "pre_mlp_ln_weight",
    "norm": "ln_f_weight",
}


def with_safetensors(checkpoint):
    for name, file in json.loads((checkpoint / "model.safetensors.index.json").read_text())["weight_map"].items():
        with safe_open(checkpoint / file, "pt") as shard:  # opened afresh, so that pages it has read are let go
            yield name, shard.get_tensor(name)


def with_runai(checkpoint):
    from runai_model_streamer import SafetensorsStreamer

    with SafetensorsStreamer() as streamer:
        for file in sorted(checkpoint.glob("*.safetensors")):
            streamer.stream_file(str(file))
            yield from streamer.get_tensors()


def shares(module, tensor, tp, quantize):
    if module in NORMS:
        return {NORMS[module]: [tensor.float() for _ in range(tp)]}
    key, scales_key, shared = LINEAR[module]
    result = {}
    if quantize and scales_key:
        tensor = tensor.float()
        scales = tensor.abs().amax(1, keepdim=True) / 127
        tensor = tensor.div_(scales).round_().to(torch.int8)
        parts = scales.flatten().chunk(tp) if shared == "outputs" else [scales.flatten()] * tp
        result[scales_key] = [part.clone() for part in parts]
    elif key.startswith("extra"):
        result[scales_key] = [torch.zeros(0)]
    parts = [part.T for part in tensor.chunk(tp, 0)] if shared == "outputs" else tensor.chunk(tp, 1)
    return {**result, key: [part.contiguous() for part in parts]}


def convert(tensors, out, tp, quantize):
    out.mkdir()
    waiting = {}
    for name, tensor in tensors:
        module, layer = name.split(".")[-2], re.search(r"layers\.(\d+)", name)
        if module == "embed_tokens":
            save_file({name: tensor}, out / "host_embedding.safetensors")
            continue
        file, modules = (f"decoder_layer_{layer[1]}.safetensors", 9) if layer else ("DecoderLMHead.safetensors", 2)
        waiting.setdefault(file, []).append(shares(module, tensor, tp, quantize))
        if len(waiting[file]) == modules:
            keyed = (item for done in waiting.pop(file) for item in done.items())
            save_file({f"{key}*{rank}": part for key, parts in keyed for rank, part in enumerate(parts)}, out / file)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--tp", type=int, default=2)
    parser.add_argument("--s8", action="store_true")
    parser.add_argument("--runai", action="store_true", help="read with Run:ai Model Streamer")
    arguments = parser.parse_args()
    reader = with_runai if arguments.runai else with_safetensors
    convert(reader(arguments.checkpoint), arguments.out, arguments.tp, arguments.s8)
