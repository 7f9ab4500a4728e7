"""From what the user typed to a Checkpoint: which repository, which of its files, and whether they agree."""

import os
import re
import shlex
from pathlib import Path

from neuron_loader.checkpoint import text
from neuron_loader.checkpoint.companions import checked, companion_names
from neuron_loader.checkpoint.local import LocalFolder
from neuron_loader.checkpoint.safetensors_file import read_safetensors
from neuron_loader.checkpoint.torch_file import read_torch_file
from neuron_loader.checkpoint.types import Checkpoint, Place, Repository, SourceTensor
from neuron_loader.checkpoint.waiting import DaemonPool
from neuron_loader.errors import InputError, UnsupportedError
from neuron_loader.events import Progress, warn
from neuron_loader.families.config import normalise

# In order of preference. transformers would take a single file before an index; `_read_index` says when that matters.
_WEIGHTS = ("model.safetensors.index.json", "model.safetensors", "pytorch_model.bin.index.json", "pytorch_model.bin")
ADAPTER_CONFIG = "adapter_config.json"
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w. -]*)*/?")
_SHARD = re.compile(r"-\d+-of-\d+\.")


def read_checkpoint(repository: Repository, chosen: str | None, progress: Progress | None) -> Checkpoint:
    """The config and headers, as they are stored. The caller may read more of its places, and then `remember`s them."""
    weights = _weights_file(repository, chosen)
    if "config.json" not in repository.names:
        raise InputError(f"{repository.name} has no config.json.", "Put the model's config.json beside its weights.")
    config = repository.place("config.json")
    normalised = normalise(text.read_json(config), config.name)
    first = repository.place(weights)
    tensors = _read_index(repository, first, progress) if weights.endswith(".json") else read_weights(first)
    for place in {config, first} - {tensor.place for tensor in tensors.values()}:
        place.remember()
    return Checkpoint(
        name=repository.name,
        commit=repository.commit,
        config=normalised,
        tensors=tensors,
        companions={name: checked(repository.place(name)) for name in companion_names(repository.names)},
    )


def locate(
    model: str | os.PathLike[str], revision: str | None, keep_download: bool, progress: Progress | None
) -> tuple[Repository, str | None]:
    """The repository, and the file in it that the user pointed at, if any."""
    name = os.fspath(model)
    path = Path(os.path.abspath(os.path.expanduser(name)))
    on_disk = bool(name) and os.path.lexists(path)
    if not on_disk and isinstance(model, str) and _HUB_ID.fullmatch(name):
        from neuron_loader.checkpoint.hub import HubFolder

        return HubFolder(name, revision or "main", keep_download, progress), None
    if page := re.match(r"https?://(?:huggingface\.co|hf\.co)/([\w.-]+/[\w.-]+)", name):
        raise InputError(f"{page[0]} is a web address.", f"Give the model's id, {page[1]}.")
    if not on_disk and not name.startswith("s3://"):
        raise InputError(
            f"{name or 'The empty name'} is not a folder on this machine.",
            "Give a model's folder, a hub id such as meta-llama/Meta-Llama-3-8B, or s3://bucket/prefix.",
        )
    if revision is not None:
        raise InputError(f"--revision applies to hub models, and {name} is not one.", "Leave it out.")
    if not on_disk:
        from neuron_loader.checkpoint.s3 import S3Prefix

        return S3Prefix(name, progress), None
    return (LocalFolder(path), None) if path.is_dir() else (LocalFolder(path.parent), path.name)


def is_adapter(repository: Repository, chosen: str | None) -> bool:
    """Whether the user pointed at an adapter's file, or at a folder that has an adapter and no full weights."""
    if chosen:
        return chosen.startswith("adapter_")
    has_one = ADAPTER_CONFIG in repository.names or any(name.startswith("adapter_model.") for name in repository.names)
    return has_one and repository.names.isdisjoint(_WEIGHTS)


