"""Replaces `load_weights` on vLLM's Neuron model classes: prepare on a miss, then load in bounded memory."""

import functools
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from huggingface_hub import constants as hub

from neuron_loader.api import load
from neuron_loader.api.prepare import prepare
from neuron_loader.backends import BACKENDS
from neuron_loader.backends.optimum.options import SIZES
from neuron_loader.backends.vllm_adapter import VllmAdapter
from neuron_loader.capacity.fit import check_fit
from neuron_loader.capacity.subjects import size_folder
from neuron_loader.checkpoint import open_checkpoint
from neuron_loader.checkpoint.opening import NO_ADAPTER
from neuron_loader.compiling.sets import CompileOptions, newest_settings
from neuron_loader.compiling.toolchain import too_old
from neuron_loader.errors import (
    InputError,
    MismatchError,
    NeuronLoaderError,
    ResourceError,
    UnsupportedError,
    explaining_os_errors,
    front_end,
)
from neuron_loader.events import Progress, note
from neuron_loader.host.instances import find_instance
from neuron_loader.host.packages import installed_version, release
from neuron_loader.host.stages import timed_start
from neuron_loader.host.vllm_eras import ERAS, OPTIMUM, Loader, Vllm, installed_vllm, numbered
from neuron_loader.io.hub import HubFolder
from neuron_loader.io.schemes import is_url
from neuron_loader.io.source import is_licence
from neuron_loader.options.parsing import VllmKeywords
from neuron_loader.options.presets import sampling_in, sampling_of
from neuron_loader.options.settings import Settings
from neuron_loader.options.table import in_groups
from neuron_loader.store.disk.links import EXPORTED
from neuron_loader.store.formats.manifest import GRAPHS, Folder, is_prepared, open_folder
from neuron_loader.store.remote.folder import find_remote
from neuron_loader.store.remote.mirror import find_anywhere, mirror, open_anywhere
from neuron_loader.terminal import shell_command, some
from neuron_loader.vllm import plugin_options, refusals
from neuron_loader.vllm.plugin import log_progress, logger
from neuron_loader.vllm.plugin_options import VARIABLE, lost_on_stock, model_options

_in_stock_load = ContextVar("in_stock_load", default=False)
_tokenizer: ContextVar[str | None] = ContextVar("tokenizer", default=None)
_NOT_UNDERSTOOD = (LookupError, AttributeError, TypeError)


class Loaded(NamedTuple):
    """How the model inside one of vLLM's model classes was loaded."""

    loader: Loader
    is_stock: bool

    @property
    def adapter(self) -> VllmAdapter:
        """What we know of its library."""
        return BACKENDS[self.loader.layout].vllm


def how_loaded(holder: Any) -> Loaded | None:
    """Return how vLLM's model object got its model, or None for a class that we leave alone, such as one for images."""
    return getattr(holder, "neuron_loader_loaded", None)


@contextmanager
def serving_with_tokenizer(name: str) -> Iterator[None]:
    """Note where vLLM found its tokenizer, which it does not tell `load_weights`."""
    token = _tokenizer.set(name)
    try:
        yield
    finally:
        _tokenizer.reset(token)


def local_model(model: str, progress: Progress) -> str:
    """Return the path of the mirror if `model` is a remote prepared folder, since vLLM reads its config from files."""
    with explaining_os_errors():
        remote = find_remote(model, progress)
        return str(mirror(remote, progress).path) if remote else model


def install(module: ModuleType, loader: Loader) -> None:
    """Take over the module's text model, and make its other ways of loading say that they are not ours."""
    if loader == OPTIMUM:
        return _take_over_optimum(module)
    # The name was misspelt until 0.6.4, and for longer in AWS's builds.
    text_model = getattr(module, "NeuronCasualLM", None) or module.NeuronCausalLM
    drafted = getattr(module, "NeuronSpeculationCausalLM", None) if BACKENDS[loader.layout].takes_drafts else None
    ours = [text_model, *filter(None, [drafted])]
    for holder_class in ours:
        _take_over(holder_class, loader)
    for name, member in list(vars(module).items()):
        if any(member is each for each in ours) or getattr(member, "__module__", None) != module.__name__:
            continue
        if isinstance(member, type) and "load_weights" in vars(member):
            _leave_to_stock(member, "load_weights", loader, f"{name} is not supported.")
        elif name.endswith("_speculation_model") and not drafted:
            _leave_to_stock(module, name, loader, "Speculative decoding is not supported.")
    return None


