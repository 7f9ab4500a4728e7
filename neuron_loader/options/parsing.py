"""Parses the values of options. Each parser takes the value and its flag, and accepts its own result too."""

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from neuron_loader.errors import InputError
from neuron_loader.families.overrides import rope_fields
from neuron_loader.units import parse_size

Parser = Callable[[Any, str], Any]


class VllmKeywords(dict[str, Any]):
    """A `neuron_config` that a running vLLM gave. It is complete, so no preset of ours goes under it."""


def _wrong(value: object, flag: str, remedy: str) -> InputError:
    return InputError(f"{flag} is {value!r}.", remedy)


def text(value: object, flag: str) -> str:
    """Return a string."""
    if not isinstance(value, str):
        raise _wrong(value, flag, "Give a string.")
    return value


def texts(value: object, flag: str) -> tuple[str, ...]:
    """Return one string or several, as a tuple."""
    return tuple(text(each, flag) for each in (value if isinstance(value, list | tuple | set) else [value]))


def path(value: object, flag: str) -> object:
    """Return a path or a string as it is, since only a string can be a hub id."""
    if not isinstance(value, str | os.PathLike):
        raise _wrong(value, flag, "Give a string or a path.")
    return value


def release(value: object, flag: str) -> str:
    """Return the first two numbers of a version."""
    if not (match := re.fullmatch(r"(\d+\.\d+)(\.\S+)?", text(value, flag))):
        raise _wrong(value, flag, f"Give a version such as {'2.28' if flag == '--sdk' else '0.9'}.")
    return match[1]


def ray(value: object, flag: str) -> str:
    """Return the address of a running Ray cluster. Given "local", or nothing, Ray would start one of its own."""
    if not re.fullmatch(r"auto|(ray://)?([\w.-]+|\[[\da-fA-F:]+\]):\d{1,5}", address := text(value, flag)):
        raise _wrong(value, flag, "Give ray://HEAD:10001, or on one of the cluster's own nodes HEAD:6379 or auto.")
    return address


def switch(value: object, flag: str) -> bool:
    """Return true or false."""
    if value not in (True, False):
        raise _wrong(value, flag, "Give true or false.")
    return bool(value)


def size(value: Any, flag: str) -> int:
    """Return a number of bytes, from a number or from text such as 256MiB."""
    return parse_size(value, flag)


def count(most: int) -> Parser:
    """Return a parser of whole numbers from 1 to `most`."""

    def parse(value: object, flag: str) -> int:
        if type(value) is not int or not 1 <= value <= most:
            raise _wrong(value, flag, f"Give a whole number from 1 to {most}.")
        return value

    return parse


def length(value: object, flag: str) -> int:
    """Return a number of tokens. As in vLLM, 32k is 32,000 and 32K is 32,768."""
    if isinstance(value, str) and (match := re.fullmatch(r"(\d{1,8}(?:\.\d+)?)([kKmM])", value)):
        value = round(float(match[1]) * {"k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}[match[2]])
    return int(count(1 << 24)(value, flag))


def one_of(choices: tuple[str, ...], spellings: Mapping[str, str], shown: tuple[str, ...]) -> Parser:
    """Return a parser of `choices`, which also takes the other `spellings`. Its error lists those in `shown`."""

    def parse(value: object, flag: str) -> str:
        if isinstance(value, str) and (choice := spellings.get(value, value)) in choices:
            return choice
        raise _wrong(value, flag, f"Give one of {', '.join(shown)}.")

    return parse


def numbers(least: int, example: str) -> Parser:
    """Return a parser of a set of whole numbers, given as a list or as text with commas and ranges."""

    def parse(value: object, flag: str) -> tuple[int, ...]:
        found: set[int] = set()
        parts = value.split(",") if isinstance(value, str) else value if isinstance(value, Iterable) else [None]
        for part in map(str, parts):
            match = re.fullmatch(r"\s*(\d{1,8})(?:-(\d{1,4}))?\s*", part)
            if not match or not least <= int(match[1]) <= int(match[2] or match[1]):
                raise _wrong(value, flag, f"Write it like {example}; from Python, a list of whole numbers will do.")
            found.update(range(int(match[1]), int(match[2] or match[1]) + 1))
        if not found:
            raise InputError(f"{flag} is empty.", "Leave it out.")
        return tuple(sorted(found))

    return parse


def json_object(value: object, flag: str, example: str = """'{"fuse_qkv": true}'""") -> dict[str, Any]:
    """Return a dict of JSON data, from a dict or from JSON text."""
    remedy = f"Give a JSON object, such as {example}; from Python, a dict of plain values."
    try:
        parsed = json.loads(value if isinstance(value, str) else json.dumps(value))
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"{flag} is not JSON: {error}.", remedy) from error
    if not isinstance(parsed, dict):
        raise InputError(f"{flag} is not an object.", remedy)
    return VllmKeywords(parsed) if isinstance(value, VllmKeywords) else parsed


def rope_overrides(value: object, flag: str) -> dict[str, Any]:
    """Return fields of a config that are about RoPE, from a dict or from JSON text."""
    return rope_fields(json_object(value, flag, """'{"rope_theta": 1000000}'"""), flag)
