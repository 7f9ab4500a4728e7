"""Checks rank files against the weights that a set of graphs takes. NxDI hands them to the device unchecked."""

import json
from pathlib import Path

from neuron_loader.backends.nxdi.application import local_ranks
from neuron_loader.checkpoint.local import LocalFile
from neuron_loader.checkpoint.safetensors_file import read_safetensors
from neuron_loader.dtypes import NUMPY
from neuron_loader.errors import MismatchError
from neuron_loader.settings import Settings

WEIGHTS = "weights"
SIGNATURE = "weights.json"

Signature = dict[str, str]
"""The type and shape of each of a rank's weights, as `bfloat16 [2048, 4096]`."""

# Mixtral's layers declare this and never use it, so NxDI's own sharder leaves it out too.
_OPTIONAL = ".self_attn.rank_util.rank"


def write_signature(graphs: Path, signature: Signature) -> None:
    (graphs / SIGNATURE).write_text(json.dumps(signature, indent=1))


def read_signature(graphs: Path) -> Signature:
    return dict(json.loads((graphs / SIGNATURE).read_bytes()))


def check_rank_files(root: Path, settings: Settings, signature: Signature) -> None:
    """Require each of this host's rank files under `root` to hold exactly the weights in `signature`."""
    for rank in local_ranks(settings):
        path = root / WEIGHTS / f"tp{rank}_sharded_checkpoint.safetensors"
        header = read_safetensors(LocalFile(path))
        stored = {name: f"{NUMPY[tensor.dtype].name} {list(tensor.shape)}" for name, tensor in header.items()}
        faults = [
            f"{name} is {stored.get(name, 'missing')}, where the model takes {signature.get(name, 'nothing')}"
            for name in sorted({*signature, *stored})
            if stored.get(name) != signature.get(name) and (name in stored or not name.endswith(_OPTIONAL))
        ]
        if faults:
            others = f" In all, {len(faults)} tensors differ." if faults[1:] else ""
            raise MismatchError(
                f"{path} does not fit NxD Inference's model: {faults[0]}.{others}",
                "Run `neuron-prep verify`. If that passes, this release of NxD Inference stores weights in another "
                "way than 0.8 and 0.9: use one of those.",
            )
