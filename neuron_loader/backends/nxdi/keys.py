"""The facts under which a model.pt is cached."""

import os
import shlex
from typing import Any

from neuron_loader.backends.nxdi.application import keywords_for
from neuron_loader.backends.nxdi.mends import mends
from neuron_loader.compiling.flags import compiler_options
from neuron_loader.compiling.sets import Request
from neuron_loader.host.packages import installed_version

# Fields that never reach a graph, and that a fine-tune often changes.
_NOT_IN_GRAPHS = {
    "_name_or_path",
    "bos_token_id",
    "dtype",
    "eos_token_id",
    "torch_dtype",
    "transformers_version",
    "use_cache",
}
_VARIABLES = ("DISABLE_NUMERIC_CC_TOKEN", "NEURON_LOGICAL_NC_CONFIG")
# The first release left these out of its keys.
_LATER_VARIABLES = ("NEURON_COMBINE_KV_ALLOCATIONS", "NKI_FRONTEND_FRAMEWORK", "XLA_DOWNCAST_BF16", "XLA_USE_BF16")
KEYED_VARIABLES = (*_VARIABLES, *_LATER_VARIABLES)
_LATER_PACKAGES = ("libneuronxla", "nki", "torch-xla", "transformers")


def graph_facts(request: Request) -> dict[str, Any]:
    """Everything that decides model.pt."""
    first = _first_facts(request)
    versions = {name: version for name in _LATER_PACKAGES if (version := installed_version(name))}
    return first | {
        "model": first["model"] | mends(request.folder.config, request.settings.max_model_len),
        "compiler_flags": shlex.join(compiler_options(request.settings)["flags"]),
        "environment": _set_among(*KEYED_VARIABLES),
        "versions": first["versions"] | versions,
    }


def earlier_facts(request: Request) -> list[dict[str, Any]]:
    """The facts under which earlier releases kept a model.pt that is right for this request."""
    wrong_window = "sliding_window" in mends(request.folder.config, request.settings.max_model_len)
    return [] if wrong_window or _set_among(*_LATER_VARIABLES) else [_first_facts(request)]


def _first_facts(request: Request) -> dict[str, Any]:
    settings = request.settings
    return {
        "model": {name: value for name, value in request.folder.config.items() if name not in _NOT_IN_GRAPHS},
        "neuron_config": keywords_for(request.folder, settings),
        "target": compiler_options(settings)["target"],
        "compiler_flags": settings.compiler_flags,
        "environment": _set_among(*_VARIABLES, "NEURON_CC_FLAGS"),
        "versions": dict(request.toolchain.versions),
    }


def _set_among(*variables: str) -> dict[str, str]:
    return {name: os.environ[name] for name in variables if name in os.environ}
