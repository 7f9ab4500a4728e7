"""Text to tokens and back, as transformers 4, and so every Neuron server, does it with a folder's files.

transformers does not take tokenizer.json as it is. The class and the fields in tokenizer_config.json add tokens, decide
about a leading space, and replace the tokens that are put around a prompt.
"""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import ijson
import tokenizers
from jinja2 import TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from neuron_loader.errors import InputError, NeuronLoaderError, UnsupportedError
from neuron_loader.io.local import LocalFile
from neuron_loader.io.source import ByteSource
from neuron_loader.io.text import read_json

Messages = Sequence[Mapping[str, Any]]
Files = Mapping[str, ByteSource]

_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")  # transformers' own, which writes nothing


class _Ends(NamedTuple):
    """The defaults of a class that ignores what tokenizer.json puts around a prompt."""

    bos_token: str
    eos_token: str
    add_bos_token: bool = True


_ENDS = {
    "LlamaTokenizer": _Ends("<s>", "</s>"),
    "CodeLlamaTokenizer": _Ends("<s>", "</s>"),
    "GemmaTokenizer": _Ends("<bos>", "<eos>"),
    "CohereTokenizer": _Ends("<BOS_TOKEN>", "<|END_OF_TURN_TOKEN|>"),
    "GPTNeoXTokenizer": _Ends("<|endoftext|>", "<|endoftext|>", add_bos_token=False),
}
_CLASS_OF_FAMILY = {
    **dict.fromkeys(("llama", "mistral", "mixtral", "phi3"), "LlamaTokenizer"),
    **dict.fromkeys(("gemma2", "gemma3_text"), "GemmaTokenizer"),
    "cohere2": "CohereTokenizer",
}
_NAMED_TOKENS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_FLAGS = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
_SPACE = "\u2581"  # SentencePiece's


class Encoding(NamedTuple):
    """An encoded text."""

    ids: list[int]


@dataclass(frozen=True)
class Tokenizer:
    """Turns text into token ids and back."""

    backend: Any
    """From the `tokenizers` package, in a class that depends on its version."""
    ends: tuple[list[int], list[int]] | None
    """The ids before and after a prompt, or None where tokenizer.json decides."""

    def encode(self, text: str, *, add_special_tokens: bool = True) -> Encoding:
        """Return the ids of `text`."""
        if self.ends is None or not add_special_tokens:
            return Encoding(self.backend.encode(text, add_special_tokens=add_special_tokens).ids)
        return Encoding([*self.ends[0], *self.encode(text, add_special_tokens=False).ids, *self.ends[1]])

    def decode(self, token_ids: list[int]) -> str:
        """Return the text of these ids, special tokens included."""
        return str(self.backend.decode(token_ids, skip_special_tokens=False))


def open_tokenizer(folder: Path) -> Tokenizer:
    """Open the tokenizer of a local folder."""
    return read_tokenizer(_local_files(folder), str(folder))


def read_tokenizer(files: Files, folder: str) -> Tokenizer:
    """Open the tokenizer among these files, wherever they are. `folder` names them in errors."""
    if "tokenizer.json" not in files:
        raise UnsupportedError(
            f"{folder} has no tokenizer.json, because its checkpoint had none.",
            "Prepare it again with --tokenizer, and a model that has one.",
        )
    file = files["tokenizer.json"]
    raw = b"".join(file.stream(0, file.size))
    config, model = _tokenizer_config(files), _read_optional(files, "config.json")
    named = config.get("tokenizer_class") or model.get("tokenizer_class")
    kind = str(named or _CLASS_OF_FAMILY.get(str(model.get("model_type")))).removesuffix("Fast")
    try:
        added = {token["content"]: token for token in _field(raw, "added_tokens") or ()}
        changes = _leading_space(_field(raw, "pre_tokenizer"), kind, config, files)
        tokens = _changed_tokens(added, config, files)
        if changes or tokens:  # parsing the file takes ten times its size, so only then
            whole = json.loads(raw)
            added = _with_tokens(added, tokens, whole["model"]["vocab"])
            changes["added_tokens"] = sorted(added.values(), key=lambda token: token["id"])
            backend = tokenizers.Tokenizer.from_str(json.dumps(whole | changes))
        else:
            backend = tokenizers.Tokenizer.from_str(raw.decode())
        if config.get("split_special_tokens"):
            backend.encode_special_tokens = True
        return Tokenizer(_for_prompts(backend), _ends(kind, config, added))
    except Exception as error:  # tokenizers raises nothing more specific
        raise NeuronLoaderError(
            f"{file.name} cannot be read: {error}.", "Run `neuron-prep verify`. If that passes, upgrade tokenizers."
        ) from error


