"""Reading the JSON in a checkpoint, and recognising files that are not what their names say."""

import json
import re
from typing import Any

from neuron_loader.checkpoint.types import Place
from neuron_loader.errors import InputError
from neuron_loader.units import MiB, format_size

# Kimi-K2, with a trillion parameters, has 140,000 tensors and an index of 13 MB.
MAX_JSON_BYTES = 32 * MiB
MAX_JSON_DEPTH = 32
MAX_TENSORS = 200_000

DOWNLOAD_AGAIN = "Download the file again."

_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?', re.DOTALL)
_BRACKET = re.compile(r"[][{}]")


def read_json(place: Place) -> dict[str, Any]:
    require_within_limit(place.size, place.name)
    raw = place.read(0, place.size)
    refuse_impostor(raw, place.name)
    return parse_json(raw, place.name)


def parse_json(raw: bytes, name: str, remedy: str = "Mend the file, or download it again.") -> dict[str, Any]:
    try:
        text = decode(raw)
        depth = 0
        for bracket in _BRACKET.finditer(_STRING.sub("", text)):
            depth += 1 if bracket.group() in "[{" else -1
            if depth > MAX_JSON_DEPTH:
                raise ValueError(f"it is nested deeper than the limit of {MAX_JSON_DEPTH}")
        data = json.loads(text, object_pairs_hook=_without_contradictions)
        if not isinstance(data, dict):
            raise ValueError("it does not hold an object")
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} cannot be read as JSON: {error}.", remedy) from error
    return data


def decode(raw: bytes) -> str:
    """Text as any editor may have saved it: UTF-8 or UTF-16, with or without a mark, or Windows' old code page."""
    try:
        return raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError:
        return raw.decode("cp1252")


def require_within_limit(size: int, what: str) -> None:
    if size > MAX_JSON_BYTES:
        raise InputError(
            f"{what} is {format_size(size)}, past the limit of {format_size(MAX_JSON_BYTES)}.",
            f"No real model comes near that, so it is probably damaged. {DOWNLOAD_AGAIN}",
        )


def require_few_enough(tensors: int, name: str) -> None:
    if tensors > MAX_TENSORS:
        raise InputError(f"{name} lists {tensors} tensors, past the limit of {MAX_TENSORS}.", DOWNLOAD_AGAIN)


def refuse_impostor(start: bytes, name: str) -> None:
    """Refuse a file whose first bytes show that a download went wrong."""
    if not start:
        raise InputError(f"{name} is empty: its download was cut off.", DOWNLOAD_AGAIN)
    if start.startswith(b"version https://git-lfs"):
        raise InputError(f"{name} is a Git LFS pointer, not the file itself.", "Run `git lfs pull` in its folder.")
    if re.match(rb"(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml|!--)", start, re.IGNORECASE):
        raise InputError(
            f"{name} is a web page (HTML), not the file itself.",
            "Download it again, logged in and from its /resolve/ link, or give the model's hub id instead.",
        )
    if start.startswith(b"GGUF"):
        raise gguf_error(name)


def gguf_error(name: str) -> InputError:
    return InputError(
        f"{name} is a GGUF file, which the Neuron libraries cannot use.",
        "Use the original model's safetensors; --quantize s8 then halves them.",
    )


def _without_contradictions(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    data: dict[str, Any] = {}
    for key, value in pairs:
        if key in data and data[key] != value:
            raise ValueError(f"{key!r} appears twice, with different values")
        data[key] = value
    return data
