"""Resolves the options that were given into Settings, for a checkpoint or for a folder that is prepared already."""

import json
import os
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from neuron_loader.backends import BACKENDS
from neuron_loader.checkpoint.draft import DRAFT
from neuron_loader.checkpoint.types import Checkpoint
from neuron_loader.compiling.flags import with_target
from neuron_loader.dtypes import FLOATS
from neuron_loader.errors import InputError, MismatchError
from neuron_loader.events import Event, Progress, note, warn
from neuron_loader.families import FAMILIES
from neuron_loader.families.config import Architecture
from neuron_loader.host.instances import Instance
from neuron_loader.host.sdk import find_sdk
from neuron_loader.host.vllm_eras import Trait, numbered
from neuron_loader.io.schemes import is_url
from neuron_loader.options import settings as defaults
from neuron_loader.options.commands import command_for_this_host, options_of, prepare_command
from neuron_loader.options.parsing import VllmKeywords
from neuron_loader.options.presets import preset_buckets, preset_keywords, sampling_in, sampling_of, split_keywords
from neuron_loader.options.settings import Settings
from neuron_loader.options.stack import HostInfo, choose_stack, require_loadable, serves
from neuron_loader.options.table import TABLE, checked, in_groups
from neuron_loader.store.formats.manifest import Folder
from neuron_loader.terminal import shell_command

_WITHOUT_A_FIELD = ("neuron_config", "for_vllm", "sdk", "sampling")


class Resolved(NamedTuple):
    """Settings, with the notes and warnings about what was chosen for the caller."""

    settings: Settings
    remarks: tuple[Event, ...]


def resolve(
    checkpoint: Checkpoint,
    options: Mapping[str, Any],
    progress: Progress | None = None,
    instance: Instance | None = None,
    out: str | os.PathLike[str] | None = None,
) -> Settings:
    """Return the Settings for preparing `checkpoint` on this host, and tell `progress` which choices were made.

    `instance` is the one that the user named. Without one, a folder that goes to a URL is taken to be for Inf2.
    """
    family = instance.family if instance else "inf2" if out and is_url(out) else None
    settings, remarks = resolve_for(HostInfo.here(), checkpoint, options, family)
    for remark in remarks:
        (warn if remark.kind == "warning" else note)(progress, remark.message)
    return with_target(settings, instance)


def resolve_for(
    host: HostInfo, checkpoint: Checkpoint, options: Mapping[str, Any], family: str | None = None
) -> Resolved:
    """Resolve the options as a pure function of the host, the checkpoint's headers and the serving instance family."""
    given, model = in_groups(checked(options), "weights", "graphs"), checkpoint.architecture
    stack = choose_stack(checkpoint, given, host, "trn2" if given.get("target") == "trn2" else family)
    backend, remarks = BACKENDS[stack.layout], list(stack.remarks)
    longest = backend.longest_sequence(model)
    if longest != model.max_positions:
        remarks.append(Event("note", f"{backend.library} is exact for this model up to {longest} tokens."))
    base = Settings(
        layout=stack.layout,
        tp=defaults.DEFAULT_TP,
        dtype=_own_dtype(checkpoint),
        max_model_len=min(defaults.DEFAULT_MAX_MODEL_LEN, longest or defaults.DEFAULT_MAX_MODEL_LEN),
        max_num_seqs=defaults.DEFAULT_VLLM_MAX_NUM_SEQS if stack.vllm else defaults.DEFAULT_MAX_NUM_SEQS,
        for_library=stack.library_release,
        draft_config=backend.draft_config(checkpoint.draft) if checkpoint.draft else None,
    )
    settings = _on_top(base, {**given, "for_vllm": stack.vllm or "none"}, model, host.environ)
    if settings.max_model_len > (model.max_positions or settings.max_model_len):
        past = f"--max-model-len is past the model's {model.max_positions} positions, which vLLM refuses."
        remarks.append(Event("warning", past))
    return Resolved(settings, tuple(remarks))


