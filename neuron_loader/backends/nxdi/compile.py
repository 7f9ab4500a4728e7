"""Compiles for NxD Inference: the cache keys, the fallbacks, and the two jobs that run it in watched children."""

import json
import shlex
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from neuron_loader.backends.graph_patches import applied, patch_fields
from neuron_loader.backends.nxd import compile as nxd
from neuron_loader.backends.nxd.compile import in_graphs
from neuron_loader.backends.nxd.signature import Signature, signature_of
from neuron_loader.backends.nxd.tracing import (
    FIRST_VARIABLES,
    KEYED_VARIABLES,
    LATER_VARIABLES,
    drop_harmful_variables,
    resumable_compilers,
    set_among,
    weightless_tracing,
    with_user_flags,
)
from neuron_loader.backends.nxdi import earlier, speculation
from neuron_loader.backends.nxdi.application import build, cases_in_graphs, check_rank_files, keywords_for
from neuron_loader.backends.nxdi.decoder.options import layers_stand_alone
from neuron_loader.backends.nxdi.options import LIBRARY
from neuron_loader.backends.nxdi.patches import GRAPH_PATCHES, config_patches
from neuron_loader.backends.nxdi.weights import PLAIN_DRAFT
from neuron_loader.checkpoint.draft import DRAFT
from neuron_loader.compiling.fallbacks import LEAST_OPTIMISED, ONE_PROCESS, Fallback
from neuron_loader.compiling.flags import compiler_options
from neuron_loader.compiling.parallel import SlotLimits
from neuron_loader.compiling.sets import Compiled, Request
from neuron_loader.families.config import Architecture
from neuron_loader.host.packages import installed_version
from neuron_loader.options.settings import Settings

_ALWAYS_AT_O1 = ("qwen2", "mixtral")

LAYER_MARKERS = Fallback(
    """--neuron-config '{"layer_boundary_markers": true}'""",
    "has the compiler take a layer at a time, at a cost in speed that nobody has measured",
    lambda settings: settings.with_default_keywords({"layer_boundary_markers": True}),
)
_LATER_PACKAGES = ("libneuronxla", "nki", "torch-xla", "transformers")


def fallbacks(model: Architecture) -> tuple[Fallback, ...]:
    """Return what makes this model's graphs lighter to compile, in the order in which it is tried."""
    rest = (ONE_PROCESS, LAYER_MARKERS) if layers_stand_alone(model) else (ONE_PROCESS,)
    return rest if model.family in _ALWAYS_AT_O1 else (LEAST_OPTIMISED, *rest)


def compile_graphs(request: Request) -> Compiled:
    """Return the folder's set of graphs for the request, compiled now if it is not there."""
    tracer = nxd.Tracer(LIBRARY, _candidate_key_fields, describe, compile_model, check_rank_files, _set_key_fields)
    if speculation.is_plain(request.settings):
        check = partial(check_rank_files, weights=PLAIN_DRAFT)
        tracer = tracer._replace(
            draft=tracer._replace(key_fields=lambda each: [draft_key_fields(each)], check_rank_files=check)
        )
    return nxd.compile_graphs(request, tracer)


def _candidate_key_fields(request: Request) -> list[nxd.KeyFields]:
    return [graph_key_fields(request), *earlier_key_fields(request)]


def _set_key_fields(request: Request) -> nxd.KeyFields:
    """Return what only the set depends on: a patched pad_token_id is in neuron_config.json, and in no graph."""
    patched = config_patches(request.folder.config, request.settings.max_model_len)
    return {name: value for name, value in patched.items() if name == "pad_token_id"}


def graph_key_fields(request: Request) -> dict[str, Any]:
    """Return the cache-key fields of model.pt: everything that decides it."""
    first = _first_key_fields(request)
    versions = {name: version for name in _LATER_PACKAGES if (version := installed_version(name))}
    return first | {
        "model": first["model"] | config_patches(request.folder.config, request.settings.max_model_len),
        "compiler_flags": shlex.join(compiler_options(request.settings)["flags"]),
        "environment": set_among(*KEYED_VARIABLES),
        "versions": first["versions"] | versions,
        **_patch_fields(request.folder.config, request.settings, first["neuron_config"]),
    }


def draft_key_fields(request: Request) -> dict[str, Any]:
    """Return the cache-key fields of a plain draft's model.pt. Such a draft is a model of its own."""
    config, settings = dict(request.settings.draft_config or {}), speculation.of_the_draft(request.settings)
    keywords = keywords_for(config, request.folder.manifest.storage[DRAFT], settings)
    return {name: value for name, value in graph_key_fields(request).items() if name != "patches"} | {
        "model": in_graphs(config) | config_patches(config, settings.max_model_len),
        "neuron_config": keywords,
        **_patch_fields(config, settings, keywords),
    }


def earlier_key_fields(request: Request) -> list[dict[str, Any]]:
    """Return the cache-key fields under which earlier releases kept a model.pt that is right for this request."""
    if by_aws := earlier.gemma_3_key_fields(graph_key_fields(request)):
        return [by_aws]
    wrong_window = "sliding_window" in config_patches(request.folder.config, request.settings.max_model_len)
    if wrong_window or "patches" in graph_key_fields(request) or set_among(*LATER_VARIABLES):
        return []
    return [_first_key_fields(request)]


def _patch_fields(config: Mapping[str, Any], settings: Settings, keywords: dict[str, Any]) -> dict[str, list[str]]:
    return patch_fields(GRAPH_PATCHES, *cases_in_graphs(config, settings.with_only_keywords(keywords)))


def _first_key_fields(request: Request) -> dict[str, Any]:
    settings = request.settings
    return {
        "model": in_graphs(request.folder.config),
        "neuron_config": keywords_for(request.folder.config, request.folder.manifest.storage, settings),
        "target": compiler_options(settings)["target"],
        "compiler_flags": settings.compiler_flags,
        "environment": set_among(*FIRST_VARIABLES, "NEURON_CC_FLAGS"),
        "versions": dict(request.toolchain.versions),
    }


def describe(config_folder: Path, keywords: dict[str, Any], out: Path) -> Signature:
    """Have NxDI write its neuron_config.json into `out`, and return the weights that one rank of its model takes."""
    model = _model(config_folder, keywords)
    model.config.save(str(out))

    def instance() -> Any:
        if DRAFT in keywords:
            from neuronx_distributed.parallel_layers.parallel_state import initialize_speculative_draft_group

            initialize_speculative_draft_group(model.neuron_config.tp_degree)
        return model.models[0].get_model_instance()

    return signature_of(instance, model.neuron_config)


def compile_model(name: str, key_fields: dict[str, Any], cache: Path, out: Path, limits: SlotLimits) -> None:
    """Trace and compile every graph into `out`/model.pt. It sees only the `key_fields` that the file's key covers."""
    out.mkdir()
    (out / "config.json").write_text(json.dumps(key_fields["model"]))
    model = _model(out, key_fields["neuron_config"])
    for submodel in model.models:
        submodel.compiler_args = with_user_flags(submodel.compiler_args, key_fields["compiler_flags"])
    with (
        weightless_tracing(),
        applied(GRAPH_PATCHES, key_fields),
        resumable_compilers(cache, name, key_fields["versions"], limits),
    ):
        model.compile(str(out))


def _model(config_folder: Path, keywords: dict[str, Any]) -> Any:
    drop_harmful_variables()
    return build(config_folder, keywords)