def _tokenizer_config(files: Files) -> dict[str, Any]:
    """Return tokenizer_config.json, under special_tokens_map.json where transformers still reads that."""
    config = _read_optional(files, "tokenizer_config.json")
    if "added_tokens_decoder" in config:
        return config
    return config | _read_optional(files, "special_tokens_map.json")


def _token_text(token: Any) -> Any:
    """Return the text of a token that a config gives as text or as an object."""
    return token.get("content") if isinstance(token, dict) else token


def _local_files(folder: Path) -> Files:
    paths = (*folder.glob("*.json"), folder / "tokenizer.model")
    return {path.name: LocalFile(path) for path in paths if path.is_file()}


def _read_optional(files: Files, name: str) -> dict[str, Any]:
    """Return the JSON object in a file, or an empty one if there is no such file."""
    return read_json(files[name], last_wins=True) if name in files else {}


def _field(raw: bytes, name: str) -> Any:
    return next(ijson.items(raw, name), None)


def _leading_space(pre_tokenizer: Any, kind: str, config: Mapping[str, Any], files: Files) -> dict[str, Any]:
    """Return the fields of tokenizer.json that `add_prefix_space` overrules."""
    wanted = config.get("add_prefix_space", None if kind == "LlamaTokenizer" else False)
    if wanted is None:
        return {}
    if kind == "LlamaTokenizer" and "tokenizer.model" in files:  # it is then rebuilt from that file
        if config.get("legacy") is False:
            scheme = "first" if wanted else "never"
            spaces = {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": scheme, "split": False}
            return {"normalizer": None, "pre_tokenizer": spaces}
        steps: list[Any] = [{"type": "Prepend", "prepend": _SPACE}] if wanted else []
        steps.append({"type": "Replace", "pattern": {"String": " "}, "content": _SPACE})
        return {"normalizer": {"type": "Sequence", "normalizers": steps}, "pre_tokenizer": None}
    if pre_tokenizer and pre_tokenizer["type"] == "ByteLevel" and pre_tokenizer["add_prefix_space"] != wanted:
        return {"pre_tokenizer": pre_tokenizer | {"add_prefix_space": wanted}}
    return {}


def _changed_tokens(added: Mapping[str, Any], config: Mapping[str, Any], files: Files) -> dict[str, Any]:
    """Return the tokens that the config adds to those of tokenizer.json, or gives other flags, in their order."""
    numbered = config.get("added_tokens_decoder")
    if numbered is None:
        numbered = {
            number: {"content": text, "normalized": True, "special": False}
            for text, number in _read_optional(files, "added_tokens.json").items()
            if text not in added
        }
    tokens = {numbered[number]["content"]: _FLAGS | numbered[number] for number in sorted(numbered, key=int)}
    for token in (*map(config.get, _NAMED_TOKENS), *(config.get("additional_special_tokens") or ())):
        if (text := _token_text(token)) and text not in added:
            tokens.setdefault(text, _FLAGS | (token if isinstance(token, dict) else {}))
    flags = {text: {flag: token[flag] for flag in _FLAGS} for text, token in tokens.items()}
    return {text: own for text, own in flags.items() if not own.items() <= added.get(text, {}).items()}


def _with_tokens(added: Mapping[str, Any], tokens: Mapping[str, Any], vocab: Any) -> dict[str, Any]:
    """Return `added` with `tokens`, each under the id that it has already or else the next that is free."""
    ids = dict(vocab) if isinstance(vocab, dict) else {text: number for number, (text, _) in enumerate(vocab)}
    ids |= {text: token["id"] for text, token in added.items()}
    new = {text: {"id": ids.setdefault(text, len(ids)), "content": text, **flags} for text, flags in tokens.items()}
    return {**added, **new}


def _ends(kind: str, config: Mapping[str, Any], added: Mapping[str, Any]) -> tuple[list[int], list[int]] | None:
    if kind not in _ENDS:
        return None
    fields = {**_ENDS[kind]._asdict(), **config}

    def ids(end: str) -> list[int]:
        text = _token_text(fields[f"{end}_token"])
        return [added[text]["id"]] if fields.get(f"add_{end}_token") and text in added else []

    return ids("bos"), ids("eos")


def _for_prompts(backend: Any) -> Any:
    """Turn off the padding and truncation that some files keep from their last training batch."""
    if hasattr(backend, "compile"):  # from 1.0, a Tokenizer is only settings
        backend.truncation = backend.padding = None
        return backend.compile()
    backend.no_truncation()
    backend.no_padding()
    return backend


def continuation(tokenizer: Tokenizer, prompt_ids: list[int], new_ids: list[int]) -> str:
    """Return the text that `new_ids` add. Decoded alone, they would lose their leading space under SentencePiece."""
    before, after, alone = map(tokenizer.decode, (prompt_ids, prompt_ids + new_ids, new_ids))
    return after[len(before) :] if after.startswith(before) else alone


def end_tokens(folder: Path) -> set[int]:
    """Return the tokens that end a reply. As in transformers, the generation config outranks the model's."""
    for name in ("generation_config.json", "config.json"):
        if (given := _read_optional(_local_files(folder), name).get("eos_token_id")) is not None:
            if not all(type(each) is int for each in (given if isinstance(given, list) else [given])):
                raise InputError(f"{folder / name}: eos_token_id is {given!r:.80}, not token ids.", "Mend the file.")
            return set(given) if isinstance(given, list) else {given}
    return set()


def as_chat(folder: Path, turns: str | Messages) -> str:
    """Render a user's turn or a conversation, up to where the reply begins. A stranger's template runs in a sandbox."""
    config = _tokenizer_config(_local_files(folder))
    special_tokens = {
        name: _token_text(token)
        for name, token in config.items()
        if name.endswith("_token") and isinstance(token, str | dict)
    }
    source = _GENERATION_TAG.sub(r"\1\2with\3", _chat_template(folder, config))
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    sandbox.globals.update(raise_exception=_raise_from_template, strftime_now=lambda form: f"{datetime.now():{form}}")
    sandbox.filters["tojson"] = _to_json
    messages = [{"role": "user", "content": turns}] if isinstance(turns, str) else turns
    try:
        template = sandbox.from_string(source)
        return template.render(special_tokens, messages=messages, add_generation_prompt=True, tools=None)
    except Exception as error:  # a template can fail in any way that an expression can
        raise InputError(
            f"The chat template in {folder} failed: {error}.", "Change the turns, or write them out in --prompt."
        ) from error


def _chat_template(folder: Path, config: dict[str, Any]) -> str:
    if (path := folder / "chat_template.jinja").is_file():
        return path.read_text("utf-8", "replace")
    files = _local_files(folder)
    template = config.get("chat_template") or _read_optional(files, "chat_template.json").get("chat_template")
    if isinstance(template, list):
        template = {str(each.get("name")): each.get("template") for each in template if isinstance(each, dict)}
    if isinstance(template, dict):
        template = template.get("default")
    if not isinstance(template, str):
        raise InputError(f"{folder} has no chat template.", "Give --prompt alone, or prepare it with --tokenizer.")
    return template


def _raise_from_template(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: object, **options: Any) -> str:
    """Write JSON as transformers' filter does. Jinja's own sorts keys and escapes HTML."""
    return json.dumps(value, **{"ensure_ascii": False, **options})
