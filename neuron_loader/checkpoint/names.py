"""Gives tensors the names that transformers saves a plain text model under. No value changes.

Training wrappers mark names, transformers 5 fuses experts, and a model that takes images nests its text model.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from neuron_loader.checkpoint.types import Checkpoint, SourceTensor
from neuron_loader.families import FAMILIES
from neuron_loader.families.family import ROPE_FIELDS, Family, with_one_position
from neuron_loader.io import limits

# Each is cut out wherever it makes up whole parts of a name.
_WRAPPERS = (
    "_orig_mod.",  # torch.compile
    "module.",  # DDP and DeepSpeed
    "_fsdp_wrapped_module.",  # FSDP
    "_fpw_module.",  # FSDP
    "_checkpoint_wrapped_module.",  # activation checkpointing
    "_forward_module.",  # Lightning
    "pretrained_model.",  # TRL's value head
    "base_model.model.",  # PEFT
    "base_layer.",  # PEFT
)
_ANY_WRAPPER = re.compile(rf"(?<![^.])({'|'.join(map(re.escape, _WRAPPERS))})")
BOOKKEEPING = "._extra_state"  # Transformer Engine's, which holds no weight
_FUSED_EXPERTS = re.compile(r"(.*\.)mlp\.experts\.(gate_up_proj|down_proj)")

Tensors = Mapping[str, SourceTensor]


def unwrapped(name: str) -> str:
    """Remove from a name what wrappers such as DDP and torch.compile added to it."""
    while (shorter := _ANY_WRAPPER.sub("", name)) != name:  # one wrapper can lie inside another's name
        name = shorter
    return name


def renamed(tensors: Tensors, names: Mapping[str, str]) -> dict[str, SourceTensor]:
    """Rename tensors. Any that would come to share a name keep their own, so that neither is lost unnoticed."""
    claims = Counter(names.get(name, name) for name in tensors)
    new = {name: names[name] for name in names if names[name] != name and claims[names[name]] == 1}
    return {
        new.get(name, name): replace(tensor, name=new[name]) if name in new else tensor
        for name, tensor in tensors.items()
    }


def as_transformers_saves(tensors: Tensors, family: Family | None) -> dict[str, SourceTensor]:
    """Return the tensors under the names that `save_pretrained` gives the plain model."""
    kept = {name: tensor for name, tensor in tensors.items() if not name.endswith(BOOKKEEPING)}
    names = " ".join(kept)
    is_wrapped = any(wrapper in names for wrapper in _WRAPPERS)  # far quicker than trying each name
    plain = renamed(kept, {name: unwrapped(name) for name in kept}) if is_wrapped else kept
    if family and "language_model." in names:  # transformers 5 saves a text model under the names that it loaded
        plain = renamed(plain, {name: text_name(name) for name in plain})
    return _unfused(plain, family) if family and family.router else plain


def _unfused(tensors: dict[str, SourceTensor], family: Family) -> dict[str, SourceTensor]:
    """transformers 5 holds a layer's experts in two tensors, and can save them so."""
    result, routers = dict(tensors), {}
    for name, tensor in tensors.items():
        if len(tensor.shape) == 3 and (match := _FUSED_EXPERTS.fullmatch(name)):
            layer, modules = match[1], family.mlp_in if match[2] == "gate_up_proj" else (family.mlp_out,)
            limits.require_few_enough(len(result) + tensor.shape[0] * len(modules), tensor.source.name)
            experts = {part.name: part for part in _experts(tensor, [layer + module for module in modules])}
            if tensor.shape[1] % len(modules) == 0 and experts.keys().isdisjoint(result):
                del result[name]
                result |= experts
                routers[f"{layer}mlp.gate.weight"] = f"{layer}{family.router}.weight"
    return renamed(result, {old: new for old, new in routers.items() if old in result}) if routers else result


def _experts(fused: SourceTensor, modules: list[str]) -> Iterator[SourceTensor]:
    """Views of [experts, outputs, inputs], whose outputs belong to each of `modules` in turn."""
    experts, outputs, _ = fused.shape
    rows = outputs // len(modules)
    for expert in range(experts):
        for index, module in enumerate(modules):
            part = fused.matrix(expert).rows(range(index * rows, (index + 1) * rows))
            yield replace(part, name=f"{module.replace('{}', str(expert))}.weight")


# For a prompt with no image, each of these computes just what its text model does. The values are the text models'
# types where text_config gives none.
_TEXT_FAMILIES = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "idefics3": "llama",
    "internvl": "qwen2",
    "llava": "llama",
    "mistral3": "mistral",
    "qwen2_5_vl": "qwen2_5_vl_text",
    "qwen3_5": "qwen3_5_text",
    "qwen3_vl": "qwen3_vl_text",
    "smolvlm": "llama",
}
# Qwen's VL models give a token three positions. In text all three are equal, and the model is then its family's.
_QWENS_TEXT: dict[str, dict[str, Any]] = {
    "qwen2_5_vl_text": {"model_type": "qwen2", "rope_theta": 1e6, "rms_norm_eps": 1e-5},
    "qwen3_vl_text": {"model_type": "qwen3", "rope_theta": 5e6, "max_position_embeddings": 128000},
}
_FLAT = "qwen2_5_vl"  # as published, it has its text model's fields among its own
_FROM_WRAPPER = ("dtype", "torch_dtype", "eos_token_id", "quantization_config")
_FOR_IMAGES_OR_SOUND = re.compile(
    r"(^|\.)(vision_(tower|model|embedder)|visual|multi_modal_projector|mm_projector|connector"
    r"|audio_tower|embed_(vision|audio))\."
)
_TEXT_MODEL = re.compile(r"^(model\.)?(language_model|text_model)\.(model\.)?")