def _take_over(holder_class: Any, loader: Loader) -> None:
    stock_init, stock_load = holder_class.__init__, holder_class.load_weights

    @functools.wraps(stock_init)
    def init(holder: Any, *args: Any, **kwargs: Any) -> None:
        stock_init(holder, *args, **kwargs)
        holder._neuron_loader_config = args[0] if args else kwargs.get("config")  # not every class keeps it

    @functools.wraps(stock_load)
    def load_weights(holder: Any, model_name_or_path: str, *args: Any, **arguments: Any) -> Any:
        stock_call = functools.partial(stock_load, holder, model_name_or_path, *args, **arguments)
        if _in_stock_load.get():
            return stock_call()
        arguments = arguments | dict(zip(["draft_model_name_or_path"], args, strict=False))
        extras, vllm_adapter = plugin_options.read(os.environ), BACKENDS[loader.layout].vllm
        variable = vllm_adapter.artifacts_variable
        artifacts = os.environ.get(variable) if variable else None
        folder = _folder_around(artifacts) if artifacts else None
        source, is_foreign = folder or model_name_or_path, bool(artifacts and not folder)
        try:
            if is_foreign:
                raise UnsupportedError(f"{variable} names graphs that are not in a prepared folder.", "Unset it.")
            with front_end(), explaining_os_errors():
                model = _load(source, holder._neuron_loader_config, loader, arguments, extras)
        except Exception as error:
            warning = _give_way(error, source, loader, extras, has_graphs=is_foreign)
        else:
            holder.neuron_loader_loaded = Loaded(loader, is_stock=False)
            return vllm_adapter.hand_over(holder, model)
        with suppress(*_NOT_UNDERSTOOD):
            if not (is_foreign or vllm_adapter.sampling_override(arguments) or sampling_in(os.environ) == "device"):
                vllm_adapter.make_stock_sample_on_host(arguments, holder._neuron_loader_config.vocab_size)
        holder.neuron_loader_loaded = Loaded(loader, is_stock=True)
        return _run_stock(stock_call, warning)

    holder_class.__init__, holder_class.load_weights = init, load_weights


def _take_over_optimum(module: ModuleType) -> None:
    """Replace the class method with which optimum-neuron's plugin makes its model from vLLM's config objects."""
    holder_class = module.OptimumNeuronModelForCausalLM
    stock_create = holder_class.create

    def create(model_config: Any, parallel_config: Any, scheduler_config: Any, load_config: Any) -> Any:
        stock_call = functools.partial(stock_create, model_config, parallel_config, scheduler_config, load_config)
        model, extras = model_config.model, plugin_options.read(os.environ)
        if is_prepared(model):
            extras = _as_exported(open_anywhere(model, None), extras) | extras
        elif _is_exported(model, model_config.revision) and not lost_on_stock(extras):
            dtype = "f32" if "float32" in str(model_config.dtype) else "bf16"
            config = model_config.hf_config.to_dict() if model_config.hf_config else {}
            if fault := BACKENDS[OPTIMUM.layout].vllm.stock_fault(config, dtype):
                raise refusals.wrong_on_stock(f"{model} is an export in which {fault}.", "Serve its checkpoint.")
            return marked(stock_call(), is_stock=True)
        arguments = {"model": model_config, "parallel": parallel_config, "scheduler": scheduler_config}
        try:
            with front_end(), explaining_os_errors():
                loaded = _load(model, model_config.hf_config, OPTIMUM, arguments, extras)
            return marked(holder_class(loaded), is_stock=False)
        except Exception as error:
            warning = _give_way(error, model, OPTIMUM, extras)
        return marked(_run_stock(stock_call, warning), is_stock=True)

    def marked(holder: Any, is_stock: bool) -> Any:
        holder.neuron_loader_loaded = Loaded(OPTIMUM, is_stock)
        return holder

    holder_class.create = staticmethod(create)


def _is_exported(model: str, revision: str | None) -> bool:
    """Return whether optimum-neuron has exported this model already, as a folder or on the hub."""
    if os.path.isdir(model) or is_url(model):
        return all(Path(model, name).exists() for name in EXPORTED)
    try:
        return HubFolder(model, revision or "main", keep_download=False, progress=None).names.issuperset(EXPORTED)
    except NeuronLoaderError:  # preparing it will say why
        return False


