"""Saves the models of `tests.support.recorded`. Run it as a module, with transformers 5 and peft installed."""

import json
import shutil

import numpy as np
import peft
import torch
import transformers

from tests.support import traffic
from tests.support.recorded import ADAPTED, REQUESTS, SAVES, VOCAB

LOCAL, GLOBAL, RECURRENT = "sliding_attention", "full_attention", "linear_attention"
TEXT = {"vocab_size": VOCAB, "hidden_size": 16, "intermediate_size": 10, "num_attention_heads": 6, "head_dim": 4}
TINY = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}


def layers(*kinds):
    return {"layer_types": list(kinds), "num_hidden_layers": len(kinds)}


def ropes(local_theta, **of_global_layers):
    return {LOCAL: {"rope_type": "default", "rope_theta": local_theta}, GLOBAL: of_global_layers}


def recurrence(*sizes):
    fields = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim", "conv_kernel_dim")
    return {f"linear_{field}": size for field, size in zip(fields, sizes, strict=True)}


GEMMA = {**TEXT, "num_key_value_heads": 2, "global_head_dim": 8, "sliding_window": 5}
# A head this small often reads almost zero, and with the usual epsilon its norm would blow rounding errors up.
QWEN = {**TEXT, "num_key_value_heads": 2, "head_dim": 8, "rms_norm_eps": 0.02}
CONFIGS = {
    "gemma4": {
        "text_config": {
            **GEMMA,
            **layers(LOCAL, GLOBAL, LOCAL, LOCAL, GLOBAL),
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
            "hidden_size_per_layer_input": 5,
            "rms_norm_eps": 0.01,
            "vocab_size_per_layer_input": VOCAB + 2,
            "final_logit_softcapping": 2.5,
        },
        "vision_config": {
            **TINY,
            "head_dim": 4,
            "num_key_value_heads": 1,
            "patch_size": 2,
            "position_embedding_size": 4,
        },
        "audio_config": {**TINY, "output_proj_dims": 4, "subsampling_conv_channels": [4, 4]},
    },
    "gemma4_text": {
        **GEMMA,
        **layers(GLOBAL, LOCAL, LOCAL),  # the last becomes global
        "attention_k_eq_v": True,
        "num_global_key_value_heads": 1,
        "hidden_size_per_layer_input": 0,
        "tie_word_embeddings": False,
        "rms_norm_eps": 0.01,
        "sliding_window": 16,
        "rope_parameters": ropes(30.0, rope_type="proportional", partial_rotary_factor=0.6, rope_theta=9.0),
    },
    "gemma4_unified": {
        "text_config": {
            **GEMMA,
            **layers(GLOBAL, LOCAL, GLOBAL),
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 3,
            "num_kv_shared_layers": 1,
            "sliding_window": 2,
            "rope_parameters": ropes(7.0, rope_type="linear", factor=3.0, rope_theta=50.0),
        },
        "vision_config": {"mm_embed_dim": 4, "mm_posemb_size": 2, "output_proj_dims": 4, "patch_size": 1},
    },
    "qwen3_5": {
        "text_config": {
            **QWEN,
            **layers(RECURRENT, GLOBAL, RECURRENT),
            **recurrence(2, 6, 4, 3, 4),
            "rope_parameters": {"rope_theta": 40.0, "mrope_section": [1, 0, 0], "mrope_interleaved": True},
        },
        "vision_config": {"depth": 1, "hidden_size": 4, "intermediate_size": 4, "num_heads": 1, "patch_size": 1}
        | {"num_position_embeddings": 4, "out_hidden_size": 16},
    },
    "qwen3_5_text": {
        **QWEN,
        **recurrence(3, 6, 5, 4, 2),
        "num_hidden_layers": 3,
        "full_attention_interval": 2,
        "tie_word_embeddings": True,
        "rope_parameters": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 100}
        | {"rope_theta": 90.0, "partial_rotary_factor": 0.75, "mrope_section": [1, 1, 1]},
    },
}


def randomise(tensors, norms_add_one=False):
    """Make every weight matter. Some recurrent heads remember a hundred tokens, and others forget at once."""
    for name, tensor in tensors:
        if name.endswith("A_log"):
            tensor.data.copy_(torch.linspace(-5, 3, len(tensor)))
        elif tensor.ndim > 1:
            tensor.data.normal_(0, tensor.shape[-1] ** -0.5)
        elif tensor.ndim:
            tensor.data.normal_(0 if norms_add_one and "linear_attn" not in name else 0.7, 0.2)


def logits(model):
    return np.vstack([traffic.alone(model.eval(), request) for request in REQUESTS])


def record(name, fields):
    folder, config = SAVES / name, transformers.AutoConfig.for_model(name, **fields)
    shutil.rmtree(folder, ignore_errors=True)
    torch.manual_seed(0)
    kind = transformers.AutoModelForImageTextToText if config.sub_configs else transformers.AutoModelForCausalLM
    model = kind.from_config(config)
    randomise(model.state_dict().items(), norms_add_one=name.startswith("qwen"))
    model.save_pretrained(folder / "base")
    model = kind.from_pretrained(folder / "base")
    np.save(folder / "logits.npy", logits(model))
    if name in ADAPTED:
        np.save(folder / "bfloat16.npy", logits(kind.from_pretrained(folder / "base", dtype=torch.bfloat16)))
        targets = r".*language_model.*(_proj(_\w+)?|_gate|_projection|embed_tokens_per_layer)"
        model = peft.get_peft_model(model, peft.LoraConfig(r=1, lora_alpha=0.5, target_modules=targets))
        randomise((key, tensor) for key, tensor in model.named_parameters() if "lora_" in key)
        model.save_pretrained(folder / "adapter", save_embedding_layers=False)
        np.save(folder / "adapted.npy", logits(model))
        (folder / "adapter/README.md").unlink()  # it and the config hold this machine's paths
        file = folder / "adapter/adapter_config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"base_model_name_or_path": "base"}, indent=2))


if __name__ == "__main__":
    for name, fields in CONFIGS.items():
        record(name, fields)
