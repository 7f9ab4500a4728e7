"""Decides how to start the installed vLLM. The plugin does the loading, so it sees exactly what vLLM asks for."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, cast

from neuron_loader.api.prepare import prepare
from neuron_loader.backends import BACKENDS
from neuron_loader.capacity.fit import check_fit
from neuron_loader.capacity.subjects import Sizing, size_up
from neuron_loader.checkpoint import open_checkpoint
from neuron_loader.checkpoint.draft import DRAFT
from neuron_loader.compiling.sets import newest_settings
from neuron_loader.compiling.toolchain import too_old
from neuron_loader.errors import InputError, ToolchainError, UnsupportedError
from neuron_loader.events import Progress, note, silent, warn
from neuron_loader.host.instances import find_instance
from neuron_loader.host.packages import installed_version
from neuron_loader.host.sdk import install_command
from neuron_loader.host.vllm_eras import (
    ADD_ON,
    FRAMEWORK,
    NEEDS_NO_FILES,
    PLUGINS,
    Loader,
    Trait,
    Vllm,
    installed_vllm,
    numbered,
)
from neuron_loader.io.schemes import is_url
from neuron_loader.options.commands import graph_options
from neuron_loader.options.settings import DEFAULT_MAX_MODEL_LEN, DEFAULT_VLLM_MAX_NUM_SEQS, Settings
from neuron_loader.options.stack import installed_layouts, serves
from neuron_loader.options.table import MODEL_OPTIONS, PLUGIN_OPTIONS, TABLE, Options, WorkOptions, in_groups
from neuron_loader.store.formats.manifest import Folder, is_prepared
from neuron_loader.store.remote.mirror import open_anywhere
from neuron_loader.vllm import load_format, plugin_options, refusals
from neuron_loader.vllm.command_line import Launch
from neuron_loader.vllm.head_start import begin_fetching
from neuron_loader.vllm.plugin import OFF_SWITCH, is_switched_off
from neuron_loader.vllm.takeover import local_model

_PLUGIN_GROUPS = ("vllm.general_plugins", "vllm.platform_plugins", "vllm.io_processor_plugins")
_BLOCK_SIZE = 32


@dataclass
class ServeRequest:
    """What the user asked to serve, from both sides of `--` and from the plugin's variable."""

    name: str
    """The model as it was typed, which is what replies call it."""
    vllm: Vllm
    options: Options
    work: WorkOptions
    implied: Options = field(default_factory=lambda: Options())
    """What vLLM will ask for by itself, because of its own arguments."""

    def as_loaded(self) -> dict[str, Any]:
        """Return the options that the plugin will arrive at."""
        keywords = _keywords(self.implied) | _keywords(self.options)
        return {**self.implied, **self.options, "for_vllm": self.vllm.number, "neuron_config": keywords}

    def for_plugin(self) -> dict[str, Any]:
        """Return the options that vLLM has no flag for."""
        return {name: value for name, value in {**self.options, **self.work}.items() if name in PLUGIN_OPTIONS}

    def add_defaults(self, options: Mapping[str, Any]) -> None:
        """Take those of `options`, and of their NeuronConfig keywords, that the user gave neither us nor vLLM."""
        keywords = {name: value for name, value in _keywords(options).items() if name not in _keywords(self.implied)}
        merged = {**options, **self.options, "neuron_config": keywords | _keywords(self.options)}
        self.options = cast(Options, {name: value for name, value in merged.items() if value})


