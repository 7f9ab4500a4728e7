"""Replaces a prepared folder without losing what was added to it since: compiled graphs, and a user's edits."""

import json
import os
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from neuron_loader.errors import InputError, NeuronLoaderError
from neuron_loader.events import Progress, note, warn
from neuron_loader.families.disguise import own_config
from neuron_loader.io.disk import copy, files_under, link_or_copy, remove, write_synced
from neuron_loader.io.locks import try_claim
from neuron_loader.store.cache.entries import RECORD, Entry, check_entry, entry_paths, valid_entries
from neuron_loader.store.checking import has_header, local_files
from neuron_loader.store.disk.links import EXPORTED, link_to_folder, link_to_set, linked_set, weights_folder
from neuron_loader.store.disk.staging import publish
from neuron_loader.store.formats.manifest import CONFIG, GRAPHS, Folder, Manifest, file_record, read_manifest
from neuron_loader.store.ownership import is_editable, is_set_aside, name_aside, require_ours

_SERVED_BY = {"layout": "the layout", "tp": "the TP degree", "vllm": "vLLM", "for_library": "the library's release"}
_FROM_REQUEST = {"batch_size", "n_positions"}
"""Fields of config.json that follow the first request, and not the model."""
_NOT_IN_GRAPHS = {"_name_or_path", "bos_token_id", "dtype", "eos_token_id", "transformers_version", "use_cache"}


def install(new: Folder, final: Path, progress: Progress | None, *, force: bool, wait: bool) -> None:
    """Publish `new` at `final`, once nothing is reading the folder that is there."""
    on_wait = (lambda: note(progress, f"Waiting for another process that is reading {final}.")) if wait else None
    with try_claim(final, on_wait) if final.exists() else nullcontext(True) as claimed:
        if not claimed:
            raise NeuronLoaderError(f"{final} is in use.", "Run the command again later.")
        if outgoing := require_ours(final):
            if not force:
                require_compatible(final, new)
            for dropped in carry_graphs(final, new):
                warn(progress, f"Dropped {dropped}.")
            carry_edits(final, new, not force, progress)
        publish(new.path, final, outgoing)


def require_compatible(old: Path, new: Folder) -> None:
    """Refuse a replacement that the hosts which serve `old` could not start from as they do now."""
    remedy = "Give --out a new folder, or add --force to replace this one all the same."
    before, after = _manifest_in(old), new.manifest
    if before and before.key != after.key:
        for field, label in _SERVED_BY.items():
            was, will_be = getattr(before.settings, field), getattr(after.settings, field)
            if was != will_be and ((was and will_be) or field != "for_library"):  # only some weights depend on it
                raise InputError(
                    f"{old} was prepared for {label} {was or 'none'}, and this would replace it with one for "
                    f"{label} {will_be or 'none'}, which the hosts that serve it may refuse.",
                    remedy,
                )
    if entry_paths(old / GRAPHS) and (misfit := _misfit(old, _config_in(old), new)) and valid_entries(old / GRAPHS):
        raise InputError(f"Replacing {old} would drop its compiled graphs, since {misfit}.", remedy)


def carry_graphs(old: Path, new: Folder) -> list[str]:
    """Give `new` each valid set of graphs in `old` that fits it. Return the others, each with the reason."""
    paths, dropped = entry_paths(old / GRAPHS), []
    old_config = _config_in(old) if paths else {}
    misfit = _misfit(old, old_config, new) if paths else None
    for path in paths:
        try:
            entry = check_entry(path)
        except NeuronLoaderError:
            dropped.append(f"{GRAPHS}/{path.name}, which is damaged")
            continue
        if misfit:
            dropped.append(f"{entry.name} ({GRAPHS}/{path.name}), since {misfit}")
        else:
            _copy_set(entry, new, changed_fields(old_config, new.config))
            if linked_set(old / EXPORTED[0]) == path.name:
                link_to_set(new, new.path / GRAPHS / path.name)
    return dropped


def carry_edits(old: Path, new: Folder, keep: bool, progress: Progress | None) -> None:
    """Give `new` the files that were edited in `old`: in their places if `keep` and they still apply, else aside."""
    before, after = _manifest_in(old), new.manifest
    names = [file.relative_to(old).as_posix() for file in files_under(old) if file.is_file()]
    for name in filter(is_set_aside, names):
        copy(old / name, new.path / name)
    for name in filter(is_editable, names):
        was, will_be = before and before.files.get(name), after.files.get(name)
        if file_record(old / name) in (was, will_be):
            continue
        if keep and before and name in after.auxiliary_files and (was == will_be or before.weights == after.weights):
            copy(old / name, new.path / name)
            continue
        aside = name_aside(name, names)
        copy(old / name, new.path / aside)
        warn(progress, f"{old / name} had been changed. It is made anew, and the changed one is kept as {aside}.")


def changed_fields(old: Mapping[str, Any], new: Mapping[str, Any]) -> set[str]:
    """Return the fields of config.json in which the models of two prepared folders differ."""
    return {field for field in {*old, *new} - _FROM_REQUEST if old.get(field) != new.get(field)}


def _misfit(old: Path, old_config: Mapping[str, Any], new: Folder) -> str | None:
    """Say why graphs that were compiled for `old` would be wrong for `new`, or return None."""
    if before := _manifest_in(old):
        if before.storage != new.manifest.storage:
            return "the weights are now stored in another way"
        if before.files[CONFIG] == new.manifest.files[CONFIG]:
            return None
    else:
        records = new.manifest.weights
        files = local_files(old, records)
        if not all(name in files and has_header(files[name], record) for name, record in records.items()):
            return "the weights have other shapes now"
    fields = sorted(changed_fields(old_config, new.config) - _NOT_IN_GRAPHS)
    return f"{CONFIG} differs in {fields[0]}" if fields else None


def _copy_set(entry: Entry, new: Folder, changed: set[str]) -> None:
    path = new.path / GRAPHS / entry.path.name
    with suppress(NeuronLoaderError):
        check_entry(path)
        return
    remove(path)
    for name in entry.files:
        link_or_copy(entry.path / name, path / name)
        if name.endswith(".json") and changed:
            _restate(path / name, {field: new.config.get(field) for field in changed & _NOT_IN_GRAPHS})
    if os.path.lexists(entry.path / weights_folder(new)):
        link_to_folder(new, path)
    files = {name: file_record(path / name) if name.endswith(".json") else it for name, it in entry.files.items()}
    write_synced(path / RECORD, replace(entry, files=files).encode())


def _restate(file: Path, fields: Mapping[str, Any]) -> None:
    """Update the model's config where a library saved it beside its graphs, so that the end token is the new one."""
    saved = json.loads(file.read_bytes())
    if isinstance(saved, dict) and (stale := {field: value for field, value in fields.items() if field in saved}):
        file.unlink()  # it is a hard link
        write_synced(file, json.dumps(saved | stale, indent=2).encode())


def _manifest_in(folder: Path) -> Manifest | None:
    with suppress(NeuronLoaderError):
        return read_manifest(folder)
    return None


def _config_in(folder: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError, RecursionError):
        return own_config(dict(json.loads((folder / CONFIG).read_bytes())))
    return {}
