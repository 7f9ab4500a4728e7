"""Decides how to start the installed vLLM. The plugin does the loading, so it sees exactly what vLLM asks for."""

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from neuron_loader.api.prepare import prepare
from neuron_loader.capacity.fit import check_fit
from neuron_loader.errors import InputError, ToolchainError, UnsupportedError
from neuron_loader.events import Progress, note, warn
from neuron_loader.host.instances import find_instance
from neuron_loader.host.packages import install_command, installed_version
from neuron_loader.request import vllm_presets as presets
from neuron_loader.settings import (
    DEFAULT_MAX_MEMORY,
    DEFAULT_MAX_MODEL_LEN,
    DEFAULT_VLLM_MAX_NUM_SEQS,
    Options,
    Settings,
)
from neuron_loader.store.manifest import is_prepared, read_manifest
from neuron_loader.vllm import arguments, extras, load_format
from neuron_loader.vllm.command_line import Launch
from neuron_loader.vllm.plugin import OFF_SWITCH, is_switched_off
from neuron_loader.vllm.sizing import size_up
from neuron_loader.vllm.translate import DTYPES

# Our options that vLLM has a flag for, under its name for each.
_SHARED = {
    "model": "model",
    "revision": "revision",
    "tp": "tensor_parallel_size",
    "dtype": "dtype",
    "max_model_len": "max_model_len",
    "max_num_seqs": "max_num_seqs",
}
_OUR_DTYPES = {**DTYPES, "half": "f16", "float": "f32"}
_VLLM_DTYPES = {ours: theirs for theirs, ours in DTYPES.items()}


def plan_launch(typed: Sequence[str], options: Mapping[str, Any], progress: Progress) -> Launch:
    """`typed` is vLLM's arguments; `options` is the flags of `neuron-prep serve` that were given, and `model`."""
    ours = extras.read_extras(os.environ, options)
    if not (installed := installed_version("vllm")):
        raise ToolchainError("vLLM is not installed beside neuron-loader.", "Install both in one environment.")
    if is_switched_off():
        raise InputError(f"{OFF_SWITCH} is set, so vLLM would load the model its own way.", "Unset it.")

    if (version := ours.get("for_vllm", installed)) == "none":
        raise InputError("--for-vllm none makes no sense when serving with vLLM.", "Leave it out.")
    launch = Launch(presets.release_of(version), typed, dict(os.environ))
    shared = _agree(ours, launch.given)
    if "model" not in shared:
        raise InputError("No model was named.", "Run `neuron-prep serve MODEL`, or give --model after `--`.")
    launch.model = os.path.expanduser(shared.pop("model"))
    ours = {name: value for name, value in ours.items() if name not in _SHARED}

    if layout := _driven_layout(version):
        if (wanted := ours.pop("layout", layout)) != layout:
            raise InputError(f"--layout is {wanted}, but vLLM {version} will use {layout} here.", "Leave it out.")
        _plan_for_neuron(launch, {**shared, "layout": layout, "for_vllm": version}, ours, progress)
    else:
        _plan_for_other_platform(launch, shared, ours)
    if launch.changes:
        note(progress, f"Starting vLLM {installed}, and adding: {' '.join(launch.changes)}")
    return launch


