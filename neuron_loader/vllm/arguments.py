"""Reads the few of vLLM's command-line arguments that the launcher must know about."""

import argparse
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NoReturn

from neuron_loader.errors import InputError

_MULTIPLIERS = {"": 1, "k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}


def read(arguments: Sequence[str]) -> dict[str, Any]:
    """The values given, by vLLM's own names, here or in a `--config` file. Arguments win over the file."""
    parser = _Parser()
    parser.add_argument("--tensor-parallel-size", "-tp", type=int)
    parser.add_argument("--max-model-len", type=length)
    parser.add_argument("--max-num-seqs", type=int)
    parser.add_argument("--max-num-batched-tokens")
    parser.add_argument("--quantization", "-q")
    parser.add_argument("--enable-prefix-caching", action=argparse.BooleanOptionalAction)
    parser.add_argument("--speculative-config", type=json.loads)
    parser.add_argument("--worker-use-ray", action="store_true")
    for name in (
        *("model", "revision", "served-model-name", "dtype", "device", "block-size", "swap-space", "load-format"),
        *("distributed-executor-backend", "override-neuron-config", "additional-config", "config"),
    ):
        parser.add_argument(f"--{name}")

    given = vars(parser.parse_known_args(_dashed(arguments))[0])
    if "config" in given:
        given = vars(parser.parse_known_args(_from_file(Path(given["config"])))[0]) | given
    return given


def without(arguments: Sequence[str], flag: str, *, takes_value: bool) -> list[str]:
    """All the other arguments, as they were typed."""
    parser = _Parser(allow_abbrev=False)
    spellings = {flag, "--" + flag[2:].replace("-", "_")}
    parser.add_argument(*spellings, action="store" if takes_value else "store_true")
    return parser.parse_known_args(arguments)[1]


def overrides(given: dict[str, Any]) -> dict[str, Any]:
    """The user's NeuronConfig overrides, where they are spelt as JSON. vLLM itself judges any other spelling."""
    try:
        in_additional = json.loads(given.get("additional_config", "{}")).get("override_neuron_config", {})
        return {**in_additional, **json.loads(given.get("override_neuron_config", "{}"))}
    except (ValueError, TypeError, AttributeError):
        return {}


def length(text: str) -> int:
    """A number of tokens, in vLLM's shorthand: 8k is 8000 and 8K is 8192."""
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM]?)", text)):
        raise ValueError(text)
    return int(float(match[1]) * _MULTIPLIERS[match[2]])


class _Parser(argparse.ArgumentParser):
    def __init__(self, allow_abbrev: bool = True) -> None:
        super().__init__(add_help=False, argument_default=argparse.SUPPRESS, allow_abbrev=allow_abbrev)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"In vLLM's arguments: {message}.", "Correct it; `vllm serve --help` lists them.")


def _dashed(arguments: Sequence[str]) -> list[str]:
    """vLLM takes --max_model_len for --max-model-len."""
    return [re.sub(r"^--[^=]+", lambda flag: flag[0].replace("_", "-"), argument) for argument in arguments]


def _from_file(path: Path) -> list[str]:
    import yaml  # every vLLM that has --config depends on it

    try:
        values = dict(yaml.safe_load(path.read_text()) or {})
    except (yaml.YAMLError, ValueError, TypeError) as error:
        raise InputError(
            f"--config {path} is not a YAML mapping: {error}.", "Write one `flag: value` a line."
        ) from None
    arguments = []
    for key, value in values.items():
        if value is True:
            arguments.append(f"--{key}")
        elif value is not False:
            arguments.append(f"--{key}={json.dumps(value) if isinstance(value, dict) else value}")
    return _dashed(arguments)
