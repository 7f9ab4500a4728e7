"""tokenizer_config.json in the spelling of transformers 4, which every Neuron library needs."""

from collections.abc import Mapping
from typing import Any

from neuron_loader.errors import InputError

_PLAIN_CLASS = "PreTrainedTokenizerFast"
_USUAL_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_KINDS = {
    "tokenizer_class": (str,),
    "chat_template": (str, list, dict),
    "extra_special_tokens": (list, dict),
    "additional_special_tokens": (list,),
    "model_specific_special_tokens": (dict,),
}


def respelled(config: Mapping[str, Any], templates: Mapping[str, str], name: str) -> dict[str, Any]:
    """`config` as transformers 4.46 and later read it alike. `templates` are those in files of their own, by name."""
    for field, kinds in _KINDS.items():
        if config.get(field) is not None and not isinstance(config[field], kinds):
            raise InputError(
                f"{name}: {field} is {config[field]!r:.80}, which transformers cannot use.",
                "Mend the file, or take the tokenizer from elsewhere with --tokenizer.",
            )
    return _with_templates(_with_special_tokens(_with_class(dict(config))), templates)


def _with_class(config: dict[str, Any]) -> dict[str, Any]:
    """Version 5 keeps the whole tokenizer in tokenizer.json, where 4's class for a family would rebuild parts of it.

    LlamaTokenizer, for one, would look for a tokenizer.model, and add a first token that was not asked for.
    """
    is_plain = config.get("backend") == "tokenizers" and not config.get("auto_map")
    if is_plain or config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = _PLAIN_CLASS
        config.setdefault("model_input_names", ["input_ids", "attention_mask"])  # 4 would add token_type_ids
        config["add_prefix_space"] = None  # with any other value, 4.57 overrules tokenizer.json
    return config


def _with_special_tokens(config: dict[str, Any]) -> dict[str, Any]:
    """In version 5 `extra_special_tokens` lists the tokens with no name. In 4 it holds those that have one."""
    if isinstance(config.get("extra_special_tokens"), list):
        listed = config.get("additional_special_tokens") or []
        if unnamed := listed + [token for token in config.pop("extra_special_tokens") if token not in listed]:
            config["additional_special_tokens"] = unnamed
    if config.get("backend") == "tokenizers":
        named = {
            field: token
            for field, token in (config | (config.pop("model_specific_special_tokens", None) or {})).items()
            if field.endswith("_token") and field not in _USUAL_TOKENS and isinstance(token, str)
        }
        if named:
            config["extra_special_tokens"] = (config.get("extra_special_tokens") or {}) | named
    return config


def _with_templates(config: dict[str, Any], templates: Mapping[str, str]) -> dict[str, Any]:
    """Later versions prefer a template in a file of its own, and 4.46 does not look for one."""
    if list(templates) == ["default"]:
        config["chat_template"] = templates["default"]
    elif templates:
        config["chat_template"] = [{"name": name, "template": template} for name, template in templates.items()]
    return config
