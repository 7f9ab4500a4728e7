"""The settings in AWS's guides and tests, planned for models of the real widths. Each row names its source."""

import json
import math
from functools import cache
from pathlib import Path

import pytest

from benchmarks.make_checkpoint import SHAPES, tensor_shapes
from neuron_loader import InputError
from neuron_loader.backends import make_plan
from neuron_loader.checkpoint import open_checkpoint
from neuron_loader.options.resolve import resolve_for
from neuron_loader.options.stack import HostInfo
from tests.families import shelf

RECIPES = {recipe["name"]: recipe for recipe in json.loads(Path(__file__).with_name("recipes.json").read_text())}
REFUSED = {
    **dict.fromkeys((name for name in RECIPES if name.startswith("qwen3-235b")), "attention_dp_degree"),
    **dict.fromkeys((name for name in RECIPES if "lora" in name), "lora_config"),
    **dict.fromkeys(("llama4-scout-default", "llama4-scout-tuned"), "llama4"),
    "gpt-oss-120b": "gpt_oss|mxfp4",
    "gemma3-perf_bs1": "own decoder.* does not take .*kernel",
    "guide-medusa": "is_medusa",
    "vllm-online-buckets": "token_generation_buckets ends at 768",  # it would fail at the 769th token
}
ACCEPTED = [name for name in RECIPES if name not in REFUSED]

_ON_THE_SHELF = {
    "Gemma-3-27B": "google/gemma-3-27b-it",
    "Llama-4-Scout": "meta-llama/Llama-4-Scout-17B-16E-Instruct",
    "Qwen3-235B-A22B": "Qwen/Qwen3-235B-A22B",
    "Qwen3-32B": "Qwen/Qwen3-32B",
    "TinyLlama-1.1B": "TinyLlama/TinyLlama-1.1B-Chat-v1.0",
    "gpt-oss-120b": "openai/gpt-oss-20b",
}
_SIZES = ("hidden_size", "intermediate_size", "num_attention_heads")
_LLAMAS = {
    "Llama-3.2-1B": (2048, 8192, 32),
    "Llama-3.2-3B": (3072, 8192, 24),
    "Llama-3.1-8B": (4096, 14336, 32),
    "Llama-3.x-70B": (8192, 28672, 64),
    "Llama-3.1-405B": (16384, 53248, 128),
}


def hollow(folder, config, shapes):
    """A checkpoint with holes for weights."""
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.truncate(file.write(len(text).to_bytes(8, "little") + text) + end)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    @cache
    def model(name):
        folder = tmp_path_factory.mktemp("model")
        if name in _ON_THE_SHELF:
            return shelf.build(_ON_THE_SHELF[name], folder)
        config = SHAPES["llama-3-8b"] | dict(zip(_SIZES, _LLAMAS[name], strict=True)) | {"num_hidden_layers": 3}
        return hollow(folder, config, tensor_shapes(config))

    def eagle_for(target):
        like = json.loads((target / "config.json").read_text())
        config = (
            SHAPES["llama-3-8b"] | {name: like[name] for name in (*_SIZES, "vocab_size")} | {"num_hidden_layers": 1}
        )
        shapes = {name: shape for name, shape in tensor_shapes(config).items() if ".layers." in name}
        del shapes["model.layers.0.input_layernorm.weight"]
        shapes["fc.weight"] = like["hidden_size"], 2 * like["hidden_size"]
        return hollow(tmp_path_factory.mktemp("eagle"), config, shapes)

    def outcome(recipe):
        target, draft = model(recipe["model"].removesuffix("-FP8")), recipe.get("draft")
        if draft:
            draft = model(draft.split(",")[0]) if draft.startswith("Llama") else eagle_for(target)
        checkpoint = open_checkpoint(target, draft=draft)
        options = {"layout": "nxdi", "tp": recipe["tp"], "neuron_config": recipe["settings"]}
        settings = resolve_for(HostInfo(), checkpoint, options).settings
        return settings, make_plan(checkpoint, settings)

    return outcome


def test_the_count():
    assert (len(ACCEPTED), len(RECIPES)) == (30, 42)


@pytest.mark.parametrize("name", ACCEPTED)
def test_a_recipe_is_taken_as_it_is_written(outcome, name):
    settings, plan = outcome(RECIPES[name])
    assert settings.neuron_config.items() >= RECIPES[name]["settings"].items()
    assert any("draft" in output.file + output.key for output in plan.outputs) == ("draft" in RECIPES[name])
    assert any(output.dtype == "F8_E4M3" for output in plan.outputs) == ("fp8" in name)


@pytest.mark.parametrize("name", REFUSED)
def test_the_rest_are_refused_by_name(outcome, name):
    with pytest.raises(InputError, match=REFUSED[name]):
        outcome(RECIPES[name])
