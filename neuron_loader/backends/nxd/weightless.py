"""Keeps the models that NxD builds for tracing out of memory.

Their weights are pages that nobody has touched, which cost nothing, until the library fills a KV cache with zeros or
casts a weight. Both get untouched pages here instead. No graph changes, because parameters are a graph's inputs.
"""

import math
import mmap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from neuron_loader.units import MiB

_LEAST_BYTES = MiB


@contextmanager
def weightless_tracing() -> Iterator[None]:
    """Every model that is added to a `ModelBuilder` meanwhile will be built within `untouched_pages`."""
    from neuronx_distributed.trace.model_builder import ModelBuilder

    add = ModelBuilder.add

    def add_weightless(builder: Any, key: str, model_instance: Any, *arguments: Any, **keywords: Any) -> Any:
        model_instance.load_module = untouched_pages()(model_instance.load_module)
        return add(builder, key, model_instance, *arguments, **keywords)

    with patch.object(ModelBuilder, "add", add_weightless):
        yield


@contextmanager
def untouched_pages() -> Iterator[None]:
    """Large `torch.zeros` take no memory until written, and a large parameter that is cast becomes such zeros."""
    import torch

    zeros, to = torch.zeros, torch.nn.Parameter.to

    def lazily(shape: Sequence[int], dtype: Any, device: Any) -> Any:
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes < _LEAST_BYTES or torch.device(device).type != "cpu":
            return None
        return torch.frombuffer(mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE), dtype=dtype).view(shape)

    def lazy_zeros(*arguments: Any, **keywords: Any) -> Any:
        if keywords.keys() <= {"size", "dtype", "device"}:
            like = zeros(*arguments, **keywords | {"device": "meta"})
            device = keywords.get("device") or torch.get_default_device()
            if (tensor := lazily(like.shape, like.dtype, device)) is not None:
                return tensor
        return zeros(*arguments, **keywords)

    def lazy_to(parameter: Any, *arguments: Any, **keywords: Any) -> Any:
        match [*arguments, *keywords.values()]:
            case [torch.dtype() as dtype] if dtype != parameter.dtype:
                if (tensor := lazily(parameter.shape, dtype, parameter.device)) is not None:
                    return tensor
        return to(parameter, *arguments, **keywords)

    with patch.object(torch, "zeros", lazy_zeros), patch.object(torch.nn.Parameter, "to", lazy_to):
        yield
