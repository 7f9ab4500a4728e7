"""Validates a safetensors header. The `safetensors` package reads only whole local files, and names none in errors."""

from itertools import pairwise
from typing import Any

from neuron_loader.checkpoint import limits, text
from neuron_loader.checkpoint.types import Place, SourceTensor, row_major
from neuron_loader.dtypes import TYPES
from neuron_loader.errors import InputError, UnsupportedError

MAX_DIMENSIONS = 8


def read_safetensors(place: Place) -> dict[str, SourceTensor]:
    """Every tensor, in file order. Together they cover the data exactly once."""
    start = place.read(0, 64)
    text.refuse_impostor(start, place.name)
    length = int.from_bytes(start[:8], "little")
    if len(start) > 8 and not start[8:].lstrip().startswith(b"{"):
        raise _damaged(place, "it does not begin with a safetensors header")
    what = f"The header of {place.name}"
    limits.require_size(length, what)
    if 8 + length > place.size:
        raise _cut_off(place, 8 + length)
    header = text.parse_json(text.read_to_parse(place, 8, length, what), what, text.DOWNLOAD_AGAIN)
    header.pop("__metadata__", None)
    limits.require_few_enough(len(header), place.name)

    tensors = [_tensor(name, entry, place, 8 + length) for name, entry in header.items()]
    tensors.sort(key=lambda tensor: (tensor.offset, tensor.nbytes))
    for before, tensor in pairwise(tensors):
        if tensor.offset < before.offset + before.nbytes:
            raise _damaged(place, f"tensor {tensor.name} overlaps {before.name}")
    end = 8 + length
    for tensor in tensors:
        if tensor.offset > end:
            raise _damaged(place, f"no tensor owns the bytes before {tensor.name}")
        end += tensor.nbytes
    if end > place.size:
        raise _cut_off(place, end)
    if end < place.size:
        raise _damaged(place, f"{place.size - end} bytes follow its last tensor")
    return {tensor.name: tensor for tensor in tensors}


def are_counts(values: object) -> bool:
    """Whether `values` could be a shape, strides or offsets."""
    return (
        isinstance(values, list | tuple)
        and len(values) <= MAX_DIMENSIONS
        and all(type(value) is int and 0 <= value < 1 << 63 for value in values)
    )


def _tensor(name: str, entry: Any, place: Place, data_start: int) -> SourceTensor:
    fields = entry if isinstance(entry, dict) else {}
    dtype, shape, offsets = fields.get("dtype"), fields.get("shape", False), fields.get("data_offsets", False)
    if not (isinstance(dtype, str) and are_counts(shape) and are_counts(offsets) and len(offsets) == 2):
        raise _damaged(place, f"tensor {name} lacks a sound dtype, shape or data_offsets")
    begin, end = offsets
    if dtype not in TYPES:
        raise UnsupportedError(
            f"{place.name}: tensor {name} has the unknown dtype {dtype}.", "Use a bf16, f16 or f32 checkpoint."
        )
    tensor = SourceTensor(name, place, data_start + begin, dtype, tuple(shape), row_major(tuple(shape)))
    if end - begin != tensor.nbytes:
        raise _damaged(place, f"tensor {name} has {end - begin} bytes, but {dtype} {shape} takes {tensor.nbytes}")
    return tensor


def _damaged(place: Place, cause: str) -> InputError:
    return InputError(f"{place.name} is damaged: {cause}.", text.DOWNLOAD_AGAIN)


def _cut_off(place: Place, needed: int) -> InputError:
    return InputError(
        f"{place.name} is truncated: it has {place.size} bytes and needs {needed}, so its download was cut off.",
        text.DOWNLOAD_AGAIN,
    )
