"""What `plan` measures: a checkpoint, which may be sharded at any TP degree, or a prepared folder, which has been."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

from neuron_loader.backends import BACKENDS, make_plan
from neuron_loader.backends.backend import Weights
from neuron_loader.capacity import fit
from neuron_loader.checkpoint import open_checkpoint
from neuron_loader.checkpoint.types import Checkpoint
from neuron_loader.compiling.flags import platform_of
from neuron_loader.errors import InputError, MismatchError
from neuron_loader.events import Event, silent
from neuron_loader.families import FAMILIES
from neuron_loader.families.config import Architecture
from neuron_loader.families.disguise import for_config_json
from neuron_loader.host.instances import Instance
from neuron_loader.options.resolve import Resolved, resolve, resolve_for, settings_for
from neuron_loader.options.settings import Settings
from neuron_loader.options.stack import HostInfo
from neuron_loader.options.table import in_groups
from neuron_loader.plans.outputs import HOST_EMBEDDING, Plan
from neuron_loader.store.checking import read_headers
from neuron_loader.store.formats.manifest import Folder, is_prepared
from neuron_loader.store.remote.mirror import open_anywhere

_MANY_TENSORS = 256
"""Past this, a search plans two layers and scales up, since a whole plan for each degree would take seconds."""


class Cut(NamedTuple):
    """A model's sizes when it is sharded with these settings."""

    weights: Weights
    settings: Settings


class Subject(Protocol):
    """A model whose sizes can be counted: a checkpoint or a prepared folder."""

    name: str
    architecture: Architecture
    parameters: int
    source_bytes: int
    """0 once there is nothing left to convert."""
    download_bytes: int

    def cut(self, tp: int, eight_bits: bool | None = None, instance: Instance | None = None) -> Cut:
        """Return the sizes at this TP degree, or raise an InputError that says why it cannot be sharded so.

        `eight_bits` overrides whether it is quantised. `instance` may decide the layout, as it does in preparing.
        """

    def whole(self, tp: int, instance: Instance | None = None) -> tuple[Cut, Sequence[Event], list[str]]:
        """Return the sizes with every tensor checked and counted, notes on the choices made, and any warnings."""


class Unprepared:
    """A checkpoint, and what is asked of it. Each cut is planned once, and only when it is needed."""

    def __init__(self, checkpoint: Checkpoint, options: Mapping[str, Any], is_instance_named: bool = False) -> None:
        self._is_instance_named = is_instance_named
        self.name, self.architecture = checkpoint.name, checkpoint.architecture
        self.parameters = sum(math.prod(tensor.shape) for tensor in checkpoint.tensors.values())
        models = filter(None, (checkpoint, checkpoint.draft))
        self.source_bytes = sum(tensor.nbytes for model in models for tensor in model.tensors.values())
        self.download_bytes = checkpoint.download_bytes
        self._checkpoint, self._options, self._host = checkpoint, options, HostInfo.here()
        self._sizes: dict[str, Weights | InputError] = {}
        # A family or the library's keywords may treat some layers apart. Then the first two say nothing of the rest.
        scales = len(checkpoint.tensors) > _MANY_TENSORS and not options.get("neuron_config")
        self._samples = _samples(checkpoint) if scales and not FAMILIES[self.architecture.family].shaped else []

    def cut(self, tp: int, eight_bits: bool | None = None, instance: Instance | None = None) -> Cut:
        """Return the sizes at this TP degree. Those of a deep model are scaled up from its first layers."""
        options = {**self._options, "tp": tp}
        if eight_bits is not None:
            options["quantize"] = (options.get("quantize") or "s8") if eight_bits else None
        settings = self._resolve(self._samples[1] if self._samples else self._checkpoint, options, instance).settings
        if (key := repr(settings)) not in self._sizes:
            try:
                self._sizes[key] = self._measure(settings)
            except InputError as error:
                self._sizes[key] = error
        if isinstance(weights := self._sizes[key], InputError):
            raise weights
        return _as_asked(Cut(weights, settings), eight_bits)

    def whole(self, tp: int, instance: Instance | None = None) -> tuple[Cut, Sequence[Event], list[str]]:
        """Return the sizes from a plan of every tensor, notes on the choices made, and any warnings."""
        settings, remarks = self._resolve(self._checkpoint, {**self._options, "tp": tp}, instance)
        plan = make_plan(self._checkpoint, settings)
        weights = self._sizes[repr(settings)] = _weights(plan)
        notes = [remark for remark in remarks if remark.kind == "note"]
        warnings = [remark.message for remark in remarks if remark.kind == "warning"]
        return Cut(weights, settings), notes, [*warnings, *plan.warnings]

    def _resolve(self, checkpoint: Checkpoint, options: Mapping[str, Any], instance: Instance | None) -> Resolved:
        family = instance.family if instance and must_name(instance, self._is_instance_named) else None
        return resolve_for(self._host, checkpoint, options, family)

    def _measure(self, settings: Settings) -> Weights:
        if not self._samples:
            return _weights(make_plan(self._checkpoint, settings))
        one, two = (_weights(make_plan(sample, settings)) for sample in self._samples)
        more = self.architecture.layers - 1
        return Weights(*(first + more * (both - first) for first, both in zip(one, two, strict=True)))


