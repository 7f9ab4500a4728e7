"""Uses what release 0.2 stored for Gemma 3, which it ran under the library's class, within the sliding window.

Those graphs take the same weights and inputs as our decoder's, so they stay in use wherever the cache has them.
"""

from collections.abc import Mapping
from typing import Any

from neuron_loader.backends.nxdi.decoder.options import KEYWORD

NORMS_PLUS_ONE = "norms_plus_one"
"""In the storage of a folder for NxD Inference 0.9: each norm's weight has its offset added already."""


def changed_traits(storage: Mapping[str, Any]) -> dict[str, Any]:
    """Return the traits in which a model that is stored this way differs from its family."""
    return {"norm_offset": 0.0} if NORMS_PLUS_ONE in storage else {}


def gemma_3_key_fields(key_fields: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the cache-key fields under which that release kept these graphs, if they are a Gemma 3's."""
    if key_fields["model"]["model_type"] != "gemma3_text":
        return None
    keywords = {name: it for name, it in key_fields["neuron_config"].items() if name not in (KEYWORD, NORMS_PLUS_ONE)}
    return {**key_fields, "neuron_config": keywords | {"layer_boundary_markers": True}}