def plan_launch(typed: Sequence[str], options: Mapping[str, Any], progress: Progress, dry_run: bool = False) -> Launch:
    """Return the command that serves a model, having prepared the model if vLLM must read the result's config.

    `typed` is vLLM's arguments. `options` is the flags of `neuron-prep serve` that were given, and `model`.
    """
    ours = plugin_options.read(os.environ, {name: value for name, value in options.items() if name != "model"})
    if not (installed := installed_vllm()):
        raise ToolchainError(
            "vLLM is not installed beside neuron-loader, or is older than 0.4.2.", "Install both in one environment."
        )
    if is_switched_off():
        raise InputError(f"{OFF_SWITCH} is set, so vLLM would load the model its own way.", "Unset it.")

    # No upstream number describes one of AWS's builds, so there the modules outrank --for-vllm.
    vllm = numbered(ours["for_vllm"]) if "for_vllm" in ours and not installed.era.fork_of else installed
    launch = Launch(vllm.era, typed, dict(os.environ))
    merged = launch.merged_with({**options, **ours})
    if not (name := merged.pop("model", None)):
        raise InputError("No model was named.", "Run `neuron-prep serve MODEL`, or give --model after `--`.")
    of_the_model = {key: merged.pop(key) for key in MODEL_OPTIONS if key in merged}
    request = ServeRequest(name, vllm, cast(Options, of_the_model), cast(WorkOptions, merged))
    launch.model = local_model(os.path.expanduser(name), progress)
    folder = open_anywhere(launch.model, silent) if is_prepared(launch.model) else None

    if loader := _choose_loader(launch, request, folder):
        request.options["layout"] = loader.layout
        _plan_for_library(launch, request, folder, progress, dry_run)
    else:
        _plan_for_vllm_alone(launch, request, folder, progress)
    _listen_on_loopback(launch, progress)
    if launch.changes:
        note(progress, f"Starting {installed}, and adding: {' '.join(launch.changes)}")
    return launch


def _keywords(options: Mapping[str, Any]) -> dict[str, Any]:
    return dict(options.get("neuron_config") or {})


def _listen_on_loopback(launch: Launch, progress: Progress) -> None:
    """Keep a server that has no key to this machine. Left alone, vLLM answers anyone who can reach it."""
    if not {"host", "uds", "api_key"} & launch.given.keys() and not launch.environ.get("VLLM_API_KEY"):
        launch.add("--host", "127.0.0.1")
        note(progress, "Only this machine can reach the server. For others, give --host or --api-key after `--`.")


# Which library vLLM will drive.


def _choose_loader(launch: Launch, request: ServeRequest, folder: Folder | None) -> Loader | None:
    """Return the loader that this vLLM will use, or None if it will drive none of our libraries."""
    vllm, layout = request.vllm, request.options.get("layout")
    has_add_on = bool(installed_version(ADD_ON))
    loader = vllm.era.loader(installed_layouts(), launch.environ, has_add_on) if vllm.era.loaders else None
    if loader:
        stored = folder.manifest.settings.layout if folder else None
        loader = _steer(launch, loader, layout or stored or _usable_instead(launch, request, loader))
    needed = (loader.add_on or loader.library) if loader else ADD_ON
    if not installed_version(needed):
        if Trait.LOAD_FORMATS in vllm.era.traits and find_instance() is None:
            return None
        raise ToolchainError(f"{vllm} needs {needed} to use Neuron.", f"Run: {install_command(needed)}")
    if loader and layout not in (None, loader.layout):
        raise InputError(f"--layout is {layout}, but {vllm} will use {loader.layout} here.", "Leave it out.")
    return loader


def _usable_instead(launch: Launch, request: ServeRequest, usual: Loader) -> str | None:
    """Return the layout of another library that serves this model, where vLLM prefers one that is too old for us."""
    usable = [name for name in installed_layouts() if not too_old(BACKENDS[name].requirements)]
    if usual.layout in usable or not set(usable) & set(request.vllm.era.layouts):
        return None
    with suppress(UnsupportedError):
        source = in_groups(request.options, "source")
        family = open_checkpoint(launch.model, estimating=True, **source).architecture.family
        return next((name for name in usable if serves(request.vllm.number, name, family)), None)
    return None


def _steer(launch: Launch, usual: Loader, layout: str | None) -> Loader:
    """Tell vLLM to use this layout's library, if it can drive two, that one is installed and the user has not said."""
    drivable = [loader for loader in launch.era.loaders if loader.layout in installed_layouts()]
    wanted = next((loader for loader in drivable if loader.layout == layout), usual)
    if wanted.platform:
        if PLUGINS in launch.environ:
            return usual
        installed = {entry.name for group in _PLUGIN_GROUPS for entry in entry_points(group=group)}
        if rivals := installed & {loader.platform for loader in launch.era.loaders if loader != wanted}:
            launch.export(PLUGINS, ",".join(sorted(installed - rivals)))
        return wanted
    if wanted == usual or FRAMEWORK in launch.environ or Trait.CANNOT_BE_STEERED in launch.era.traits:
        return usual
    launch.export(FRAMEWORK, wanted.library)
    return wanted