class AlreadyPrepared:
    """A prepared folder, at the settings that it would be compiled and loaded with."""

    source_bytes = download_bytes = 0

    def __init__(self, folder: Folder, settings: Settings) -> None:
        self.name, self.architecture = folder.name, Architecture.of(folder.config)
        self.parameters = _count_parameters(self.architecture)
        self._cut = Cut(stored_weights(folder), settings)
        self._warnings = BACKENDS[settings.layout].graph_warnings(folder.config, settings)

    def cut(self, tp: int, eight_bits: bool | None = None, instance: Instance | None = None) -> Cut:
        """Return the folder's sizes, if it has this TP degree and type."""
        if tp != self._cut.settings.tp:
            raise MismatchError(f"The folder is sharded for --tp {self._cut.settings.tp}.")
        return _as_asked(self._cut, eight_bits)

    def whole(self, tp: int, instance: Instance | None = None) -> tuple[Cut, Sequence[Event], list[str]]:
        """Return the folder's sizes, with no notes, and any warning about its graphs."""
        return self.cut(tp), [], self._warnings


def must_name(instance: Instance, was_named: bool) -> bool:
    """Return whether the command that prepares for an instance names it, and so takes the stack of its newest SDK."""
    return was_named or platform_of(instance.family) != platform_of("inf2")


def stored_weights(folder: Folder) -> Weights:
    """Return a prepared folder's sizes, from the headers of its files."""
    settings, on_host, on_device = folder.manifest.settings, 0, list[int]()
    for file, header in read_headers(folder).items():
        sizes = [tensor.nbytes for tensor in header.values()]
        if file == HOST_EMBEDDING:
            on_host = sum(sizes)
        else:
            on_device += sizes
    ranks = len(settings.ranks or range(settings.tp))
    return Weights(sum(on_device) // ranks, sum(on_device) + on_host, max(on_device) * ranks)


def _weights(plan: Plan) -> Weights:
    return Weights(plan.device_bytes_per_rank, plan.nbytes, plan.largest_upload)


def _as_asked(cut: Cut, eight_bits: bool | None) -> Cut:
    if eight_bits not in (None, bool(cut.settings.quantize)):
        raise MismatchError("Its weights are of another type.")
    return cut


def _samples(checkpoint: Checkpoint) -> list[Checkpoint]:
    """Return the model with one layer, and with two."""
    two = _first_layers(checkpoint, 2)
    return [_first_layers(two, 1), two]


def _first_layers(checkpoint: Checkpoint, count: int) -> Checkpoint:
    before, after = map(re.escape, FAMILIES[checkpoint.architecture.family].layer.split("{}"))
    number = re.compile(rf"(?:^|\.){before}(\d+){after}")
    tensors = {
        name: tensor
        for name, tensor in checkpoint.tensors.items()
        if not (found := number.search(name)) or int(found[1]) < count
    }
    config = {**checkpoint.config, "num_hidden_layers": count}
    if "layer_types" in config:
        config["layer_types"] = config["layer_types"][:count]
    return replace(checkpoint, config=config, tensors=tensors)


def _count_parameters(model: Architecture) -> int:
    """Count the parameters of the matrices, which is all that shows in three digits."""
    rows = model.vocab * (1 if model.tied else 2) + 3 * model.layers * model.per_layer_width
    for index, shape in enumerate(model.shapes):
        if shape.recurrence:
            rows += sum(shape.recurrence.widths) + 2 * shape.recurrence.widths[2]
        else:
            rows += sum(model.query_key_value_widths(index)) + shape.heads * shape.head_dim
        rows += (3 if FAMILIES[model.family].gated else 2) * shape.mlp * max(1, model.experts) + model.experts
    return model.hidden * rows + model.vocab * model.layers * model.per_layer_width


@dataclass(frozen=True)
class Sizing:
    """A model, its settings, and the weights that they put on one core."""

    architecture: Architecture
    settings: Settings
    device_bytes_per_rank: int
    is_remade: bool = False
    """The model is not what its own config says: it is adapted, quantised, a text part, or another family's."""

    def shrunk_to_fit(self, instance: Instance | None, *, count: bool, length: bool) -> "Sizing":
        """Return it with fewer sequences and then shorter ones, as far as each is ours to choose and need be."""
        settings = self.settings
        if instance and count:
            most = fit.largest_shapes(self.architecture, self, settings, instance).max_num_seqs
            settings = replace(settings, max_num_seqs=max(1, min(settings.max_num_seqs, most)))
        if instance and length:
            most = fit.largest_shapes(self.architecture, self, settings, instance).max_model_len
            settings = replace(settings, max_model_len=min(settings.max_model_len, most or settings.max_model_len))
        return replace(self, settings=settings)


def size_up(model: str, options: Mapping[str, Any]) -> Sizing:
    """Measure a model as the plugin will load it. A folder's quantisation stands where `options` names none."""
    if is_prepared(model):
        folder = open_anywhere(model, silent)
        return size_folder(folder, {"quantize": folder.manifest.settings.quantize, **options})
    checkpoint = open_checkpoint(model, **in_groups(options, "source"))
    settings = resolve(checkpoint, options, silent)
    plan = make_plan(checkpoint, settings)
    is_renamed = for_config_json(plan.config)["model_type"] != checkpoint.config["model_type"]
    is_remade = bool(checkpoint.recipe) or checkpoint.is_text_part or is_renamed
    return Sizing(checkpoint.architecture, settings, plan.device_bytes_per_rank, is_remade)


def size_folder(folder: Folder, options: Mapping[str, Any]) -> Sizing:
    """Measure a prepared folder. Its own settings lend only sizes and types, so that vLLM's defaults stand."""
    first = folder.manifest.settings
    base = Settings(first.layout, first.tp, first.dtype, ranks=first.ranks, ignore_tensors=first.ignore_tensors)
    base = replace(base, max_model_len=first.max_model_len, max_num_seqs=first.max_num_seqs)
    settings = settings_for(folder, options, base)
    on_device = sum(
        record.size for name, record in folder.manifest.files.items() if record.tensors and name != HOST_EMBEDDING
    )
    ranks = len(settings.ranks) if settings.ranks else settings.tp
    return Sizing(Architecture.of(folder.config), settings, on_device // ranks)
