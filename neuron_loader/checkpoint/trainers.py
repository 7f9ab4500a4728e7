"""What training tools leave in and around a fine-tune's folder.

Each file that could change the model is used, known to be harmless, or a reason to refuse. What we cannot merge is
named for what it is.
"""

import posixpath
import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from neuron_loader.checkpoint import auxiliary, names
from neuron_loader.checkpoint.discover import ADAPTER_CONFIG
from neuron_loader.checkpoint.duplicates import Comparer
from neuron_loader.checkpoint.locate import locate
from neuron_loader.checkpoint.types import Checkpoint, SourceTensor
from neuron_loader.checkpoint.weight_files import has_weights, read_weights
from neuron_loader.errors import InputError, UnsupportedError
from neuron_loader.events import Progress, logger, note, warn
from neuron_loader.families import FAMILIES
from neuron_loader.families.config import Architecture, normalise
from neuron_loader.families.features import unhonoured
from neuron_loader.io import text
from neuron_loader.io.local import LocalFolder
from neuron_loader.io.schemes import is_url
from neuron_loader.io.source import ByteSource, Repository
from neuron_loader.terminal import some
from neuron_loader.units import KiB

PEFT_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")

_MLX_WEIGHTS = re.compile(r"(\d+_)?adapters\.(safetensors|npz)")
_MISTRAL_WEIGHTS = "lora.safetensors"
_ANY_ADAPTER = (*PEFT_WEIGHTS, "adapters.safetensors", "adapters.npz", _MISTRAL_WEIGHTS)
_STEP = re.compile(r"(?:checkpoint-|global_step_?)(\d+)")
_MOST_FOLDERS = 32  # of those inside a model's folder that are looked into, since in S3 each takes a request

_TENSOR_FILE = re.compile(r"[^/.][^/]*\.(safetensors|bin|pt|pth|ckpt|npz)")
_TRAINED_WITH_THE_ADAPTER = ("trainable_params.bin", "non_lora_trainables.bin")  # LongLoRA's and LLaVA's
_HARMLESS = re.compile(
    r"(adapter_model|adapters\.|adapter_\d+\.pt|lora\.|optimi[sz]er|(lr_)?scheduler|(grad_)?scaler|rng_state|sampler"
    r"|random_states|training_args|trainer_state|recipe_state|(train_)?dataloader|dl_state_dict|pytorch_model_fsdp).*"
)
"""Other saves of the adapter, and the state for resuming training."""
_FULL_WEIGHTS = re.compile(r"((pytorch_)?model(-\d+-of-\d+)?|consolidated)\..*")
_VALUE_HEAD = re.compile(r"(^|\.)(v_head|value_head)\.")
_SIGNS_OF_A_RUN = ("training_args.bin", "trainer_state.json", ADAPTER_CONFIG)
_ROPE_FIELDS = ("rope_theta", "rope_scaling", "rope_local_base_freq")


def adapters_around(repository: Repository, progress: Progress | None) -> list[Repository]:
    """Return the folders with an adapter that may belong to this model: its own, those inside it, and verl's beside it.

    A trainer's numbered checkpoints do not count, since the model at the top is the result of its run.
    """
    folders = [repository, *_inside(repository)]
    if posixpath.basename(repository.name) == "huggingface" and (run := _parent(repository)):
        folders += _children(run, ["lora_adapter"])
    homes = [folder for folder in folders if not folder.names.isdisjoint(_ANY_ADAPTER)]
    if not homes and has_weights(repository):
        steps = {int(step[1]): step[0] for step in filter(None, map(_STEP.fullmatch, repository.folders))}
        for last in _children(repository, [steps[max(steps)]] if steps else []):
            if not last.names.isdisjoint(PEFT_WEIGHTS):
                warn(
                    progress,
                    f"We take the full weights of {repository.name} as they are, without the adapter in {last.name}. "
                    "If they do not include it, add it with --adapter.",
                )
        if unused := [name for name in _TRAINED_WITH_THE_ADAPTER if name in repository.names]:
            raise InputError(
                f"{repository.name} holds {unused[0]} beside its full weights, which may or may not include it.",
                f"For the full weights as they are: neuron-prep {shlex.quote(repository.name)} --adapter none\n"
                "Or put that file beside the adapter that it was trained with, and name the adapter.",
            )
    return homes


