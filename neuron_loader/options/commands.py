"""Builds the commands that we print, each of which asks for exactly some settings on any machine."""

import os
from collections.abc import Mapping
from typing import Any

from neuron_loader.compiling.sets import Request
from neuron_loader.host.sdk import host_sdk
from neuron_loader.host.vllm_eras import numbered
from neuron_loader.options.presets import preset_buckets, sampling_of, split_keywords
from neuron_loader.options.settings import Settings
from neuron_loader.options.stack import HostInfo
from neuron_loader.options.table import MODEL_OPTIONS, in_groups, to_flags
from neuron_loader.store.formats.manifest import Folder
from neuron_loader.terminal import shell_command

_STORE = "s3://BUCKET/PREFIX"


def options_of(settings: Settings) -> dict[str, Any]:
    """Return options that resolve to these settings on any host. They leave out what vLLM's preset gives."""
    options = {name: getattr(settings, name) for name in MODEL_OPTIONS if hasattr(settings, name)}
    options |= {"for_vllm": settings.vllm or "none", "neuron_config": dict(settings.own_keywords)}
    options["sampling"] = None if settings.draft_config else sampling_of(settings)
    for name, usual in preset_buckets(settings, {}).items():
        options[name] = None if options[name] == usual else options[name]
    return {name: value for name, value in options.items() if value}


def prepare_command(folder: Folder, options: Mapping[str, Any]) -> list[str]:
    """Return the command that prepares a folder's source again, with `options`."""
    source = folder.manifest.source
    whole = source.get("base") or source
    origin = {role: source.get(role, {}).get("model") for role in ("tokenizer", "draft")}
    origin |= {"revision": whole.get("commit"), "adapter": source["model"] if source.get("base") else None}
    origin["hf_overrides"] = source.get("hf_overrides")
    return ["neuron-prep", whole["model"], *to_flags({**origin, **options})]


def command_for_this_host(folder: Folder, layout: str) -> str:
    """Return the command, for any machine, that prepares a folder's model again for the stack that is installed."""
    first, sdk = folder.manifest.settings, host_sdk()
    options = {name: getattr(first, name) for name in ("tp", "dtype", "quantize", "max_model_len", "ignore_tensors")}
    options |= {"max_num_seqs": first.max_num_seqs if first.vllm else None, "layout": layout}
    if sdk and layout in sdk.layouts:
        options["sdk"] = sdk.release
    vllm = HostInfo.here().vllm
    if vllm and layout in numbered(vllm).era.layouts:
        usual = sdk.usual_vllm(layout) if sdk and "sdk" in options else None
        options["for_vllm"] = None if usual and numbered(usual).era == numbered(vllm).era else vllm
    return shell_command(prepare_command(folder, options))


def serve_command(path: str | os.PathLike[str], settings: Settings) -> list[str]:
    """Spell out whatever vLLM would not ask for by itself, so that the command needs nothing from the environment."""
    options = {"tp": settings.tp, **graph_options(settings), "quantize": settings.quantize}
    return ["neuron-prep", "serve", os.fspath(path), *to_flags(options)]


def graph_options(settings: Settings) -> dict[str, Any]:
    """Return the options that make vLLM ask for the graphs of these settings."""
    options = in_groups(options_of(settings), "graphs")
    options |= {"neuron_config": split_keywords(settings, settings.neuron_config).own_keywords, "for_vllm": None}
    return {name: value for name, value in options.items() if value}


def compile_elsewhere(request: Request) -> str:
    """Return the remedy for a host that is too small to compile: the commands that add swap, or compile elsewhere."""
    if request.ray:
        return "Raise or drop --compile-memory if you gave it, or add a node with more memory to the Ray cluster."
    options = options_of(request.settings)
    shapes = to_flags(in_groups(options, "graphs"))
    versions = ", ".join(f"{name} {version}" for name, version in request.toolchain.versions.items())
    limit = "Raise or drop --compile-memory. " if request.memory else ""
    swap = "/neuron-prep.swap"
    return "\n".join(
        [
            f"{limit}Free swap counts toward the compiler's memory. This adds 48 GiB until the host reboots:",
            f"  sudo fallocate -l 48G {swap} && sudo chmod 600 {swap} && sudo mkswap {swap} && sudo swapon {swap}",
            f"Or compile on a larger machine, which needs no Neuron device but the same versions ({versions}). "
            "Run there:",
            _command(*prepare_command(request.folder, options | {"compile": "require"})[1:]),
            _command("cache", "push", _STORE, "--only=graphs"),
            f"Then here, with a folder in place of {_STORE} if you prefer:",
            _command("cache", "pull", _STORE, "--only=graphs"),
            _command("compile", request.folder.name, *shapes, "--cached-only"),
            "If such a machine is in a Ray cluster, adding --ray ray://HEAD:10001 to your command does all that.",
        ]
    )


def _command(*words: str) -> str:
    return "  " + shell_command(["neuron-prep", *words])
