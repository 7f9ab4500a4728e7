"""Loads a set of graphs and its rank files into NxD Inference."""

from pathlib import Path
from typing import Any

from neuron_loader.backends.nxd.signature import read_signature
from neuron_loader.backends.nxdi.application import model_class
from neuron_loader.backends.nxdi.signature import check_rank_files, rank_files
from neuron_loader.events import Progress
from neuron_loader.settings import Settings
from neuron_loader.store.loading import loadable
from neuron_loader.store.manifest import Folder


def load_model(folder: Folder, settings: Settings, graphs_path: Path, progress: Progress | None = None) -> Any:
    """NxDI's own model, on the device. NxDI maps the rank files itself, so they take no anonymous memory."""
    with loadable(folder, graphs_path, progress, only=rank_files(settings)) as path:
        check_rank_files(folder, settings, read_signature(path))
        model = model_class(folder.config)(str(path))
        model.load(str(path))
    return model
