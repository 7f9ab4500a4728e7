"""A tensor-parallel model in NumPy that runs a prepared folder on the CPU, in float32.

It reads nothing but the folder, a band of one tensor at a time, and shares no arithmetic with `layouts`:
how heads and experts line up is taken from the stored shapes, as the device takes it.
"""

import os

from neuron_loader.backends.nxdi import reference as nxdi
from neuron_loader.backends.tnx import reference as tnx
from neuron_loader.errors import UnsupportedError
from neuron_loader.reference.model import Model
from neuron_loader.reference.recipe import Recipe
from neuron_loader.store.manifest import open_folder

__all__ = ["Model", "open_model"]


def open_model(path: str | os.PathLike[str]) -> Model:
    """The model in a prepared folder of either layout. Only headers are read until it is fed."""
    folder = open_folder(path)
    settings = folder.manifest.settings
    if settings.ranks is not None and len(settings.ranks) < settings.tp:
        raise UnsupportedError(
            f"{folder.path} holds {len(settings.ranks)} of {settings.tp} ranks, and generating needs them all.",
            "Check it with `neuron-prep verify`, or prepare it without --ranks.",
        )
    assemble = tnx.assemble if settings.layout == "tnx" else nxdi.assemble
    return assemble(folder, Recipe.of(folder))
