"""Small Llama-like checkpoints to prepare, bend and break."""

import json
import re
import shlex

import numpy as np

import neuron_loader
from benchmarks.make_checkpoint import tensor_shapes
from neuron_loader.dtypes import NUMPY, TYPES
from tests.conformance.checkpoint import values

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "vocab_size": 67,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "torch_dtype": "bfloat16",
}
SMALLER = CONFIG | {"hidden_size": 16, "num_attention_heads": 4, "num_hidden_layers": 1}
_NAMES = {NUMPY[name]: name for name in TYPES}


def weights(config=CONFIG, dtype="BF16", salt=""):
    shapes = tensor_shapes(config)
    return {name: values(salt + name, list(shape)).astype(NUMPY[dtype]) for name, shape in shapes.items()}


def eagle_weights(config, dtype="BF16"):
    """As EAGLE's authors publish them: no prefix, no head, and neither a first norm nor a last."""
    tensors = {name.removeprefix("model."): each for name, each in weights(config, dtype, "eagle").items()}
    for name in ("lm_head.weight", "norm.weight", "layers.0.input_layernorm.weight"):
        del tensors[name]
    hidden = config["hidden_size"]
    return tensors | {"fc.weight": values("fc", [hidden, 2 * hidden]).astype(NUMPY[dtype])}


def encode(tensors, edit=lambda header: None, misalign=0):
    header, body = {}, b""
    for name, array in tensors.items():
        offsets = [len(body), len(body) + array.nbytes]
        header[name] = {"dtype": _NAMES[array.dtype], "shape": list(array.shape), "data_offsets": offsets}
        body += array.tobytes()
    edit(header)
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8 + misalign)
    return len(text).to_bytes(8, "little") + text + body


def decode(path):
    raw = path.read_bytes()
    start = 8 + int.from_bytes(raw[:8], "little")
    return {
        name: np.frombuffer(raw[start:][slice(*entry["data_offsets"])], NUMPY[entry["dtype"]]).reshape(entry["shape"])
        for name, entry in json.loads(raw[8:start]).items()
    }


def save(folder, config=CONFIG, tensors=None, shards=1, **changes):
    """`changes` go on top of the config, after the weights are made from it."""
    folder.mkdir(parents=True, exist_ok=True)
    tensors = weights(config) if tensors is None else tensors
    (folder / "config.json").write_text(json.dumps({**config, **changes}))
    if shards == 1:
        (folder / "model.safetensors").write_bytes(encode(tensors))
        return folder
    homes = {name: f"model-{index % shards + 1:05}-of-{shards:05}.safetensors" for index, name in enumerate(tensors)}
    for file in set(homes.values()):
        (folder / file).write_bytes(encode({name: tensors[name] for name in homes if homes[name] == file}))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    return folder


def prepare(model, **keywords):
    """Whatever libraries are installed."""
    return neuron_loader.prepare(model, **{"layout": "tnx", "for_vllm": "none", "compile": "skip", **keywords})


def contents(folder):
    """Every file's bytes, but for the manifest, which names the source."""
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != "neuron_loader.json")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def suggested(error):
    """Return the arguments of each `neuron-prep` command in an error's remedy."""
    return [shlex.split(arguments) for arguments in re.findall(r"neuron-prep (.*)", error.remedy)]


NEEDED = {
    "granitemoehybrid": {"num_local_experts": 0, "position_embedding_type": "rope", "layer_types": ["attention"]},
    "qwen3_5_text": {"partial_rotary_factor": 1},
    "ministral3": {"rope_parameters": {"llama_4_scaling_beta": 0.1, "original_max_position_embeddings": 16}},
}
"""Fields without which a family's config is refused."""