def _as_exported(folder: Folder, extras: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options of the folder's newest graphs that vLLM has no say in, as they would be without us."""
    settings = newest_settings(folder) or folder.manifest.settings
    left_out = {*SIZES, *([BACKENDS[OPTIMUM.layout].vllm.sampling_keyword] if "sampling" in extras else [])}
    keywords = {name: value for name, value in settings.neuron_config.items() if name not in left_out}
    options = {"neuron_config": keywords, "compiler_flags": settings.compiler_flags, "target": settings.target}
    return {name: value for name, value in options.items() if value}


def _give_way(error: Exception, model: str, loader: Loader, extras: Mapping[str, Any], has_graphs: bool = False) -> str:
    """Return the warning with which vLLM's own loader gets a model that we failed on. Raise if it would fail too."""
    if not _is_our_limit(error, loader):
        raise error
    return refusals.leave_to_stock(model, loader.layout, error, extras, has_graphs=has_graphs)


def _leave_to_stock(owner: Any, name: str, loader: Loader, reason: str) -> None:
    stock_load = getattr(owner, name)

    @functools.wraps(stock_load)
    def load_with_a_warning(*args: Any, **kwargs: Any) -> Any:
        stock_call = functools.partial(stock_load, *args, **kwargs)
        if _in_stock_load.get():
            return stock_call()
        # The model comes by its name, or in vLLM's ModelConfig.
        names = (getattr(each, "model", each) for each in (*args, *kwargs.values()))
        model = next((each for each in names if isinstance(each, str)), "")
        warning = refusals.leave_to_stock(
            model, loader.layout, UnsupportedError(reason), plugin_options.read(os.environ)
        )
        return _run_stock(stock_call, warning)

    setattr(owner, name, load_with_a_warning)


def _run_stock(stock_call: Callable[[], Any], warning: str) -> Any:
    logger.warning("neuron-loader: %s", warning)
    token = _in_stock_load.set(True)
    try:
        return stock_call()
    finally:
        _in_stock_load.reset(token)


def _is_our_limit(error: Exception, loader: Loader) -> bool:
    """Return whether vLLM might succeed alone. With a release of the library that we do not know, it always might."""
    if isinstance(error, UnsupportedError):
        return True
    if isinstance(error, InputError | ResourceError) and not isinstance(error, MismatchError):
        return False
    backend, version = BACKENDS[loader.layout], installed_version(loader.library)
    is_unknown = version and release(version)[:2] not in backend.vllm.known_releases
    return bool(is_unknown or too_old(backend.requirements))


def _load(model: str, config: Any, loader: Loader, arguments: Mapping[str, Any], extras: dict[str, Any]) -> Any:
    """Return the library's model for vLLM's `arguments`, preparing it on a miss. `config` is as vLLM read it."""
    with timed_start(progress := log_progress()):
        folder, settings = _provide(model, config, loader, arguments, extras, progress)
        note(progress, f"Loading {folder.name}")
        return load.load_folder(folder, settings, progress, CompileOptions(**in_groups(extras, "compiler")))


def _provide(
    model: str, config: Any, loader: Loader, arguments: Mapping[str, Any], extras: dict[str, Any], progress: Progress
) -> tuple[Folder, Settings]:
    """Return the prepared folder to load, found or made, and the settings that vLLM asks for."""
    options = _options(loader, arguments, extras, None)
    if folder := find_anywhere(model, progress):
        if folder.manifest.settings.draft_config and not options.get("draft"):
            raise _unexpected_draft()
        sizing = size_folder(folder, _options(loader, arguments, extras, folder))
        settings = sizing.settings
        check_fit(sizing.architecture, sizing, settings, find_instance(extras.get("instance")), progress)
    else:
        refusals.refuse_images(model, config)
        # `load_weights` is not told of --revision, but the config remembers the commit that it was read from.
        source, revision = _as_the_user_named_it(model, getattr(config, "_commit_hash", None))
        run = functools.partial(prepare, source, revision=revision, progress=progress, **in_groups(extras, "host"))
        if extras.get("cached_only"):  # the graphs in the cache may be ones that sample on the device
            options = _options(loader, arguments, extras, open_folder(run(compile="skip", **options).path))
        prepared = run(**in_groups(extras, "compiler"), **options)
        folder, settings = open_folder(prepared.path), prepared.settings
        if in_groups(extras, "source").keys() - {"draft", "hf_overrides"} and extras.get("adapter") != NO_ADAPTER:
            _require_same_tokenizer(model, revision, config, folder)
    return folder, settings


def _require_same_tokenizer(model: str, revision: str | None, config: Any, folder: Folder) -> None:
    """Refuse an adapter or a --tokenizer whose files vLLM would not use: it read those of `model` before we ran."""
    remedy = (
        f"Serve the prepared folder, without those options in {VARIABLE}:\n"
        f"  {shell_command(['neuron-prep', 'serve', folder.path])}"
    )
    theirs, ours = getattr(config, "vocab_size", None), folder.config["vocab_size"]
    if theirs not in (None, ours):
        raise InputError(f"vLLM expects the {theirs} tokens of {model}, but the prepared model has {ours}.", remedy)
    tokenizer = _tokenizer.get() or model
    if os.path.exists(tokenizer) and os.path.samefile(tokenizer, folder.path):
        return
    base = open_checkpoint(model, None if os.path.exists(model) else revision, adapter=NO_ADAPTER, estimating=True)
    in_use = {name: file.read(0, file.size) for name, file in base.auxiliary_files.items()}
    names = [name for name in folder.manifest.auxiliary_files if not is_licence(name) and not name.startswith("draft/")]
    if differing := [name for name in names if in_use.get(name) != (folder.path / name).read_bytes()]:
        raise InputError(f"vLLM would ignore the prepared model's {some(differing)}, and use {model}'s.", remedy)


def _options(
    loader: Loader, arguments: Mapping[str, Any], extras: Mapping[str, Any], folder: Folder | None
) -> dict[str, Any]:
    """Return what vLLM asks for, with the user's own options on top.

    vLLM's default of sampling on the device gives way to ours, unless the `folder` was last compiled that way.
    """
    adapter, vllm = BACKENDS[loader.layout].vllm, _caller(loader, extras)
    traits = vllm.era.traits
    try:
        asked, override = adapter.translate(traits, arguments), adapter.sampling_override(arguments)
    except _NOT_UNDERSTOOD as error:
        raise UnsupportedError(f"{vllm} asks for its model in a way that we do not know: {error!r}.") from error
    if "draft" in extras and not asked.get("draft"):
        raise _unexpected_draft()

    theirs, ours = asked["neuron_config"], extras.get("neuron_config", {})
    newest = folder and newest_settings(folder)
    usual = "device" if asked.get("draft") else sampling_of(newest) if newest else None
    sampling = extras.get("sampling") or override or sampling_in(os.environ) or usual
    if not (sampling == "device" and theirs.get(adapter.sampling_keyword)):
        shapes = {name: asked[name] for name in ("tp", "dtype", "max_model_len", "max_num_seqs")}
        ours = adapter.sampling_preset(traits, Settings(loader.layout, **shapes), sampling) | ours
    adapter.check_keywords(traits, theirs, ours)
    stack = {"layout": loader.layout, "for_vllm": vllm.number, "neuron_config": VllmKeywords(theirs | ours)}
    return asked | model_options(extras) | stack


def _unexpected_draft() -> InputError:
    return InputError(
        "The model has a draft, and vLLM does not expect one.",
        "Start it with `neuron-prep serve`, or give vLLM --speculative-config.",
    )


def _caller(loader: Loader, extras: Mapping[str, Any]) -> Vllm:
    """Return the vLLM that the user named, else the installed one, else the first that could have made this call."""
    named = numbered(extras["for_vllm"]) if "for_vllm" in extras else None
    first = numbered(next(era.since for era in ERAS if loader in era.loaders))
    return next(vllm for vllm in (named, installed_vllm(), first) if vllm and loader.layout in vllm.era.layouts)


def _as_the_user_named_it(model: str, commit: str | None) -> tuple[str, str | None]:
    """Return the hub id and commit of a snapshot's path, which newer vLLMs put in the id's place when offline."""
    in_hub_cache = re.escape(hub.HF_HUB_CACHE) + r"/models--([^/]+)/snapshots/([0-9a-f]{40})"
    if hub.HF_HUB_OFFLINE and (snapshot := re.fullmatch(in_hub_cache, model)):
        return snapshot[1].replace("--", "/"), snapshot[2]
    return model, None if os.path.exists(model) else commit


def _folder_around(artifacts: str) -> str | None:
    """Return the prepared folder that these graphs belong to, if any. vLLM's flags then choose among its graphs."""
    parent = Path(artifacts).resolve().parent
    return str(parent.parent) if parent.name == GRAPHS and is_prepared(parent.parent) else None
