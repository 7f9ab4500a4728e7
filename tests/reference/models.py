"""Checkpoints to run, and what transformers makes of them."""

import shutil
from pathlib import Path

import pytest
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import WhitespaceSplit

from neuron_loader.checkpoint.safetensors_file import read_safetensors
from neuron_loader.io.local import LocalFile
from tests.conformance.checkpoint import write_checkpoint
from tests.support.downloads import SMOLLM, download

WORDS = "abcdefghijklmnop"

_SMALL = {"hidden_size": 48, "intermediate_size": 96, "num_attention_heads": 6, "num_key_value_heads": 2}
_SIZES = {
    "gemma3_text": {**_SMALL, "head_dim": 16, "query_pre_attn_scalar": 16, "num_hidden_layers": 7},
    "gemma2": {**_SMALL, "head_dim": 16},
    "glm4": {**_SMALL, "head_dim": 16, "pad_token_id": 0, "eos_token_id": 2},
    "granitemoehybrid": {**_SMALL, "shared_intermediate_size": 60, "num_local_experts": 0, "mamba_n_heads": 2}
    | {"position_embedding_type": "rope", "layer_types": ["attention"] * 2},
    "bloom": {"hidden_size": 48, "n_head": 6},
    "opt": {"hidden_size": 48, "word_embed_proj_dim": 48, "ffn_dim": 96, "num_attention_heads": 6},
    "gpt2": {"n_embd": 48, "n_head": 6},
    "mixtral": {**_SMALL, "num_local_experts": 4},
    "phi3": {**_SMALL, "pad_token_id": 0, "eos_token_id": 2},
    "smollm3": {**_SMALL, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
    "qwen3": {**_SMALL, "head_dim": 16},
    "qwen3_moe": {**_SMALL, "moe_intermediate_size": 24, "num_experts": 4, "num_experts_per_tok": 2}
    | {"norm_topk_prob": True, "head_dim": 8},
}
OTHER_NAMES = {
    "phi3": ("phi3", {}),
    "phi3 with a window": ("phi3", {"sliding_window": 8}),
    "nemo": ("mistral", {"sliding_window": None, "head_dim": 12}),
    "linear rope": ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
    "dynamic rope": ("llama", {"rope_scaling": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 32}),
}
"""Models whose config a library is not given as it is, each with its family and fields."""


def random_checkpoint(path, family, dtype="float32", **fields):
    """Save a tiny model in which every weight matters, norms and biases too, and return it."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    fields = {"num_hidden_layers": 2, "vocab_size": 72, **_SIZES.get(family, _SMALL), **fields}
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **fields))
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.ndim == 2:
            weight.data.normal_(0, weight.shape[1] ** -0.5, generator=generator)
        else:
            weight.data.normal_(name.endswith("weight"), 0.2, generator=generator)
            if family.startswith("gemma"):  # its norms add 1
                weight.data -= 1
    model.to(getattr(torch, dtype)).save_pretrained(path)
    return model.eval()


def talking_checkpoint(path, family, **fields):
    """A `random_checkpoint` with a real tokenizer, for a server. It never ends a text."""
    random_checkpoint(path, family, **{"vocab_size": 49152, "eos_token_id": None, **fields})
    for file in Path(downloaded(SMOLLM)).glob("tokenizer*"):
        shutil.copy(file, path)
    return path


def continuations(source, prompts, count):
    """transformers' greedy text after each prompt."""
    tokenizer = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(source)
    model = from_pretrained(source)
    return [tokenizer.decode(greedy(model, tokenizer(prompt).input_ids, count)) for prompt in prompts]


def from_pretrained(name):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("torch")
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32").eval()
    if getattr(model.config, "attn_logit_softcapping", None):  # the usual attention leaves the cap out
        model.set_attn_implementation("eager")
    return model


def logits_of(model, token_ids):
    import torch

    with torch.no_grad():
        return model(torch.tensor([token_ids])).logits[0].float().numpy()


def greedy(model, token_ids, count):
    import torch

    output = model.generate(torch.tensor([token_ids]), max_new_tokens=count, do_sample=False)
    return output[0, len(token_ids) :].tolist()


def downloaded(name):
    """A real model's folder in the hub's cache. Skips the test if it cannot be had."""
    try:
        return download(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")


def tiny_llama(path, heads=4, kv_heads=2, **fields):
    """A one-layer checkpoint with a tokenizer of 16 words, made without torch."""
    hidden, keys, mlp, layer = 8 * heads, 8 * kv_heads, 24, "model.layers.0"
    config = {
        "model_type": "llama",
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": 1,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": len(WORDS),
        "eos_token_id": None,
        **fields,
    }
    shapes = {
        **dict.fromkeys(("model.embed_tokens", "lm_head"), (config["vocab_size"], hidden)),
        **dict.fromkeys(("model.norm", f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"), (hidden,)),
        **{f"{layer}.self_attn.{name}_proj": (keys if name in "kv" else hidden, hidden) for name in "qkvo"},
        **dict.fromkeys((f"{layer}.mlp.gate_proj", f"{layer}.mlp.up_proj"), (mlp, hidden)),
        f"{layer}.mlp.down_proj": (hidden, mlp),
    }
    tensors = {f"{name}.weight": shape for name, shape in shapes.items()}
    write_checkpoint({"config": config, "source_dtype": "BF16", "tensors": tensors}, path)
    tokenizer = Tokenizer(WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token=WORDS[0]))
    tokenizer.pre_tokenizer = WhitespaceSplit()
    tokenizer.save(str(path / "tokenizer.json"))
    return path


def overwrite(path, name, value):
    """Put a NumPy scalar in place of the first element of a tensor in a file."""
    offset = read_safetensors(LocalFile(path))[name].offset
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(value.tobytes())