def refuse_foreign(repository: Repository, chosen: str | None, *, is_adapter: bool = False) -> None:
    """Refuse a fine-tune that is not yet in transformers' or PEFT's format, and say how to make it so.

    `chosen` is the file that the user named, if any, and `is_adapter` whether it was given as an adapter.
    """
    is_peft = chosen in PEFT_WEIGHTS or (not chosen and not repository.names.isdisjoint(PEFT_WEIGHTS))
    if is_peft:
        return
    files = [chosen] if chosen and not chosen.endswith(".json") else sorted(repository.names)
    where, folder = repository.name, shlex.quote(repository.name)
    for file in files:
        if _MLX_WEIGHTS.fullmatch(file):
            raise UnsupportedError(
                f"{where} holds an adapter in MLX's format, and we merge only PEFT's.",
                f"Merge it with `mlx_lm.fuse --model BASE --adapter-path {folder} --save-path FUSED --dequantize`, "
                "and prepare FUSED.",
            )
        if file == _MISTRAL_WEIGHTS:
            raise UnsupportedError(
                f"{where}/{file} is a LoRA adapter from mistral-finetune, for weights in Mistral's own format.",
                "Merge it with mistral-finetune's utils/merge_lora.py, convert the result with transformers' "
                "convert_mistral_weights_to_hf.py, and prepare that.",
            )
        if file == "lit_model.pth.lora":
            raise UnsupportedError(
                f"{where} holds a LoRA adapter in LitGPT's format, and we merge only PEFT's.",
                "Run `litgpt merge_lora` and then `litgpt convert_from_litgpt`, and prepare the result.",
            )
        if file.endswith(".gguf") and (is_adapter or _is_gguf_adapter(repository, file)):
            raise UnsupportedError(
                f"{where}/{file} is an adapter in llama.cpp's GGUF format, and we merge only PEFT's.",
                "Give the PEFT adapter that it was converted from, which has an adapter_model.safetensors.",
            )
    if not chosen:
        _refuse_unconsolidated(repository)


def _is_gguf_adapter(repository: Repository, file: str) -> bool:
    if ADAPTER_CONFIG in repository.names or re.search(r"(?i)^adapter|(^|[-_.])lora\.gguf$", file):
        return True
    is_worth_a_look = "lora" in file.lower() or sum(name.endswith(".gguf") for name in repository.names) == 1
    return is_worth_a_look and b"adapter." in repository.open(file).read(0, 4 * KiB)  # its fields begin so


def _refuse_unconsolidated(repository: Repository) -> None:
    """Refuse a save in which each training process wrote its own part, unless it has been gathered since."""
    folders = [repository, *_inside(repository)]
    if any(not folder.names.isdisjoint(PEFT_WEIGHTS) for folder in folders):
        return
    for folder in folders:
        is_shards = any(name.startswith("mp_metadata_pp_rank_") for name in folder.names)
        if is_shards or (posixpath.basename(folder.name) in ("shards", "adapter_shards") and "model" in folder.folders):
            shards, home = shlex.quote(folder.name), shlex.quote(posixpath.dirname(folder.name))
            raise UnsupportedError(
                f"{folder.name} holds optimum-neuron's training shards, which have not been consolidated.",
                f"On a local copy, run `optimum-cli neuron consolidate {shards} {home}`. Then prepare the folder that "
                "has the result, with its config beside it.",
            )
        if any(re.fullmatch(r"model_world_size_\d+_rank_\d+\.pt", name) for name in folder.names):
            raise UnsupportedError(
                f"{folder.name} holds verl's FSDP shards, in which each process saved its own part.",
                f"Gather them with `python -m verl.model_merger merge --backend fsdp --local_dir "
                f"{shlex.quote(folder.name)} --target_dir MERGED`, and prepare MERGED.",
            )