def _weights_file(repository: Repository, chosen: str | None) -> str:
    """The index or single file that holds the model, or the reason why there is none."""
    names, where = repository.names, repository.name
    if chosen and chosen != "config.json" and not _SHARD.search(chosen) and not chosen.startswith("adapter_"):
        if chosen.endswith(".gguf"):
            raise text.gguf_error(f"{where}/{chosen}")
        if not chosen.endswith((".safetensors", ".bin", ".pt", ".pth", ".index.json")):
            raise InputError(f"{where}/{chosen} is not a weights file.", "Give the model's folder.")
        return chosen
    if "neuron_loader.json" in names:
        raise InputError(
            f"{where} is a prepared folder, not a checkpoint.",
            "Give it to `neuron-prep compile`, `verify`, `generate` or `serve`, or name the original model here.",
        )
    if is_adapter(repository, chosen):
        raise InputError(f"{where} holds an adapter, not a whole model.", "Give a model that has all its weights.")
    for name in _WEIGHTS:
        if name in names:
            return name
    found = sorted(name for name in names if name.endswith((".safetensors", ".bin", ".gguf", ".pth")))
    if gguf := [name for name in found if name.endswith(".gguf")]:
        raise text.gguf_error(f"{where}/{gguf[0]}")
    if inner := next((name.rpartition("/")[0] for name in sorted(names) if name.endswith("/config.json")), None):
        raise InputError(
            f"{where} has no model at its top.", f"Name a subfolder, such as {shlex.quote(f'{where}/{inner}')}."
        )
    if "params.json" in names or any(name.startswith("consolidated") for name in found):
        raise UnsupportedError(
            f"{where} has only Meta's or Mistral's own format, which orders attention weights differently.",
            "Download the model's files for transformers: config.json and model*.safetensors.",
        )
    if shards := [name for name in found if _SHARD.search(name)]:
        index = _WEIGHTS[0] if shards[0].endswith(".safetensors") else _WEIGHTS[2]
        raise InputError(f"{where} has shards such as {shards[0]}, but no {index}.", "Download that file too.")
    raise InputError(
        f"{where} has no model.safetensors, pytorch_model.bin or index of either.",
        f"It has {found[0]}: if that holds the model under transformers' names, give that file's path."
        if found
        else "Give the folder that holds the model's weights and config.json.",
    )


def read_weights(place: Place) -> dict[str, SourceTensor]:
    reader = read_safetensors if place.name.endswith(".safetensors") else read_torch_file
    return reader(place)


def _read_index(repository: Repository, index: Place, progress: Progress | None) -> dict[str, SourceTensor]:
    homes = text.read_json(index).get("weight_map")
    if not homes or not isinstance(homes, dict) or not all(isinstance(home, str) for home in homes.values()):
        raise InputError(f"{index.name} has no weight_map from tensor names to files.", text.DOWNLOAD_AGAIN)
    text.require_few_enough(len(homes), index.name)
    homes = {tensor: home.removeprefix("./") for tensor, home in homes.items()}
    files = sorted(set(homes.values()))
    single = index.name.rpartition("/")[2].removesuffix(".index.json")
    if single in repository.names and single not in files:
        if repository.names.isdisjoint(files):  # save_pretrained leaves an old index when it saves one file over shards
            return read_weights(repository.place(single))
        warn(
            progress,
            f"{repository.name} has both shards and {single}. We follow the index, where transformers would load "
            f"{single}: give that file's path to use it instead.",
        )
    for file in files:
        if "/" in file or "\\" in file or file == "..":
            raise InputError(f"{index.name} names {file}, a path outside its folder.", "Shards belong beside it.")
        if file not in repository.names:
            raise InputError(f"{index.name} names the shard {file}, which is missing.", "Download that file too.")
    with DaemonPool(8) as pool:
        shards = dict(zip(files, pool.map(read_weights, [repository.place(file) for file in files]), strict=True))

    for tensor, home in homes.items():
        if tensor not in shards[home]:
            raise InputError(
                f"{index.name} puts tensor {tensor} in {home}, which does not have it.",
                "The files come from different versions of the model. Download them again.",
            )
    # A tensor that the index forgot is kept, as transformers keeps it, so that the layout must account for it.
    return {
        tensor.name: tensor
        for file, shard in shards.items()
        for tensor in shard.values()
        if homes.get(tensor.name, file) == file
    }
