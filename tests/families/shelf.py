"""Widely used open models, as checkpoints that have real headers and holes for weights.

In a tensor's name in shelf.json, {N} stands for each of 0 to N-1. `want` is "accept" (by some layout), "refuse" or
"either". `facts` says whether a row was read from the model's config, derived from a sibling's, or recalled.
"""

import itertools
import json
import math
import re
from pathlib import Path

from neuron_loader.dtypes import NUMPY

MODELS = {model["name"]: model for model in json.loads(Path(__file__).with_suffix(".json").read_text())}


def build(name, folder):
    config, tensors = MODELS[name]["config"], MODELS[name]["tensors"]
    if "num_experts" in config:  # two layers say as much as 94, which have 36,000 tensors
        config = config | {"num_hidden_layers": 2}
        tensors = {re.sub(r"layers\.\{\d+\}", "layers.{2}", pattern): kind for pattern, kind in tensors.items()}
    header, end = {}, 0
    for pattern, (dtype, shape) in tensors.items():
        for tensor in _names(pattern):
            start, end = end, end + NUMPY[dtype].itemsize * math.prod(shape)
            header[tensor] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(file.tell() + end)
    for file_name, document in {"config.json": config, **MODELS[name].get("files", {})}.items():
        (folder / file_name).write_text(json.dumps(document))
    return folder


def _names(pattern):
    counts = [range(int(count)) for count in re.findall(r"\{(\d+)\}", pattern)]
    template = re.sub(r"\{\d+\}", "{}", pattern)
    return (template.format(*indexes) for indexes in itertools.product(*counts))