def _agree(ours: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The options that may be given on either side of `--`."""
    agreed = {}
    for name, their_name in _SHARED.items():
        theirs = given.get(their_name)
        if name == "dtype":
            theirs = _OUR_DTYPES.get(theirs or "auto")
        value = ours.get(name, theirs)
        if theirs is not None and value != theirs:
            flag = "--" + their_name.replace("_", "-")
            raise InputError(f"{name} is {value} before `--`, but {flag} is {theirs} after it.", "Give it once.")
        if value is not None:
            agreed[name] = value
    return agreed


def _driven_layout(version: str) -> str | None:
    """The Neuron library that this vLLM will drive, or None where it can only serve on some other platform."""
    release = presets.release_of(version)
    layout = presets.layout_for(version, "nxdi" if installed_version("neuronx-distributed-inference") else "tnx")
    library = "transformers-neuronx" if layout == "tnx" else "neuronx-distributed-inference"
    needed = "vllm-neuron" if release >= presets.OUT_OF_TREE else library
    if installed_version(needed):
        return layout
    if release >= load_format.SINCE and find_instance() is None:
        return None
    raise ToolchainError(f"vLLM {version} needs {needed} to use Neuron.", f"Run: {install_command(needed)}")


def _plan_for_other_platform(launch: Launch, shared: Mapping[str, Any], ours: Mapping[str, Any]) -> None:
    if unused := sorted(set(ours) - {"for_vllm"}):
        raise InputError(f"This vLLM has no Neuron back end, so {', '.join(unused)} would do nothing.", "Leave it out.")
    if is_prepared(launch.model):
        raise ToolchainError(
            f"{launch.model} was prepared for Neuron, but this vLLM has no Neuron back end.",
            f"Run: {install_command('vllm-neuron')}",
        )
    _pass_on(launch, shared)
    if not launch.model.startswith("s3://"):  # vLLM keeps those for a loader of its own
        launch.add("--load-format", load_format.NAME)


def _plan_for_neuron(launch: Launch, shared: dict[str, Any], ours: dict[str, Any], progress: Progress) -> None:
    revision = shared.pop("revision", None)
    options = cast(Options, {**shared, **_expected_options(launch, shared["layout"], ours)})
    try:
        settings = _settle_shapes(launch, revision, options, ours.get("instance"), progress)
    except UnsupportedError as error:
        stock_can_read = not is_prepared(launch.model) and not launch.model.startswith("s3://")
        if not stock_can_read or extras.model_options(ours).keys() - {"for_vllm"}:
            raise
        warn(progress, f"{error.message} vLLM's own loader will get it, and its memory is not bounded.")
        shared = {"max_num_seqs": DEFAULT_VLLM_MAX_NUM_SEQS, "max_model_len": DEFAULT_MAX_MODEL_LEN} | shared
    else:
        shared |= {name: getattr(settings, name) for name in ("tp", "dtype", "max_model_len", "max_num_seqs")}
        _ask_for_stored_choices(launch, settings, ours)
        if launch.model.startswith("s3://"):  # vLLM must find the config and tokenizer on this machine
            launch.add("--served-model-name", launch.model)
            budget = ours.get("max_memory", DEFAULT_MAX_MEMORY)
            options = cast(Options, {**options, **shared})
            where = {"instance": ours.get("instance"), "max_memory": budget}
            launch.model = str(prepare(launch.model, compile="skip", progress=progress, **where, **options).path)
        elif is_prepared(launch.model):
            launch.add("--served-model-name", read_manifest(Path(launch.model)).source["model"], launch.model)

    _pass_on(launch, {**shared, "revision": revision})
    launch.add_neuron_needs()
    _settle_prefix_caching(launch, progress)
    launch.environ[extras.VARIABLE] = json.dumps(ours)


def _expected_options(launch: Launch, layout: str, ours: Mapping[str, Any]) -> dict[str, Any]:
    """What the plugin will be asked for, as far as the arguments show."""
    options = extras.model_options(ours)
    overrides = arguments.overrides(launch.given)
    if launch.given.get("quantization") == "neuron_quant" and layout == "tnx":
        options.setdefault("quantize", launch.environ.get("NEURON_QUANT_DTYPE", "s8"))
    return options | {"neuron_config": overrides | ours.get("neuron_config", {})}


def _settle_shapes(
    launch: Launch, revision: str | None, options: Options, instance_name: str | None, progress: Progress
) -> Settings:
    """Choose the count and length where the user did not, and refuse a KV cache that cannot fit."""
    instance = find_instance(instance_name)
    sizing = size_up(launch.model, revision, options)
    sizing = sizing.shrunk_to_fit(instance, count="max_num_seqs" not in options, length="max_model_len" not in options)
    check_fit(sizing.architecture, sizing, sizing.settings, instance, lambda event: None)  # the plugin gives warnings
    return sizing.settings


def _ask_for_stored_choices(launch: Launch, settings: Settings, ours: dict[str, Any]) -> None:
    """Where vLLM has its own switch for one of our options, throw it, so that both sides expect the same model."""
    if settings.quantize and settings.layout == "tnx" and launch.release >= presets.FUSED_QKV:
        launch.add("--quantization", "neuron_quant")
        launch.export("NEURON_QUANT_DTYPE", settings.quantize)
    elif settings.quantize:
        ours["quantize"] = settings.quantize
    if ours.get("neuron_config", {}).get("on_device_generation", True) is None:
        launch.export(presets.NO_DEVICE_SAMPLING, "1")


def _pass_on(launch: Launch, shared: Mapping[str, Any]) -> None:
    for name, their_name in _SHARED.items():
        if (value := shared.get(name)) is not None:
            launch.add("--" + their_name.replace("_", "-"), _VLLM_DTYPES[value] if name == "dtype" else value)


def _settle_prefix_caching(launch: Launch, progress: Progress) -> None:
    wanted = launch.given.get("enable_prefix_caching")
    if launch.release >= presets.OUT_OF_TREE:
        # vllm-neuron has it on by default, and then will not start without a block size.
        launch.add(*(("--block-size", "32") if wanted else ("--no-enable-prefix-caching",)))
        return
    if launch.release < presets.FUSED_QKV:
        note(progress, "The block size will be --max-model-len, which this vLLM has no flag for.")
    if wanted:
        launch.drop("--enable-prefix-caching")
        warn(progress, "Leaving out --enable-prefix-caching: here it saves nothing, and equal prompts would collide.")