def _plan_for_vllm_alone(launch: Launch, request: ServeRequest, folder: Folder | None, progress: Progress) -> None:
    """Complete the launch of a vLLM that runs a model of its own: on another platform, or on Neuron with no library."""
    on_neuron = not launch.era.loaders and installed_version(ADD_ON)
    cause = NEEDS_NO_FILES if on_neuron else "This vLLM has no Neuron back end."
    if unused := sorted({*request.for_plugin(), *({"layout"} & request.options.keys())} - {"for_vllm"}):
        raise InputError(f"{cause} So {', '.join(unused)} would do nothing.", "Leave it out.")
    if folder:
        remedy = f"Serve {folder.manifest.source['model']} itself." if on_neuron else f"Run: {install_command(ADD_ON)}"
        raise ToolchainError(f"{launch.model} is a prepared folder. {cause}", remedy)
    launch.pass_on(request.options)
    if on_neuron:
        note(progress, f"{cause} So vLLM loads this model, and nothing is prepared.")
    elif not is_url(launch.model):  # vLLM keeps those for a loader of its own
        launch.add("--load-format", load_format.NAME)


# What vLLM needs in order to drive one of our libraries.


def _plan_for_library(
    launch: Launch, request: ServeRequest, folder: Folder | None, progress: Progress, dry_run: bool
) -> None:
    """Complete the launch, having worked out from headers what vLLM will ask of the plugin."""
    layout = str(request.options["layout"])
    adapter = BACKENDS[layout].vllm
    _take_config_overrides(launch, request)
    adapter.refuse_misspelt(launch.overrides)
    implied = adapter.implied_options(launch.given, launch.environ)
    request.implied = cast(Options, implied | {"neuron_config": _keywords(implied) | launch.overrides})
    if folder:
        _follow_folder(launch, request, folder)
    if launch.given.get("trust_remote_code"):
        source = in_groups(request.options, "source")
        with suppress(UnsupportedError):  # sizing says so
            config = folder.config if folder else open_checkpoint(launch.model, estimating=True, **source).config
            refusals.refuse_remote_code(request.name, config)

    try:
        sizing = _settle_shapes(launch.model, request)
    except UnsupportedError as error:
        warn(progress, refusals.leave_to_stock(launch.model, layout, error, request.for_plugin()))
        request.add_defaults({"max_num_seqs": DEFAULT_VLLM_MAX_NUM_SEQS, "max_model_len": DEFAULT_MAX_MODEL_LEN})
    else:
        settings = sizing.settings
        fields = ("tp", "dtype", "max_model_len", "max_num_seqs", "quantize")
        request.add_defaults({name: getattr(settings, name) for name in fields})
        switches = adapter.switches(launch.era.traits, settings)
        for flag, value in switches.flags.items():
            launch.add(flag, value)
        for variable, value in switches.variables.items():
            launch.export(variable, value)
        if not folder and (is_url(launch.model) or sizing.is_remade or in_groups(request.for_plugin(), "source")):
            _prepare_first(launch, request, progress, dry_run)
        if settings.draft_config:
            _name_the_draft(launch, settings)
        if folder and not dry_run:
            begin_fetching(folder, settings.ranks)

    if folder or launch.model != request.name:
        launch.add("--served-model-name", request.name, *_other_names(request.name, folder))
    launch.pass_on(request.options)
    launch.add_neuron_needs()
    _settle_prefix_caching(launch, request, progress)
    launch.environ[plugin_options.VARIABLE] = json.dumps(request.for_plugin())


def _take_config_overrides(launch: Launch, request: ServeRequest) -> None:
    """Make vLLM's overrides of RoPE our own option. The prepared folder's config then tells vLLM of them."""
    if theirs := plugin_options.overrides_in(launch.given).get("hf_overrides"):
        if request.options.setdefault("hf_overrides", theirs) != theirs:
            raise InputError("The model's RoPE is overridden both before `--` and after it.", "Give it once.")
        for name in plugin_options.CONFIG_OVERRIDES:
            launch.drop(f"--{name.replace('_', '-')}", takes_value=True)


