"""When a model that we cannot load may go to vLLM's own loader, and what the user is told."""

from collections.abc import Mapping
from typing import Any

from neuron_loader.errors import MiscomputedError, NeuronLoaderError, UnworkableError
from neuron_loader.store.manifest import is_prepared
from neuron_loader.vllm import extras
from neuron_loader.vllm.log import STOCK_LOAD

_NONSENSE = "IT MAY SERVE NONSENSE: it does not refuse such a checkpoint, but computes another model from it."


def fall_back(model: str, error: Exception, ours: Mapping[str, Any]) -> str:
    """The warning with which `model` is left to the stock loader. Raises `error` where that would not help."""
    only_we_can_read = is_prepared(model) or model.startswith("s3://")
    if isinstance(error, UnworkableError) or only_we_can_read or extras.lost_on_stock(ours):
        raise error
    cause = error.message if isinstance(error, NeuronLoaderError) else f"{error!r}."
    line = " ".join(f"Cannot take over loading {model}. {cause} {STOCK_LOAD}".split())
    return f"{line} {_NONSENSE}" if isinstance(error, MiscomputedError) else line