def settings_for(
    folder: Folder, options: Mapping[str, Any], base: Settings | None = None, instance: Instance | None = None
) -> Settings:
    """Return a folder's settings, or `base`, with `options` on top. Refuse options that need other weights.

    `instance` is the one that the user named, whose chip replaces a target that the folder has.
    """
    given, has, base = checked(options), folder.manifest.storage, base or folder.manifest.settings
    if "draft" in given:
        _require_own_draft(folder, os.fspath(given.pop("draft")))
    if (overrides := given.pop("hf_overrides", None)) and overrides != folder.manifest.source.get("hf_overrides"):
        command = prepare_command(folder, {**options_of(folder.manifest.settings), "hf_overrides": overrides})
        raise MismatchError(
            f"{folder.name} was not prepared with these overrides of its RoPE.",
            f"Leave them out, or prepare the model again:\n  {shell_command(command)}",
        )
    if unusable := in_groups(given, "source"):
        flag = TABLE[min(unusable)].flag
        raise InputError(f"{folder.name} is a prepared folder, so {flag} cannot apply to it.", "Leave it out.")
    if "sdk" in given:
        sdk = find_sdk(given["sdk"])
        layout = base.layout if base.layout in sdk.layouts else sdk.layouts[0]
        stack = {"layout": layout, "for_vllm": sdk.usual_vllm(layout), "for_library": sdk.library_release(layout)}
        given = checked(stack) | given
    _require_same(folder, {"layout": has["layout"]}, {"layout": given.get("layout", has["layout"])}, given)
    if given.get("for_vllm") == "none":  # the files stay as vLLM had them made
        stored = {name: value for name, value in base.neuron_config.items() if name in has}
        base = replace(base, own_keywords=stored | dict(base.own_keywords))
    backend = BACKENDS[base.layout]
    first = folder.manifest.settings
    base = replace(base, for_library=first.for_library or backend.installed_release(), draft_config=first.draft_config)
    settings = _on_top(base, given, Architecture.of(folder.config, str(folder.path / "config.json")), os.environ)
    has_the_ranks = set(settings.ranks or range(settings.tp)) <= set(has.get("ranks", range(settings.tp)))
    free = {*backend.taken_as_stored(settings), *(["ranks"] if has_the_ranks else [])}  # a host may take its own ranks

    def without_free(storage: Mapping[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in storage.items() if name not in free}

    wanted = backend.storage(folder.config, settings)
    _require_same(folder, without_free(has), without_free(wanted), options_of(settings))
    return with_target(settings, instance, inherited="target" not in given)


def settings_to_compile(
    folder: Folder, options: Mapping[str, Any], instance: Instance | None, progress: Progress | None
) -> Settings:
    """Return `settings_for` the folder, with the installed vLLM's options unless the user has named the stack."""
    given, first, vllm = checked(options), folder.manifest.settings, HostInfo.here().vllm
    is_settled = "for_vllm" in given or "sdk" in given or vllm == first.vllm
    if is_settled or not vllm or not serves(vllm, first.layout, folder.config["model_type"]):
        return settings_for(folder, given, instance=instance)
    try:
        settings = settings_for(folder, given | {"for_vllm": vllm}, instance=instance)
    except InputError as error:
        settings = settings_for(folder, given, instance=instance)
        warn(progress, f"The installed vLLM {vllm} will not use these graphs. {error}")
    else:
        note(progress, f"Compiling for the installed vLLM {vllm}. --for-vllm none compiles for use without it.")
    return settings


def _require_own_draft(folder: Folder, draft: str) -> None:
    """Refuse a draft other than the folder's own. vLLM names one even for a folder that holds it."""
    own = folder.manifest.source.get("draft", {}).get("model")
    if not own or (draft != own and os.path.realpath(draft) not in map(os.path.realpath, (own, folder.path / DRAFT))):
        raise MismatchError(
            f"{folder.path} was prepared with {f'the draft {own}' if own else 'no draft'}, but {draft} is asked for.",
            f"Prepare it again:\n  {shell_command(prepare_command(folder, {'draft': draft}))}",
        )


def _require_same(
    folder: Folder, has: Mapping[str, Any], wanted: Mapping[str, Any], options: Mapping[str, Any]
) -> None:
    """Refuse stored settings that differ from the `wanted` ones, with the command that `options` call for."""
    if not (field := next((field for field in (*wanted, *has) if has.get(field) != wanted.get(field)), None)):
        return
    if field == "layout" and "sdk" not in options:
        command = command_for_this_host(folder, wanted["layout"])
    else:
        command = shell_command(prepare_command(folder, {"tp": folder.manifest.settings.tp, **options}))
    ours, theirs = (json.dumps(storage.get(field, False)) for storage in (has, wanted))
    raise MismatchError(
        f"{folder.name} was prepared with {field} = {ours}, but {field} = {theirs} is asked for.",
        f"Ask for what it has, or prepare the model again:\n  {command}",
    )


def _on_top(base: Settings, given: Mapping[str, Any], model: Architecture, environ: Mapping[str, str]) -> Settings:
    """Settle the shapes, then the user's keywords, and put vLLM's preset under those last."""
    backend, keywords = BACKENDS[base.layout], given.get("neuron_config", {})
    if given.get("for_vllm", "none") != "none":
        require_loadable(given["for_vllm"], base.layout)
    settings = _with_fields(base, given, checked(backend.implied(keywords)))
    if isinstance(keywords, VllmKeywords):
        settings = split_keywords(settings, keywords)
    else:
        inherited = backend.reshaped(base.own_keywords, base, settings)
        if "sampling" in given:
            inherited.pop(backend.vllm.sampling_keyword, None)
        preset = preset_keywords(settings, _sampling(base, settings, given, environ))
        settings = replace(settings, preset=preset, own_keywords=inherited | keywords)
        if settings.vllm:
            backend.vllm.check_keywords(numbered(settings.vllm).era.traits, {}, settings.neuron_config)
    buckets = preset_buckets(settings, environ)
    settings = replace(settings, **{name: getattr(settings, name) or usual for name, usual in buckets.items()})
    _require_in_range(settings, model)
    if settings.ranks == tuple(range(settings.tp)):
        settings = replace(settings, ranks=None)
    settings = replace(settings, for_library=backend.deciding_release(model, settings))
    return backend.completed(model, settings, environ)


def _sampling(base: Settings, settings: Settings, given: Mapping[str, Any], environ: Mapping[str, str]) -> str | None:
    """Return where vLLM is to sample: as the user says, else on the device for a draft, else as `base` does."""
    keyword = BACKENDS[settings.layout].vllm.sampling_keyword
    if sampling := given.get("sampling"):
        if not settings.vllm:
            raise InputError(
                "--sampling applies to vLLM, and this model is not for one.",
                f"Give --sdk or --for-vllm, or set {keyword} in --neuron-config.",
            )
        if bool(given.get("neuron_config", {}).get(keyword, sampling == "device")) != (sampling == "device"):
            raise InputError(f"--neuron-config has {keyword}, which contradicts --sampling {sampling}.", "Give one.")
        if settings.draft_config and sampling == "host":
            raise InputError("A --draft samples on the device, so --sampling host cannot apply.", "Leave one out.")
        return str(sampling)
    if settings.draft_config:
        return "device"
    has_switch = settings.vllm and Trait.SAMPLES_ON_DEVICE in numbered(settings.vllm).era.traits
    return (sampling_in(environ) if has_switch else None) or sampling_of(base)


def _with_fields(base: Settings, given: Mapping[str, Any], implied: Mapping[str, Any]) -> Settings:
    fields = {name: value for name, value in given.items() if name not in _WITHOUT_A_FIELD}
    for name, value in implied.items():
        if fields.setdefault(name, value) != value:
            flag = TABLE[name].flag
            raise InputError(f"--neuron-config means {flag} {value}, but that is {fields[name]}.", "Give only one.")
    if "token_buckets" in fields:
        fields.setdefault("max_model_len", fields["token_buckets"][-1])
    if fields.get("max_model_len", base.max_model_len) != base.max_model_len:  # the old buckets were for another length
        fields = {"prompt_buckets": None, "token_buckets": None} | fields
    vllm = given.get("for_vllm", base.vllm)
    return replace(base, **fields, vllm=None if vllm == "none" else vllm)


def _require_in_range(settings: Settings, model: Architecture) -> None:
    length = settings.max_model_len
    for flag, buckets in (("--prompt-buckets", settings.prompt_buckets), ("--token-buckets", settings.token_buckets)):
        if buckets and max(buckets) > length:
            raise InputError(
                f"{flag} has {max(buckets)}, which is longer than --max-model-len {length}.",
                "Shorten the bucket, or raise --max-model-len.",
            )
    if settings.token_buckets and (last := max(settings.token_buckets)) < length:
        raise InputError(
            f"--token-buckets ends at {last}, so no graph could serve the rest of --max-model-len {length}.",
            f"Add a bucket of {length}, or give --max-model-len {last}.",
        )
    if FAMILIES[model.family].positions and length > (model.max_positions or 0):
        raise InputError(
            f"--max-model-len is {length}, but the model has {model.max_positions} positions.",
            f"Give {model.max_positions} or less.",
        )
    if settings.dtype == "f16" and FAMILIES[model.family].overflows_float16:
        raise InputError(
            f"--dtype is f16, in which the activations of a {model.family} model overflow.",
            "Prepare it with --dtype bf16.",
        )
    if settings.ranks and settings.ranks[-1] >= settings.tp:
        raise InputError(
            f"--ranks has {settings.ranks[-1]}.", f"With --tp {settings.tp} the last is {settings.tp - 1}."
        )


def _own_dtype(checkpoint: Checkpoint) -> str:
    """Return the type of most of the weights, whatever the config claims, or bf16 where that suits the family."""
    sizes: Counter[str] = Counter()
    for tensor in checkpoint.tensors.values():
        sizes[tensor.dtype] += tensor.nbytes // (2 if tensor.dtype == "F32" else 1)
    most, family = max(FLOATS, key=sizes.__getitem__), FAMILIES[checkpoint.architecture.family]
    if most == "F32" and family.keeps_float32:
        return "f32"
    return "f16" if most == "F16" and not family.overflows_float16 else "bf16"
