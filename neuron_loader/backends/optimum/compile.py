"""Exports for optimum-neuron. A set of its graphs is a whole model, which opens with no code of ours."""

import shlex
from dataclasses import replace
from functools import partial

from neuron_loader.backends.nxd import compile as nxd
from neuron_loader.backends.nxd.config import in_graphs
from neuron_loader.backends.nxd.variables import KEYED_VARIABLES, set_among
from neuron_loader.backends.optimum import child
from neuron_loader.backends.optimum.options import LIBRARY, keywords_for
from neuron_loader.backends.optimum.public_cache import usual_work_folder
from neuron_loader.backends.optimum.weights import check_rank_files
from neuron_loader.compiling.flags import compiler_options
from neuron_loader.compiling.sets import Compiled, Request
from neuron_loader.host.packages import installed_version

_BENEATH = ("libneuronxla", "torch-xla", "transformers")


def compile_graphs(request: Request) -> Compiled:
    tracer = nxd.Tracer(LIBRARY, _facts, child.describe, partial(child.export, usual_work_folder()), check_rank_files)
    # vLLM adds no keyword, so one set serves with it and without.
    compiled = nxd.compile_graphs(replace(request, settings=replace(request.settings, vllm=None)), tracer)
    return replace(compiled, settings=request.settings)


def _facts(request: Request) -> list[nxd.Facts]:
    keywords = keywords_for(request.folder, request.settings)
    versions = {name: version for name in _BENEATH if (version := installed_version(name))}
    facts = {
        # The host does the padding, so a fine-tune with a pad token of its own has the same graphs.
        "model": in_graphs(request.folder.config) | {"pad_token_id": None},
        "neuron_config": keywords,
        "target": keywords["target"],
        "compiler_flags": shlex.join(compiler_options(request.settings)["flags"]),
        "environment": set_among(*KEYED_VARIABLES),
        "versions": {**request.toolchain.versions, **versions},
    }
    return [facts]
