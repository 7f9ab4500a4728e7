"""The files that travel with the weights: the tokenizer, the chat template and the generation config."""

import codecs
import itertools
import json
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase

from neuron_loader.checkpoint.local import TEMPLATE_FOLDER, LocalFile
from neuron_loader.checkpoint.text import DOWNLOAD_AGAIN, refuse_impostor
from neuron_loader.checkpoint.types import Place
from neuron_loader.errors import InputError

_PATTERNS = (
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "tokenizer.model.v[0-9]",
    "tekken.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    f"{TEMPLATE_FOLDER}/*.jinja",
    "generation_config.json",
)


def companion_names(names: Iterable[str]) -> list[str]:
    return sorted(name for name in names if name.count("/") <= 1 and any(fnmatchcase(name, p) for p in _PATTERNS))


def checked(place: Place) -> Place:
    if isinstance(place, LocalFile) and place.name.endswith((".json", ".model")):
        refuse_impostor(place.read(0, 64), place.name)
        if place.name.endswith(".json") and not _ends_as_json(place):
            raise InputError(f"{place.name} is truncated: it does not end as JSON does.", DOWNLOAD_AGAIN)
    return place


def _ends_as_json(file: LocalFile) -> bool:
    return file.read(max(0, file.size - 256), 256).rstrip(b"\0 \t\r\n").endswith(b"}")


def contents(place: Place) -> Iterator[bytes]:
    """The file's bytes. JSON that a Windows editor saved becomes the plain UTF-8 that transformers needs."""
    parts = place.stream(0, place.size)
    first = next(parts, b"")
    whole = itertools.chain([first], parts)
    encoding = json.detect_encoding(first) if place.name.endswith(".json") else "utf-8"
    return whole if encoding == "utf-8" else (text.encode() for text in codecs.iterdecode(whole, encoding, "replace"))
