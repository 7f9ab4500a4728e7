"""The text model inside a checkpoint that also takes images."""

import re
from collections.abc import Mapping
from typing import Any

from neuron_loader.checkpoint.renames import Tensors, renamed, unwrapped
from neuron_loader.checkpoint.types import SourceTensor
from neuron_loader.families import FAMILIES

# For a prompt with no image, each of these computes just what its text model does. The values are the text models'
# types where text_config gives none.
_WRAPPERS = {
    "gemma3": "gemma3_text",
    "idefics3": "llama",
    "internvl": "qwen2",
    "llava": "llama",
    "mistral3": "mistral",
    "smolvlm": "llama",
}
_FROM_WRAPPER = ("dtype", "torch_dtype", "eos_token_id", "quantization_config")
_FOR_IMAGES = re.compile(r"(^|\.)(vision_tower|vision_model|multi_modal_projector|connector)\.")
_TEXT_MODEL = re.compile(r"^(model\.)?(language_model|text_model)\.(model\.)?")


def is_multimodal(config: Mapping[str, Any]) -> bool:
    inner = config.get("text_config")
    return str(config.get("model_type")) in _WRAPPERS and isinstance(inner, dict)


def is_for_text(tensor: str) -> bool:
    return not _FOR_IMAGES.search(tensor)


def text_model(config: Mapping[str, Any], tensors: Tensors) -> tuple[dict[str, Any], dict[str, SourceTensor]]:
    """The config and tensors that the text model would have if it had been saved alone."""
    kept = {name: tensor for name, tensor in tensors.items() if is_for_text(name)}
    own = renamed(kept, {name: _text_name(name) for name in kept})
    return _text_config(config, stores_head="lm_head.weight" in own), own


def _text_name(tensor: str) -> str:
    return re.sub(r"^model\.lm_head\.", "lm_head.", _TEXT_MODEL.sub("model.", unwrapped(tensor)))


def _text_config(config: Mapping[str, Any], stores_head: bool) -> dict[str, Any]:
    inner = {"model_type": _WRAPPERS[config["model_type"]], **config["text_config"]}
    inner |= {field: config[field] for field in _FROM_WRAPPER if config.get(field) is not None}
    if family := FAMILIES.get(str(inner["model_type"])):
        inner["architectures"] = [family.model_class]
    # transformers 4 takes this field from text_config and 5 from the wrapper. Both save a head only if it is untied.
    if stores_head or config.get("tie_word_embeddings") is True:
        inner["tie_word_embeddings"] = not stores_head
    return inner