@dataclass(frozen=True)
class AdapterFolder:
    """The files that a trainer left with an adapter, other than PEFT's own two."""

    home: Repository
    chosen: str | None
    """The adapter's file, if the user named that. A file that we cannot use is then left out, and not refused."""
    progress: Progress | None

    def with_side_files(self, tensors: Mapping[str, SourceTensor]) -> dict[str, SourceTensor]:
        """Return the adapter's tensors, with those that were trained with it and saved in another file."""
        result, has_full_weights = dict(tensors), has_weights(self.home)  # if so, the user has chosen between them
        for name in sorted(filter(_TENSOR_FILE.fullmatch, self.home.names - self.home.folders)):
            if name == self.chosen or _HARMLESS.fullmatch(name) or (has_full_weights and _FULL_WEIGHTS.fullmatch(name)):
                continue
            source = self.home.open(name)
            if name in _TRAINED_WITH_THE_ADAPTER:
                stored = read_weights(source)
                if twice := sorted(stored.keys() & result.keys()):
                    self._refuse(f"{source.name} has {twice[0]}, and so does the adapter.", "Remove one of the two.")
                    continue
                result |= stored
                note(self.progress, f"Taking {len(stored)} trained tensors from {source.name}.")
            elif not _is_outside_the_model(source):
                self._refuse(
                    f"{source.name} lies beside the adapter and may hold trained weights, but PEFT does not load it.",
                    "If it holds whole tensors under transformers' names, save them with torch.save as "
                    f"{_TRAINED_WITH_THE_ADAPTER[0]} in its place, and we use them.",
                )
            source.remember()
        return result

    def trained_config(self, base: Checkpoint) -> dict[str, Any]:
        """Return the base's config, with the RoPE settings of a config.json beside the adapter.

        Any other difference that changes what the model computes is refused.
        """
        if "config.json" not in self.home.names:
            return base.config
        source = self.home.open("config.json")
        stored = text.read_json(source)
        source.remember()
        if names.is_multimodal(stored):
            stored, _ = names.text_model(stored, {})
        elif "model_type" not in stored:  # a few fields that were written by hand
            stored = {name: value for name, value in base.config.items() if name != "rope_scaling"} | stored
        stored.pop("quantization_config", None)
        own = normalise(stored, source.name)
        if own.get("model_type") != base.config["model_type"]:
            differing, settings = ["model_type"], own
        else:
            settings, theirs = _arithmetic(own, source.name), _arithmetic(base.config, f"{base.name}/config.json")
            differing = sorted(name for name in {*settings, *theirs} if settings.get(name) != theirs.get(name))
        if not differing:
            return base.config
        if all(name in _ROPE_FIELDS and settings.get(name) for name in differing):
            warn(self.progress, f"Taking {some(differing)} from {source.name}, in place of that of {base.name}.")
            return base.config | {name: own[name] for name in (*differing, "max_position_embeddings")}
        self._refuse(
            f"{source.name} differs from the config of {base.name} in {some(differing)}, so the adapter was trained "
            "on another model, or with other settings.",
            f"Name a base that has those settings: neuron-prep BASE --adapter {shlex.quote(self.home.name)}",
        )
        return base.config

    def tokenizer_of_run(self, base: Checkpoint, comparer: Comparer) -> dict[str, ByteSource]:
        """Return the tokenizer and chat template from the folder above, if the adapter has none and they are new.

        PEFT puts a named adapter in a subfolder of the one in which the trainer saves the tokenizer.
        """
        if auxiliary.has_tokenizer(self.home.names) or not (run := _parent(self.home)):
            return {}
        for folder in (run, *_children(run, ["huggingface"])):  # the second is verl's
            files = auxiliary.tokenizer_files(folder) if folder.name != self.home.name else {}
            if not files:
                continue
            pairs = [
                (_as_bytes(files[name]), _as_bytes(base.auxiliary_files[name]))
                for name in files
                if name in base.auxiliary_files
            ]
            if len(pairs) == len(files) and comparer.are_equal(pairs, "two tokenizers"):
                return {}
            is_one_upload = bool(self.home.commit) or ".tar.gz/" in self.home.name
            is_named_by_trainer = posixpath.basename(self.home.name) in ("adapter_default", "lora_adapter")
            if is_one_upload or is_named_by_trainer or not run.names.isdisjoint(_SIGNS_OF_A_RUN):
                note(self.progress, f"Taking {some(sorted(files))} from {folder.name}, where the trainer saved them.")
                if (name := auxiliary.GENERATION_CONFIG) in folder.names:
                    files[name] = folder.open(name)
                return files
            command = f"neuron-prep {shlex.quote(base.name)} --adapter {shlex.quote(self.home.name)} --tokenizer"
            raise InputError(
                f"The adapter {self.home.name} has no tokenizer, and {folder.name} has {some(sorted(files))}, which "
                "are not those of the base. Nothing says which it was trained with.",
                f"With the base's: {command} {shlex.quote(base.name)}\n"
                + (
                    f"With the other: {command} {shlex.quote(folder.name)}"
                    if auxiliary.has_tokenizer(files)
                    else "For the others, copy them into the adapter's folder."
                ),
            )
        return {}

    def _refuse(self, cause: str, remedy: str) -> None:
        if self.chosen and not self.chosen.endswith(".json"):
            warn(self.progress, f"{cause} It is left out, since you named the adapter's own file.")
            return
        file = f"{self.home.name}/{next(name for name in PEFT_WEIGHTS if name in self.home.names)}"
        raise InputError(cause, f"{remedy}\nTo leave that file out, name the adapter's own: {shlex.quote(file)}")


