"""Loads a set of graphs and its rank files into NxD Inference."""

from pathlib import Path
from typing import Any

from neuron_loader.backends.nxdi.application import model_class
from neuron_loader.backends.nxdi.signature import check_rank_files, read_signature
from neuron_loader.settings import Settings
from neuron_loader.store.locks import in_use
from neuron_loader.store.manifest import Folder


def load_model(folder: Folder, settings: Settings, graphs_path: Path) -> Any:
    """NxDI's own model, on the device. NxDI maps the rank files itself, so they take no anonymous memory."""
    with in_use(graphs_path):
        check_rank_files(graphs_path, settings, read_signature(graphs_path))
        model = model_class(folder.config, settings.max_model_len)(str(graphs_path))
        model.load(str(graphs_path))
    return model