def _follow_folder(launch: Launch, request: ServeRequest, folder: Folder) -> None:
    """Ask for the folder's weights as they are and, given no shapes, for the graphs that were compiled last."""
    adapter = BACKENDS[folder.manifest.settings.layout].vllm
    newest = newest_settings(folder, {**request.options, "for_vllm": None})
    if newest and not launch.environ.keys() & set(adapter.bucket_variables):
        options = graph_options(newest)
        keywords = {name: value for name, value in _keywords(options).items() if name not in adapter.scheduler_keywords}
        if "sampling" in request.options or adapter.sampling_keyword in _keywords(request.as_loaded()):
            keywords.pop(adapter.sampling_keyword, None)
        options.pop("sampling", None)  # the plugin follows the folder in that, whatever the shapes
        request.add_defaults(options | {"neuron_config": keywords})
    request.add_defaults({"neuron_config": adapter.weight_keywords(folder.manifest.settings.own_keywords)})


def _settle_shapes(model: str, request: ServeRequest) -> Sizing:
    """Choose the batch size and length where the user did not, and refuse a KV cache that cannot fit."""
    instance, options = find_instance(request.work.get("instance")), request.as_loaded()
    sizing = size_up(model, options)
    sizing = sizing.shrunk_to_fit(instance, count="max_num_seqs" not in options, length="max_model_len" not in options)
    check_fit(sizing.architecture, sizing, sizing.settings, instance, silent)  # the plugin gives the warnings
    return sizing


def _prepare_first(launch: Launch, request: ServeRequest, progress: Progress, dry_run: bool) -> None:
    """Convert now and serve the folder, since vLLM must find the config and tokenizer of its model on this machine."""
    options = request.as_loaded() | in_groups(request.work, "host")
    if dry_run:
        note(progress, f"A real start first converts {request.name}, and puts the folder in place of PREPARED_FOLDER.")
        launch.model = "PREPARED_FOLDER"
    else:
        options |= in_groups(request.work, "compiler") if _knows_the_graphs(launch, request) else {"compile": "skip"}
        launch.model = str(prepare(launch.model, progress=progress, **options).path)
    request.options = cast(Options, {name: v for name, v in request.options.items() if TABLE[name].group != "source"})
    launch.drop("--revision", takes_value=True)


def _knows_the_graphs(launch: Launch, request: ServeRequest) -> bool:
    """Return whether to compile while converting. Some of vLLM's settings reach the graphs only through the plugin."""
    has_buckets = launch.environ.keys() & set(BACKENDS[str(request.options["layout"])].vllm.bucket_variables)
    return not (has_buckets or launch.given.get("enable_prefix_caching") or request.work.get("cached_only"))


def _other_names(name: str, folder: Folder | None) -> list[str]:
    """Return the name of a folder's source, which clients may use too, unless it is a path on some other machine."""
    source = folder.manifest.source["model"] if folder else name
    return [] if source == name or (os.path.isabs(source) and not os.path.exists(source)) else [source]


def _name_the_draft(launch: Launch, settings: Settings) -> None:
    """Tell vLLM of the draft. By now the model is a prepared folder, unless the user has told it already."""
    if launch.era.is_in_tree and "speculative_config" not in launch.given:
        raise InputError(
            "Only vllm-neuron can be told of a draft by us.",
            "Give this vLLM the source model, and its own flags for speculative decoding after `--`.",
        )
    for flag, value in BACKENDS[settings.layout].vllm.draft_flags(settings, str(Path(launch.model, DRAFT))).items():
        launch.add(flag, value)


def _settle_prefix_caching(launch: Launch, request: ServeRequest, progress: Progress) -> None:
    """Give prefix caching its blocks where the library has a paged KV cache, and turn it off elsewhere."""
    wanted, traits = launch.given.get("enable_prefix_caching"), launch.era.traits
    if Trait.SMALL_BLOCKS in traits:
        note(progress, "The block size will be --max-model-len, which this vLLM has no flag for.")
    is_paged = Trait.MAY_CACHE_PREFIXES in traits and BACKENDS[str(request.options["layout"])].vllm.scheduler_keywords
    if wanted and is_paged:
        block_size, options = launch.given.get("block_size", _BLOCK_SIZE), request.as_loaded()
        blocks = refusals.cache_blocks(options["max_model_len"], block_size, options["max_num_seqs"])
        launch.add("--block-size", block_size)
        launch.add("--num-gpu-blocks-override", launch.overrides.get("pa_num_blocks", blocks))
    elif wanted:
        launch.drop("--enable-prefix-caching")
        warn(progress, "Leaving out --enable-prefix-caching: here it saves nothing, and equal prompts would collide.")
    elif Trait.CACHES_PREFIXES in traits:
        launch.add("--no-enable-prefix-caching")
