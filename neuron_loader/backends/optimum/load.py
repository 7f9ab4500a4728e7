"""Loads a set of graphs and its rank files into optimum-neuron, after the checks that it does not make."""

import json
from pathlib import Path
from typing import Any

from neuron_loader.backends.nxd.signature import read_signature
from neuron_loader.backends.optimum.options import keywords_for
from neuron_loader.backends.optimum.patches import patch_model
from neuron_loader.backends.optimum.weights import check_rank_files
from neuron_loader.compiling.sets import Request
from neuron_loader.errors import InputError, MismatchError
from neuron_loader.host.stages import stage
from neuron_loader.store.disk.loading import loadable


def load_model(request: Request, graphs: Path) -> Any:
    """Return the library's own model, on the device. It maps the rank files, so they take no anonymous memory."""
    with stage("importing", "CPU"):  # while any weights are on their way
        from optimum.neuron import NeuronModelForCausalLM

    with loadable(request.folder, graphs, request.progress) as path:
        check_settings(graphs, keywords_for(request.folder, request.settings))
        check_rank_files(request.folder, request.settings, read_signature(path))
        try:
            model = NeuronModelForCausalLM.from_pretrained(str(path))
        except ValueError as error:
            raise InputError(
                f"optimum-neuron will not load {graphs} here: {error}",
                "Prepare the model for this machine, with its --tp and --target. `neuron-prep doctor` describes it.",
            ) from error
    patch_model(model, request.folder)
    return model


def check_settings(graphs: Path, keywords: dict[str, Any]) -> None:
    """Refuse a set whose neuron_config.json no longer has the keywords that its graphs were made with."""
    file = graphs / "neuron_config.json"
    recorded = json.loads(file.read_bytes())
    if name := next((name for name in keywords if recorded.get(name) != keywords[name]), None):
        found, wanted = json.dumps(recorded.get(name)), json.dumps(keywords[name])
        raise MismatchError(
            f"{file} has {name} = {found}, but the graphs beside it were made with {wanted}.",
            f"Delete {graphs}, and it will be made again.",
        )
