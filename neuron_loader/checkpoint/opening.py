"""From what the user named to the model that they mean: as it is stored, then expanded, then with its adapter."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from neuron_loader.checkpoint import auxiliary, discover, tokens, trainers
from neuron_loader.checkpoint.computed.adapter import Adapter, merged
from neuron_loader.checkpoint.computed.adapter_config import AdapterConfig
from neuron_loader.checkpoint.computed.quantized import expanded
from neuron_loader.checkpoint.draft import with_draft
from neuron_loader.checkpoint.duplicates import Comparer, untied_if_head_differs
from neuron_loader.checkpoint.locate import locate
from neuron_loader.checkpoint.types import Checkpoint
from neuron_loader.checkpoint.weight_files import choose_weights, has_weights, read_weights
from neuron_loader.errors import InputError, NeuronLoaderError
from neuron_loader.events import Progress, note, warn
from neuron_loader.families.overrides import overridden
from neuron_loader.io import text
from neuron_loader.io.schemes import is_url
from neuron_loader.io.source import Repository
from neuron_loader.terminal import some

Name = str | os.PathLike[str]

NO_ADAPTER = "none"
"""As `adapter`: take the full weights as they are, although an adapter lies beside them."""

_FILE_IN_REPOSITORY = re.compile(r"(.+)/((?:pytorch_|adapter_)?model[.-][\w.-]*(?:safetensors|bin|json))")


def open_checkpoint(
    model: Name,
    revision: str | None = None,
    *,
    adapter: Name | None = None,
    tokenizer: Name | None = None,
    draft: Name | None = None,
    hf_overrides: Mapping[str, Any] | None = None,
    commits: Mapping[str, str | None] = {},
    keep_download: bool = False,
    estimating: bool = False,
    progress: Progress | None = None,
) -> Checkpoint:
    """Read the config and headers of a folder, a weights file, a hub id (with any subfolder) or an S3 prefix.

    `model` may be an adapter, which names its base. `commits` pins hub models, by name, where nothing else does.
    Tensors that are stored twice are read, to compare them. A caller that is only `estimating` reads just a sample.
    """
    opener = _Opener(commits, keep_download, progress, Comparer(progress, samples_only=estimating), tokenizer is None)
    checkpoint = opener.model(model, revision, adapter)
    if hf_overrides:
        checkpoint = replace(checkpoint, config=overridden(checkpoint.config, hf_overrides), overrides=hf_overrides)
    if draft is not None:
        opener = replace(opener, needs_tokenizer=False)
        checkpoint = with_draft(checkpoint, opener.model(draft, None, None, is_draft=True))
    if tokenizer is not None:
        home, _ = opener.locate(tokenizer, None)
        files = auxiliary.overlaid(checkpoint.auxiliary_files, auxiliary.tokenizer_of(home))
        checkpoint = replace(checkpoint, auxiliary_files=files, tokenizer={"model": home.name, "commit": home.commit})
    auxiliary.refuse_rival_template(checkpoint.auxiliary_files, checkpoint.name)
    checkpoint = tokens.fitted_to_tokenizer(checkpoint, progress)
    return replace(checkpoint, auxiliary_files=auxiliary.for_transformers_4(checkpoint.auxiliary_files))


def open_as_stored(model: Name, revision: str | None = None) -> Checkpoint:
    """Return the tensors that the files hold, with nothing computed, renamed or left out."""
    opener = _Opener({}, False, None, Comparer(None), needs_tokenizer=False)
    return _remembered(discover.read_checkpoint(*opener.locate(model, revision), opener.comparer, as_stored=True))


@dataclass(frozen=True)
class _Opener:
    """Opens the models that one request names."""

    commits: Mapping[str, str | None]
    keep_download: bool
    progress: Progress | None
    comparer: Comparer
    needs_tokenizer: bool
    """False if the tokenizer comes from elsewhere, so that it does not matter which of several is the model's."""

    def locate(self, model: Name, revision: str | None) -> tuple[Repository, str | None]:
        """Return the repository, and the file in it that the user named, if any."""
        name = os.fspath(model)
        if os.path.lexists(os.path.expanduser(name)):
            return locate(model, revision, self.keep_download, self.progress)
        if file := _FILE_IN_REPOSITORY.fullmatch(name):  # on the hub, in S3 or in an archive
            repository, _ = self.locate(file[1], revision)
            if file[2] not in repository.names:
                raise InputError(f"{repository.name} has no {file[2]}.", "Check the file's name, or leave it out.")
            return repository, file[2]
        return locate(model, revision or self.commits.get(name), self.keep_download, self.progress)

    def model(self, model: Name, revision: str | None, adapter: Name | None, *, is_draft: bool = False) -> Checkpoint:
        """Open what the user named, with any adapter merged."""
        repository, chosen = self.locate(model, revision)
        if chosen or not has_weights(repository):
            trainers.refuse_foreign(repository, chosen)
        if discover.is_adapter(repository, chosen):
            if adapter == NO_ADAPTER:
                raise InputError(
                    f"{repository.name} is an adapter with no full weights, and `--adapter none` asks for no adapter.",
                    "Leave that out to merge it, or name the base model alone.",
                )
            if adapter is not None:
                raise InputError(
                    f"{repository.name} is an adapter, and so is --adapter. We merge one.",
                    "Give the base model, and the adapter as --adapter.",
                )
            tuning = _read_adapter(repository, chosen)
            return self.tuned(self.base_of(tuning), tuning, repository, chosen)
        is_undecided = adapter is None and chosen in (None, "config.json")
        if is_undecided and (homes := trainers.adapters_around(repository, self.progress)):
            raise _two_models(repository, homes, is_draft) if has_weights(repository) else _below(repository, homes)
        if adapter is None or adapter == NO_ADAPTER:
            return self.whole(repository, chosen, is_draft=is_draft)
        home, file = self.locate(adapter, None)
        trainers.refuse_foreign(home, file, is_adapter=True)
        if not file and not _has_adapter(home) and (homes := trainers.adapters_around(home, None)):
            raise _below(home, homes, base=repository.name)
        tuning = _read_adapter(home, file)
        return self.tuned(self.whole(repository, chosen), tuning, home, file)

    def tuned(self, base: Checkpoint, adapter: Adapter, home: Repository, chosen: str | None) -> Checkpoint:
        """Merge an adapter into its base, with all that its trainer left in and around its folder."""
        discover.refuse_other_task(home, base.config)
        folder = trainers.AdapterFolder(home, chosen, self.progress)
        if ignored := adapter.config.ignored:
            warn(self.progress, f"PEFT ignores {some(ignored)} in {adapter.name}/adapter_config.json, and so do we.")
        adapter = replace(adapter, tensors=folder.with_side_files(adapter.tensors))
        checkpoint = merged(replace(base, config=folder.trained_config(base)), adapter, self.progress)
        named = adapter.config.fields.get("base_model_name_or_path")
        other = f", in place of the {named} that it names" if named and named != base.name else ""
        note(self.progress, f"Merging the adapter {adapter.name} into {base.name}{other}.")
        files = base.auxiliary_files
        if self.needs_tokenizer:
            files = auxiliary.overlaid(files, folder.tokenizer_of_run(base, self.comparer))
        return replace(
            checkpoint,
            name=home.name,
            commit=home.commit,
            base={"model": base.name, "commit": base.commit},
            auxiliary_files=auxiliary.overlaid(files, auxiliary.find_auxiliary_files(home)),
        )

    def whole(self, repository: Repository, chosen: str | None, *, is_draft: bool = False) -> Checkpoint:
        """Open a repository's full weights, leaving out any adapter that lies beside them."""
        stored = discover.read_checkpoint(repository, chosen, self.comparer)
        if not is_draft:  # a draft may be saved with no head, and its target checks every token
            discover.refuse_other_task(repository, stored.config)
        return _remembered(untied_if_head_differs(expanded(stored, repository, self.progress), self.comparer))

    def base_of(self, adapter: Adapter) -> Checkpoint:
        name, revision = (adapter.config.fields.get(field) for field in ("base_model_name_or_path", "revision"))
        if not name:
            raise InputError(f"The adapter {adapter.name} does not name its base model.", adapter.another_base())
        try:
            on_hub = not name.startswith(("/", ".", "~")) and not is_url(name) and not os.path.lexists(name)
            repository, chosen = self.locate(name, (self.commits.get(name) or revision) if on_hub else None)
            has_another = repository.name != adapter.name and _has_adapter(repository)
            if has_another and not discover.is_adapter(repository, chosen):
                raise InputError(
                    f"{repository.name} holds another adapter beside its full weights.",
                    "To add this adapter to the full weights alone: "
                    f"neuron-prep {shlex.quote(repository.name)} --adapter {shlex.quote(adapter.name)}",
                )
            return self.whole(repository, chosen)
        except NeuronLoaderError as error:
            kind = InputError if isinstance(error, InputError) else NeuronLoaderError
            raise kind(
                f"The adapter {adapter.name} names the base model {name}, which cannot be used: {error.message}",
                f"{error.remedy}\nOr, if it is elsewhere now: {adapter.another_base()}",
            ) from error


