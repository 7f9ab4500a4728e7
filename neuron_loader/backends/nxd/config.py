"""What the libraries on top of NxD make of config.json."""

from collections.abc import Mapping
from typing import Any

# Fields that never reach a graph, and that a fine-tune often changes.
_NOT_IN_GRAPHS = {
    "_name_or_path",
    "bos_token_id",
    "dtype",
    "eos_token_id",
    "torch_dtype",
    "transformers_version",
    "use_cache",
}


def in_graphs(config: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in config.items() if name not in _NOT_IN_GRAPHS}


def without_false_padding(config: dict[str, Any]) -> dict[str, Any]:
    """Prompts are padded with pad_token_id, so one that is no token, such as -1, is left out."""
    if config.get("pad_token_id") is None or config["pad_token_id"] in range(config["vocab_size"]):
        return config
    return {name: value for name, value in config.items() if name != "pad_token_id"}
