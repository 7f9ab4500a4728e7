"""Turns what a caller asked for into Settings, saying which choices were made for them."""

import json
import os
import re
import shlex
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from neuron_loader import settings as known
from neuron_loader.backends import LAYOUTS, objection, storage_of
from neuron_loader.checkpoint.types import Checkpoint
from neuron_loader.dtypes import FLOATS
from neuron_loader.errors import InputError, MismatchError
from neuron_loader.events import Progress, note, warn
from neuron_loader.families.config import Architecture
from neuron_loader.host.packages import installed_version
from neuron_loader.request import vllm_presets
from neuron_loader.settings import Options, Settings
from neuron_loader.store.manifest import Folder

MAX_TP = 1024
_DISTRIBUTIONS = {"nxdi": "neuronx-distributed-inference", "tnx": "transformers-neuronx"}
_CHOICES = {
    "layout": ("auto", *known.LAYOUTS),
    "dtype": ("auto", *known.DTYPES),
    "quantize": known.QUANTIZATIONS,
    "target": known.TARGETS,
}


def resolve(checkpoint: Checkpoint, options: Options, progress: Progress | None = None) -> Settings:
    given, model = checked(options), checkpoint.architecture
    vllm = given.get("for_vllm", installed_version("vllm"))
    vllm = None if vllm == "none" else vllm
    layout = given.get("layout") or _choose_layout(checkpoint, vllm, progress)
    if "for_vllm" not in given and vllm and not _served_by(vllm, layout, model.family):
        note(progress, f"vLLM {vllm} is installed, but does not serve {model.family} from the {layout} layout.")
        vllm = None
    note(progress, f"Taking the options of vLLM {vllm}." if vllm else "Taking no vLLM's options (see --for-vllm).")
    base = Settings(
        layout=layout,
        tp=known.DEFAULT_TP,
        dtype=_own_dtype(checkpoint),
        max_model_len=min(known.DEFAULT_MAX_MODEL_LEN, model.max_positions or known.DEFAULT_MAX_MODEL_LEN),
        max_num_seqs=known.DEFAULT_VLLM_MAX_NUM_SEQS if vllm else known.DEFAULT_MAX_NUM_SEQS,
    )
    settings = _with_environment(_on_top(base, {**given, "for_vllm": vllm or "none"}, model))
    if settings.max_model_len > (model.max_positions or settings.max_model_len):
        warn(progress, f"--max-model-len is past the model's {model.max_positions} positions, which vLLM refuses.")
    return settings


def settings_for(folder: Folder, options: Options, base: Settings | None = None) -> Settings:
    """A folder's settings with `options` on top, provided that they ask for the bytes that it holds."""
    model = Architecture.of(folder.config, str(folder.path / "config.json"))
    settings = _with_environment(_on_top(base or folder.manifest.settings, checked(options), model))
    has = dict(folder.manifest.storage)
    wanted = storage_of(folder.config, settings) if settings.layout == has["layout"] else {"layout": settings.layout}
    for field in dict.fromkeys([*wanted, *has]):
        # Loading makes the sampling tensors, whether or not the folder has some.
        if field != "on_device_generation" and has.get(field) != wanted.get(field):
            ours, theirs = (json.dumps(facts.get(field, False)) for facts in (has, wanted))
            raise MismatchError(
                f"{folder.path} was prepared with {field} = {ours}, but {field} = {theirs} is asked for.",
                f"Ask for what it has, or prepare {shlex.quote(folder.manifest.source['model'])} again that way.",
            )
    return settings