def _has_adapter(repository: Repository) -> bool:
    return not repository.names.isdisjoint(trainers.PEFT_WEIGHTS)


def _two_models(repository: Repository, homes: Sequence[Repository], is_draft: bool) -> InputError:
    """Return the refusal for adapters beside full weights, which may or may not include them already."""
    elsewhere = some([home.name for home in homes if home is not repository])
    message = f"{repository.name} holds an adapter beside its full weights{elsewhere and f', in {elsewhere}'}."
    if is_draft:
        weights = shlex.quote(f"{repository.name}/{choose_weights(repository, None, None)}")
        return InputError(message, f"For the full weights as they are, give `--draft {weights}`. Or move one away.")
    folder, adapter = shlex.quote(repository.name), shlex.quote(homes[0].name)
    commands = [
        "Say which model you mean.",
        f"The full weights as they are: neuron-prep {folder} --adapter none",
        f"The adapter, added to those weights: neuron-prep {folder} --adapter {adapter}",
    ]
    with suppress(InputError):
        named = _read_adapter(homes[0], None).config.fields.get("base_model_name_or_path")
        if named and named != repository.name:
            commands.append(f"The adapter, on the base it names: neuron-prep {shlex.quote(named)} --adapter {adapter}")
    return InputError(message, "\n".join(commands))


