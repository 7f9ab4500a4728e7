"""One file for each model family, found by the `model_type` in its config. Such a file defines `FAMILY`."""

from importlib import import_module
from pkgutil import iter_modules

from neuron_loader.families.family import Family

_SHARED = ("config", "disguise", "family", "features", "layers", "overrides", "traits")

FAMILIES: dict[str, Family] = {
    module.name: import_module(f"{__name__}.{module.name}").FAMILY
    for module in iter_modules(__path__)
    if module.name not in _SHARED
}

BUFFERS = ("*rotary_emb.inv_freq", "*rotary_emb.*_cached", "*.attn.bias", "*.attn.masked_bias")
"""Saved by old versions of transformers, and computed from the config by everything that runs the model."""
