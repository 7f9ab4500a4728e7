"""Replaces `load_weights` on vLLM's Neuron model classes: prepare on a miss, then load in bounded memory."""

import functools
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, cast

from huggingface_hub import constants as hub

from neuron_loader.api import load
from neuron_loader.api.prepare import prepare
from neuron_loader.capacity.fit import check_fit
from neuron_loader.errors import InputError, UnsupportedError, explaining_os_errors
from neuron_loader.events import Progress, note
from neuron_loader.host.instances import find_instance
from neuron_loader.host.packages import installed_version
from neuron_loader.request.vllm_presets import NO_DEVICE_SAMPLING
from neuron_loader.settings import DEFAULT_MAX_MEMORY, Options
from neuron_loader.store.manifest import GRAPHS, is_prepared, open_folder
from neuron_loader.vllm.extras import read_extras
from neuron_loader.vllm.log import log_progress, logger
from neuron_loader.vllm.sizing import size_folder

Translator = Callable[[str, Mapping[str, Any]], Options]

ARTIFACTS = "NEURON_COMPILED_ARTIFACTS"


class _LeaveToStock(Exception):
    """Says why this load is not ours to do."""


def install(model_class: Any, translate: Translator, after_load: Callable[[Any], None] = lambda model: None) -> None:
    stock_init, stock_load = model_class.__init__, model_class.load_weights

    @functools.wraps(stock_init)
    def init(self: Any, config: Any, *args: Any, **kwargs: Any) -> None:
        stock_init(self, config, *args, **kwargs)
        # `load_weights` is not told of --revision, but the config remembers the commit that it was read from.
        self._hub_commit = getattr(config, "_commit_hash", None)

    @functools.wraps(stock_load)
    def load_weights(self: Any, model_name_or_path: str, *args: Any, **arguments: Any) -> Any:
        try:
            with explaining_os_errors():
                self.model = _load(model_name_or_path, self._hub_commit, translate, arguments)
        except _LeaveToStock as reason:
            logger.warning("neuron-loader: leaving %s to vLLM's own loader. %s", model_name_or_path, reason)
        else:
            return after_load(self)
        return stock_load(self, model_name_or_path, *args, **arguments)

    model_class.__init__, model_class.load_weights = init, load_weights


def _load(model: str, commit: str | None, translate: Translator, arguments: Mapping[str, Any]) -> Any:
    progress, extras = log_progress(), read_extras(os.environ)
    version = extras.pop("for_vllm", None) or installed_version("vllm") or "0"
    instance, max_memory = extras.pop("instance", None), extras.pop("max_memory", DEFAULT_MAX_MEMORY)
    compiling = {name: extras.pop(name) for name in ("compile_memory", "cached_only") if name in extras}

    try:
        options = _with_extras(translate(version, arguments), extras)
        if options["layout"] == "nxdi" and os.environ.get(ARTIFACTS):
            model = _folder_around(Path(os.environ[ARTIFACTS]), progress)
        if is_prepared(model):
            folder = open_folder(model)
            sizing = size_folder(folder, options)
            settings = sizing.settings
            check_fit(sizing.architecture, sizing, settings, find_instance(instance), progress)
        else:
            source, revision = _as_the_user_named_it(model, commit)
            prepared = prepare(
                source,
                revision=revision,
                max_memory=max_memory,
                instance=instance,
                progress=progress,
                **compiling,
                **options,
            )
            folder, settings = open_folder(prepared.path), prepared.settings
    except UnsupportedError as error:
        if is_prepared(model) or extras:
            raise  # the stock loader cannot read a prepared folder, and would ignore our options
        raise _LeaveToStock(" ".join(error.message.split())) from None

    note(progress, f"Loading {folder.path}")
    return load.load_folder(folder, settings, progress=progress, **compiling)


def _as_the_user_named_it(model: str, commit: str | None) -> tuple[str, str | None]:
    """Offline, newer vLLMs swap a hub id for its snapshot's path, which as a local folder would be another source."""
    in_hub_cache = re.escape(hub.HF_HUB_CACHE) + r"/models--([^/]+)/snapshots/([0-9a-f]{40})"
    if hub.HF_HUB_OFFLINE and (snapshot := re.fullmatch(in_hub_cache, model)):
        return snapshot[1].replace("--", "/"), snapshot[2]
    return model, None if os.path.exists(model) else commit


def _with_extras(asked: Options, extras: Mapping[str, Any]) -> Options:
    theirs: Any = asked["neuron_config"]
    config = {**theirs, **extras.get("neuron_config", {})}
    if bool(config.get("on_device_generation")) != bool(theirs.get("on_device_generation")):
        raise InputError(
            "Our neuron_config and vLLM disagree on on_device_generation, so vLLM would mistake tokens for logits.",
            f"Leave it out, and set {NO_DEVICE_SAMPLING}=1 to sample on the host.",
        )
    return cast(Options, {**asked, **extras, "neuron_config": config})


def _folder_around(artifacts: Path, progress: Progress) -> str:
    """The prepared folder that these graphs belong to. Its graphs for vLLM's flags are used, which may be others."""
    parent = artifacts.resolve().parent
    if parent.name != GRAPHS or not is_prepared(parent.parent):
        raise _LeaveToStock(f"{ARTIFACTS} names artifacts that are not in a prepared folder.")
    note(progress, f"{ARTIFACTS} is inside {parent.parent}, so that is the model.")
    return str(parent.parent)