def _below(repository: Repository, homes: Sequence[Repository], base: str | None = None) -> InputError:
    """Return the refusal for a training run's folder whose adapters lie in folders of their own."""
    command = f"neuron-prep {shlex.quote(base)} --adapter" if base else "neuron-prep"
    return InputError(
        f"{repository.name} has no adapter at its top, but there is one in {some([home.name for home in homes], 10)}.",
        f"Name the one that you mean: {command} {shlex.quote(homes[0].name)}",
    )


def _read_adapter(repository: Repository, chosen: str | None) -> Adapter:
    files = [chosen] if chosen and not chosen.endswith(".json") else trainers.PEFT_WEIGHTS
    weights = next((name for name in files if name in repository.names), None)
    if weights is None or discover.ADAPTER_CONFIG not in repository.names:
        raise InputError(
            f"{repository.name} has no {discover.ADAPTER_CONFIG if weights else ' or '.join(trainers.PEFT_WEIGHTS)}.",
            "Give the folder that PEFT's save_pretrained wrote, with both its config and its weights.",
        )
    config, source = repository.open(discover.ADAPTER_CONFIG), repository.open(weights)
    fields = AdapterConfig.of(text.read_json(config), config.name)
    adapter = Adapter(repository.name, fields, read_weights(source))
    config.remember()
    source.remember()
    return adapter


def _remembered(checkpoint: Checkpoint) -> Checkpoint:
    for source in checkpoint.sources:
        source.remember()
    return checkpoint