def checked(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options that were given, parsed. "auto" counts as not given."""
    given = {}
    for name, value in options.items():
        flag = f"--{name.replace('_', '-')}"
        if name not in Options.__annotations__:
            raise InputError(f"{name} is not an option.", f"The options are {', '.join(Options.__annotations__)}.")
        if value is None or value == ():
            continue
        if name in _CHOICES and value not in _CHOICES[name]:
            raise InputError(f"{flag} is {value!r}.", f"Give one of {', '.join(_CHOICES[name])}.")
        if name in ("tp", "max_model_len", "max_num_seqs"):
            most = MAX_TP if name == "tp" else 1 << 24
            if type(value) is not int or not 1 <= value <= most:
                raise InputError(f"{flag} is {value!r}.", f"Give a whole number from 1 to {most}.")
        elif name in ("prompt_buckets", "token_buckets", "ranks"):
            value = _numbers(value, flag, least=0 if name == "ranks" else 1)
        elif name == "ignore_tensors":
            value = (value,) if isinstance(value, str) else tuple(value)
        elif name == "neuron_config":
            value = _json_object(value)
        if value != "auto":
            given[name] = value
    return given


def _on_top(base: Settings, given: Mapping[str, Any], model: Architecture) -> Settings:
    keywords = given.get("neuron_config", {})
    fields = {name: value for name, value in given.items() if name not in ("neuron_config", "for_vllm")}
    for name, value in _implied(keywords).items():
        if fields.setdefault(name, value) != value:
            flag = f"--{name.replace('_', '-')}"
            raise InputError(f"--neuron-config means {flag} {value}, but that is {fields[name]}.", "Give only one.")
    if "token_buckets" in fields:
        fields.setdefault("max_model_len", fields["token_buckets"][-1])
    vllm = given.get("for_vllm", base.vllm)
    settings = replace(base, **fields, vllm=None if vllm == "none" else vllm)
    if settings.max_model_len != base.max_model_len:  # buckets for another length no longer apply
        prompt, token = fields.get("prompt_buckets"), fields.get("token_buckets")
        settings = replace(settings, prompt_buckets=prompt, token_buckets=token)

    # What the base's own vLLM or shapes put there is made afresh, since it follows the shapes.
    preset = vllm_presets.neuron_config_for(base.vllm, base, os.environ) if base.vllm else {}
    kept = {name: value for name, value in base.neuron_config.items() if name not in preset or preset[name] != value}
    if kept.get("continuous_batching") and settings.max_num_seqs != base.max_num_seqs:
        kept["continuous_batching"] = {"batch_size_for_shared_caches": settings.max_num_seqs}
    for keyword, field in (("batch_size", "max_num_seqs"), ("seq_len", "max_model_len")):
        if keyword in kept:
            kept[keyword] = getattr(settings, field)
    if settings.vllm:
        preset = vllm_presets.neuron_config_for(settings.vllm, settings, os.environ)
        prompt, token = vllm_presets.buckets_for(settings.vllm, settings, os.environ)
        prompt, token = settings.prompt_buckets or prompt, settings.token_buckets or token
        settings = replace(settings, prompt_buckets=prompt, token_buckets=token)
    settings = replace(settings, neuron_config={**preset, **kept, **keywords})
    return _in_range(settings, model)


def _implied(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Settings that the libraries' own keywords can also express."""
    batching, quant = (keywords.get(name) for name in ("continuous_batching", "quant"))
    batching = batching if isinstance(batching, dict) else {}
    implied = {
        "max_num_seqs": batching.get("max_num_seqs") or batching.get("batch_size_for_shared_caches"),
        "max_model_len": keywords.get("seq_len"),
        "quantize": quant.get("quant_dtype") if isinstance(quant, dict) else None,
    }
    if keywords.get("batch_size"):
        implied["max_num_seqs"] = keywords["batch_size"]
    if keywords.get("quantized"):
        if keywords.get("quantization_type") is None:
            raise InputError(
                "--neuron-config has quantized without quantization_type, and its default is not supported.",
                "Use --quantize s8, which is per_channel_symmetric.",
            )
        implied["quantize"] = "s8"
    return checked(implied)


def _in_range(settings: Settings, model: Architecture) -> Settings:
    if settings.neuron_config.get("quant") is not None and settings.quantize is None:
        settings = replace(settings, quantize="s8")  # the library's default
    for flag, buckets in (("--prompt-buckets", settings.prompt_buckets), ("--token-buckets", settings.token_buckets)):
        if buckets and max(buckets) > settings.max_model_len:
            raise InputError(
                f"{flag} has {max(buckets)}, which is longer than --max-model-len {settings.max_model_len}.",
                "Shorten the bucket, or raise --max-model-len.",
            )
    if model.family in ("gpt2", "opt") and settings.max_model_len > (model.max_positions or 0):
        raise InputError(
            f"--max-model-len is {settings.max_model_len}, but the model has {model.max_positions} positions.",
            f"Give {model.max_positions} or less.",
        )
    if settings.ranks and settings.ranks[-1] >= settings.tp:
        raise InputError(
            f"--ranks has {settings.ranks[-1]}.", f"With --tp {settings.tp} the last is {settings.tp - 1}."
        )
    return replace(settings, ranks=None) if settings.ranks == tuple(range(settings.tp)) else settings


def _with_environment(settings: Settings) -> Settings:
    """transformers-neuronx reads two variables that change its weights."""
    if settings.layout != "tnx":
        return settings
    if os.environ.get("NEURON_INTERNAL_TRANSFORM_WEIGHT_LAYOUT"):
        settings = replace(settings, neuron_config={**settings.neuron_config, "weight_tiling": True})
    divisor = os.environ.get("NEURON_VOCAB_PAD_DIVISOR")
    if divisor is not None and not re.fullmatch(r"[1-9]\d{0,5}", divisor):
        raise InputError(f"NEURON_VOCAB_PAD_DIVISOR is {divisor!r}.", "Unset it, or make it a multiple of --tp.")
    return replace(settings, vocab_pad_divisor=int(divisor) if divisor else None)


def _choose_layout(checkpoint: Checkpoint, vllm: str | None, progress: Progress | None) -> str:
    able = [name for name in LAYOUTS if not objection(checkpoint, name)]
    installed = next((name for name, package in _DISTRIBUTIONS.items() if installed_version(package)), None)
    if len(able) == 1:
        layout, reason = able[0], f"only it supports this {checkpoint.architecture.family} model"
    elif vllm:
        layout, reason = vllm_presets.layout_for(vllm, installed), f"vLLM {vllm} uses it"
    else:
        layout, reason = installed or "tnx", "it is installed" if installed else "no Neuron library is installed"
    note(progress, f"Layout {layout} ({LAYOUTS[layout].library}), because {reason}.")
    return layout


def _served_by(vllm: str, layout: str, family: str) -> bool:
    try:
        return vllm_presets.layout_for(vllm, layout) == layout and (layout != "tnx" or family in ("llama", "mistral"))
    except InputError:  # a version that we do not know
        return False


def _own_dtype(checkpoint: Checkpoint) -> str:
    """The type of most of the weights, whatever the config claims, with f32 as bf16."""
    sizes: Counter[str] = Counter()
    for tensor in checkpoint.tensors.values():
        sizes[tensor.dtype] += tensor.nbytes // (2 if tensor.dtype == "F32" else 1)
    return "f16" if max(FLOATS, key=sizes.__getitem__) == "F16" else "bf16"


def _numbers(value: str | Sequence[int], flag: str, least: int) -> tuple[int, ...]:
    numbers: set[int] = set()
    for part in value.split(",") if isinstance(value, str) else map(str, value):
        match = re.fullmatch(r"\s*(\d{1,8})(?:-(\d{1,4}))?\s*", part)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not span or span.start < least:
            example = "128,512,2048" if least else "0-31"
            raise InputError(f"{flag} is {value!r}.", f"Write it like {example}.")
        numbers.update(span)
    if not numbers:
        raise InputError(f"{flag} is empty.", "Leave it out.")
    return tuple(sorted(numbers))


def _json_object(value: object) -> dict[str, Any]:
    remedy = """Give a JSON object, such as '{"fuse_qkv": true}'; from Python, a dict of plain values."""
    try:
        parsed = json.loads(value if isinstance(value, str) else json.dumps(value))
    except (ValueError, TypeError, RecursionError) as error:
        raise InputError(f"--neuron-config is not JSON: {error}.", remedy) from error
    if not isinstance(parsed, dict):
        raise InputError("--neuron-config is not an object.", remedy)
    return parsed
