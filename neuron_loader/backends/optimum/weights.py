"""optimum-neuron's rank files: NxD's usual ones, in the one place where it does not pass over a missing file."""

from collections.abc import Mapping
from typing import Any

from neuron_loader.backends.nxd.signature import Signature, misfit
from neuron_loader.backends.nxd.weights import RANK_FILE, RankFiles, decoder
from neuron_loader.checkpoint.types import Checkpoint
from neuron_loader.errors import MismatchError
from neuron_loader.families.config import Architecture
from neuron_loader.options.settings import TORCH_DTYPES, Settings
from neuron_loader.plans.modules import Reader
from neuron_loader.plans.outputs import Plan
from neuron_loader.store.formats.manifest import Folder

FOLDER = "checkpoint/weights"

# Every layer declares its rank's number and none uses it. The model's own is for sampling on the device.
_UNUSED = (".self_attn.rank_util.rank",)
_NEVER_SAMPLES = ("mixtral",)


def plan(checkpoint: Checkpoint, config: Mapping[str, Any], settings: Settings, storage: Mapping[str, Any]) -> Plan:
    """Plan optimum-neuron's rank files."""
    model = Architecture.of(config)
    reader, files = Reader(checkpoint, lambda _: None), RankFiles.of(FOLDER, settings)
    outputs = [] if model.family in _NEVER_SAMPLES else [files.rank_number("rank_util")]
    outputs += decoder(
        reader,
        files,
        fused_qkv="fused_qkv" in storage,
        told_their_rank=() if model.experts else ("self_attn.rank_util",),
    )
    return reader.plan(outputs, {**config, "torch_dtype": TORCH_DTYPES[settings.dtype]}, settings.ignore_tensors)


def check_rank_files(folder: Folder, settings: Settings, signature: Signature) -> None:
    """Require each rank file to hold exactly the weights in `signature`."""
    for rank in range(settings.tp):
        file = folder.open(f"{FOLDER}/{RANK_FILE.format(rank=rank)}")
        if reason := misfit(file, signature, _UNUSED):
            raise MismatchError(
                f"{file.name} does not fit optimum-neuron's model: {reason}",
                "Run `neuron-prep verify`. If that passes, this release of optimum-neuron stores weights in another "
                "way than 0.4.5: use that one.",
            )


def as_stored(signature: Signature, family: str) -> Signature:
    """Return `signature` without what the model declares and the library's own sharder leaves out."""
    return {name: kind for name, kind in signature.items() if name != "rank_util.rank" or family not in _NEVER_SAMPLES}