def is_multimodal(config: Mapping[str, Any]) -> bool:
    """Return whether a config wraps a text model that we can take out of it."""
    kind = str(config.get("model_type"))
    return kind == _FLAT or (kind in _TEXT_FAMILIES and isinstance(config.get("text_config"), dict))


def is_for_text(tensor: str) -> bool:
    """Return whether a tensor is needed for a prompt with no image."""
    return not _FOR_IMAGES_OR_SOUND.search(tensor)


def text_model(config: Mapping[str, Any], tensors: Tensors) -> tuple[dict[str, Any], dict[str, SourceTensor]]:
    """Return the config and tensors that the text model would have if it had been saved alone."""
    kept = {name: tensor for name, tensor in tensors.items() if is_for_text(name)}
    own = renamed(kept, {name: text_name(name) for name in kept})
    return _text_config(config, stores_head="lm_head.weight" in own), own


def text_name(name: str) -> str:
    """Return the name that a tensor or a module has once the text model stands alone."""
    return re.sub(r"^model\.(?=lm_head\b)", "", _TEXT_MODEL.sub("model.", unwrapped(name)))


def nested_spellings(module: str) -> list[str]:
    """Return the names of a text model's module inside a model that also takes images, since and before 4.52."""
    if module == HEAD:
        return [HEAD, f"language_model.{HEAD}"]
    inner = module.removeprefix("model.")
    return [f"{prefix}.{inner}" for prefix in ("model.language_model", "language_model.model", "model.text_model")]


def _text_config(config: Mapping[str, Any], stores_head: bool) -> dict[str, Any]:
    usual, given = _TEXT_FAMILIES[config["model_type"]], config.get("text_config")
    if not isinstance(given, dict):
        given = {field: value for field, value in config.items() if field not in ("model_type", "vision_config")}
    inner = {"model_type": usual, **given}
    if usual in _QWENS_TEXT:
        inner = _as_plain_qwen(inner, _QWENS_TEXT[usual])
    inner |= {field: config[field] for field in _FROM_WRAPPER if config.get(field) is not None}
    if family := FAMILIES.get(str(inner["model_type"])):
        inner["architectures"] = [family.model_class]
    # transformers 4 takes this field from text_config and 5 from the wrapper. Both save a head only if it is untied.
    if stores_head or config.get("tie_word_embeddings") is True:
        inner["tie_word_embeddings"] = not stores_head
    return inner


def _as_plain_qwen(inner: Mapping[str, Any], plain: Mapping[str, Any]) -> dict[str, Any]:
    """Return a Qwen VL model's text config as its plain family's. `plain` has that, and the defaults that differ."""
    config = with_one_position({**plain, **inner, "model_type": plain["model_type"]})
    ropes = (config.get(field) for field in ROPE_FIELDS)
    if "rope_theta" not in inner and any(isinstance(rope, dict) and "rope_theta" in rope for rope in ropes):
        del config["rope_theta"]
    return config


HEAD = "lm_head"


class Naming:
    """Translates the names of a checkpoint's modules, and tells their kinds.

    Modules are named both with and without the family's prefix, and an adapter may differ in that from its base.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._config, self._family = checkpoint.config, FAMILIES[checkpoint.architecture.family]
        self._prefixed = any(name.startswith(self._family.prefix) for name in checkpoint.tensors)
        self.embedding = self._family.embedding

    def in_model(self, module: str) -> str:
        """Return a module's name in transformers' whole language model."""
        return module if module.partition(".")[0] == HEAD else self._family.prefix + self._bare(module)

    def stored(self, module: str) -> str:
        """Return a module's or a tensor's name in this checkpoint."""
        return self.in_model(module) if self._prefixed else self._bare(module)

    def is_embedding(self, module: str) -> bool:
        """Return whether a module is a table of tokens or of positions."""
        family = self._family
        per_layer = family.per_layer_inputs.embedding if family.per_layer_inputs else None
        return self._bare(module) in (family.embedding, family.positions, per_layer)

    def is_inputs_first(self, module: str) -> bool:
        """Return whether a module is a linear layer that is stored as [in, out]."""
        return self._family.inputs_first and module != HEAD and not self.is_embedding(module)

    def has_bias(self, module: str) -> bool:
        """Return whether the family and the config give a linear layer a bias."""
        if module.endswith(self._family.qkv):
            return self._family.has_bias("qkv", self._config)
        return self._family.has_bias("mlp" if ".mlp." in module else "out", self._config)

    def fused_parameter(self, module: str) -> str:
        """Return the parameter that holds a module's weight under transformers 5, which fuses experts."""
        family = self._family
        if family.router and (expert := re.fullmatch(r"(.*\.)\w+\.experts\.\d+(\.\w+)", module)):
            return f"{expert[1]}mlp.experts.{'down_proj' if family.mlp_out.endswith(expert[2]) else 'gate_up_proj'}"
        return f"{module.replace(family.router, 'mlp.gate') if family.router else module}.weight"

    def _bare(self, module: str) -> str:
        return module.removeprefix(self._family.prefix)