def _is_outside_the_model(source: ByteSource) -> bool:
    """Return whether a file holds only a value head, or only parts that take images."""
    with suppress(InputError):
        return all(_VALUE_HEAD.search(name) or not names.is_for_text(name) for name in read_weights(source))
    return False


def _arithmetic(config: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Return the settings that decide what a model computes from its weights, however a config spells them."""
    model = Architecture.of(config, name)
    fields = FAMILIES[model.family].defaults.keys() - {"tie_word_embeddings", "max_position_embeddings", "vocab_size"}
    return {
        **{field: config[field] for field in fields},
        **{feature.field: feature.value for feature in unhonoured(config, {})},
        "rope_scaling": {key: value for key, value in config.get("rope_scaling", {}).items() if key != "type"},
        "num_attention_heads": model.heads,
        "num_hidden_layers": model.layers,
        "layer_types": (model.local_layers, model.unrotated_layers, [it.projections for it in model.shapes]),
    }


def _as_bytes(source: ByteSource) -> SourceTensor:
    return SourceTensor(source.name, source, 0, "U8", (source.size,), (1,))


class _Subfolder(Repository):
    """A folder inside a repository that lists its files at every depth, as the hub and an archive do."""

    def __init__(self, outer: Repository, folder: str) -> None:
        prefix = f"{folder}/"
        self.name, self.commit = f"{outer.name}/{folder}", outer.commit
        self.names = frozenset(name.removeprefix(prefix) for name in outer.names if name.startswith(prefix))

    def open(self, name: str) -> ByteSource:
        repository, _ = locate(self.name, self.commit, False, None)  # an archive unpacks only the folder that is named
        return repository.open(name)


def _inside(repository: Repository) -> list[Repository]:
    """Return the folders one and two levels down, but for hidden ones and a trainer's numbered checkpoints."""
    found: list[Repository] = []
    level = [repository]
    for _ in range(2):
        start = len(found)
        for outer in level:
            wanted = [name for name in outer.folders if not name.startswith(".") and not _STEP.fullmatch(name)]
            wanted.sort(key=lambda name: (not re.search("adapter|lora", name.lower()), name))
            found += _children(outer, wanted[: _MOST_FOLDERS - len(found)])
        level = found[start:]
    return found


def _children(repository: Repository, wanted: list[str]) -> Iterator[Repository]:
    folders = repository.folders if wanted else frozenset()
    for name in filter(folders.__contains__, wanted):
        listed = _Subfolder(repository, name)
        if child := listed if listed.names else _open(repository, listed.name):
            yield child


def _parent(repository: Repository) -> Repository | None:
    name = posixpath.dirname(repository.name)
    is_whole_repository = repository.commit and repository.name.count("/") < 2
    is_whole_bucket = is_url(repository.name) and repository.name.count("/") < 3
    if is_whole_repository or is_whole_bucket or repository.name.endswith((".tar.gz", ".tgz")):
        return None
    return _open(repository, name)


def _open(neighbour: Repository, name: str) -> Repository | None:
    """Open a folder near another. One that we may not list holds nothing that a loader could use either."""
    try:
        if isinstance(neighbour, LocalFolder):
            return LocalFolder(Path(name))
        repository, _ = locate(name, neighbour.commit, False, None)
    except (InputError, OSError) as error:
        logger.debug("Cannot look into %s: %s", name, error)
        return None
    return repository
