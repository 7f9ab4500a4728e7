"""`compare`: hold a prepared folder to its source, or a running server to its folder, with the CPU model."""

import codecs
import os
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from neuron_loader.api.compare_results import Compared, Position, ServerCompared
from neuron_loader.backends import BACKENDS
from neuron_loader.checkpoint import Checkpoint, open_checkpoint
from neuron_loader.checkpoint.opening import NO_ADAPTER
from neuron_loader.display import notebook_progress
from neuron_loader.errors import InputError, NeuronLoaderError, explaining_os_errors
from neuron_loader.events import Progress, counter, note, warn
from neuron_loader.io.remote import saving_no_memos
from neuron_loader.options.settings import Settings
from neuron_loader.paths import key_of, user_path
from neuron_loader.reference import checkpoint as from_checkpoint
from neuron_loader.reference import divergence, judging, traffic
from neuron_loader.reference.client import Client
from neuron_loader.reference.model import Model
from neuron_loader.reference.recipe import Recipe
from neuron_loader.reference.sample import SAMPLE
from neuron_loader.reference.text import Files, Tokenizer, read_tokenizer
from neuron_loader.reference.tokens import shared_length
from neuron_loader.store.checking import check_files
from neuron_loader.store.formats.manifest import PREPARE_AGAIN, Folder, is_prepared
from neuron_loader.store.in_place import Opened, open_in_place
from neuron_loader.store.remote.folder import find_remote

Name = str | os.PathLike[str]

DEFAULT_TOKENS = 1024
DEFAULT_LONGEST_PROMPT = 2048
DEFAULT_MAX_KL = 0.05
"""docs/checking.md has the measurements that chose it."""

_BYTES_A_TOKEN = 64  # far more than any text needs, so that only the start of a large file is read


def compare(
    path: Name,
    source: Name | None = None,
    *,
    revision: str | None = None,
    adapter: Name | None = None,
    text: Name | None = None,
    tokens: int | None = None,
    max_kl: float | None = None,
    server: str | None = None,
    api_key: str | None = None,
    seed: int | None = None,
    progress: Progress | None = None,
) -> Compared | ServerCompared:
    """Feed one text through the prepared folder `path` and through its source, on the CPU, and say how they differ.

    `source` is a checkpoint, with any `revision` and `adapter`, or another prepared folder. It defaults to what the
    folder was made from. `text` names a file, of which the first `tokens` are used.

    With `server`, a URL, check that server's answers against the folder instead. Do so before it takes traffic.
    `tokens` then bounds the prompts, `seed` chooses them, and `api_key` defaults to VLLM_API_KEY.

    A model or a server that fails raises nothing: the result's `ok` is False.
    """
    if server is None:
        _refuse_unused({"--api-key": api_key, "--seed": seed}, "without --server")
    else:
        unused = {"--source": source, "--revision": revision, "--adapter": adapter, "--max-kl": max_kl}
        _refuse_unused(unused, "with --server")
    if source is None:
        _refuse_unused({"--revision": revision, "--adapter": adapter}, "without --source")
    if tokens is not None and not (isinstance(tokens, int) and tokens >= 2):
        raise InputError(f"--tokens is {tokens!r}.", "Give a whole number of at least 2.")
    if max_kl is not None and not (isinstance(max_kl, int | float) and max_kl >= 0):
        raise InputError(f"--max-kl is {max_kl!r}.", f"Give a number of at least 0, such as {DEFAULT_MAX_KL}.")
    progress = progress or notebook_progress()
    with explaining_os_errors(), saving_no_memos(), ExitStack() as held:
        tokens = tokens or (DEFAULT_TOKENS if server is None else DEFAULT_LONGEST_PROMPT)
        words = SAMPLE if text is None else _read_text(text, tokens)
        opened = held.enter_context(open_in_place(path, progress))
        if server is not None:
            key = api_key or os.environ.get("VLLM_API_KEY")
            return _against_server(opened, server, key, words, tokens, seed or 0, progress)
        other = _open_source(opened.folder, source, revision, adapter, held, progress)
        limit = DEFAULT_MAX_KL if max_kl is None else max_kl
        return _against_source(opened, other, words, tokens, limit, progress)


def _refuse_unused(options: Mapping[str, object], when: str) -> None:
    for flag, value in options.items():
        if value is not None:
            raise InputError(f"{flag} has no meaning {when}.", "Leave it out.")


def _read_text(path: Name, tokens: int) -> str:
    """Return the start of a file as it stands, but for the byte order mark that some editors add."""
    try:
        with user_path(path).open("rb") as file:
            raw = file.read(max(tokens, DEFAULT_TOKENS) * _BYTES_A_TOKEN)
            is_whole = not file.read(1)
        encoding = "utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
        return codecs.getincrementaldecoder(encoding)().decode(raw, final=is_whole)
    except OSError as error:
        raise InputError(f"--text {path} cannot be read: {error.strerror}.", "Give a text file's path.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"--text {path} is not UTF-8 at byte {error.start}.", "Convert it to UTF-8 first.") from error


def _model_of(folder: Folder) -> Model:
    return BACKENDS[folder.manifest.settings.layout].reference(folder, Recipe.of(folder))


def _encode(tokenizer: Tokenizer, words: str) -> list[int]:
    if len(tokenizer.encode(words, add_special_tokens=False).ids) < 2:
        raise InputError("The text has fewer than two tokens.", "Give --text a longer one.")
    return tokenizer.encode(words).ids


class _Source(NamedTuple):
    name: str
    model: Model
    small_files: Files
    """Empty for the folder's own source, whose tokenizer is not in doubt."""


def _open_source(
    folder: Folder,
    source: Name | None,
    revision: str | None,
    adapter: Name | None,
    held: ExitStack,
    progress: Progress | None,
) -> _Source:
    if source is None:
        checkpoint = _recorded_source(folder, progress)
        return _Source(checkpoint.name, from_checkpoint.assemble(checkpoint), {})
    if is_prepared(os.path.expanduser(source)) or find_remote(source, progress):
        _refuse_unused({"--revision": revision, "--adapter": adapter}, "with a prepared folder as --source")
        other = held.enter_context(open_in_place(source, progress))
        return _Source(other.folder.name, _model_of(other.folder), other.small_files)
    overrides = folder.manifest.source.get("hf_overrides")
    checkpoint = open_checkpoint(source, revision, adapter=adapter, hf_overrides=overrides, progress=progress)
    return _Source(checkpoint.name, from_checkpoint.assemble(checkpoint), checkpoint.auxiliary_files)


def _recorded_source(folder: Folder, progress: Progress | None) -> Checkpoint:
    """Open what the folder was made from, at the commits that it was made from."""
    recorded = folder.manifest.source
    base = recorded.get("base")
    commits = {origin["model"]: origin["commit"] for origin in (recorded, base) if origin}
    model, adapter = (base["model"], recorded["model"]) if base else (recorded["model"], NO_ADAPTER)
    try:
        overrides = recorded.get("hf_overrides")
        checkpoint = open_checkpoint(model, adapter=adapter, hf_overrides=overrides, commits=commits, progress=progress)
    except InputError as error:
        raise InputError(
            f"{folder.name} was made from {recorded['model']}, which cannot be opened: {error.message}",
            f"If it is elsewhere now, give --source. Otherwise: {error.remedy}",
        ) from error
    key = key_of([key_of(replace(checkpoint, auxiliary_files={}).identity), folder.manifest.storage])
    if "draft" not in recorded and recorded.get("weights", key) != key:
        warn(progress, f"The files of {checkpoint.name} were written or copied after {folder.name} was made from them.")
    return checkpoint


def _against_source(
    opened: Opened, source: _Source, words: str, tokens: int, max_kl: float, progress: Progress | None
) -> Compared:
    name, model = opened.folder.name, _model_of(opened.folder)
    theirs = None
    if "tokenizer.json" in source.small_files:  # first, so that only one tokenizer is in memory at a time
        theirs = read_tokenizer(source.small_files, source.name).encode(words, add_special_tokens=False).ids
    tokenizer = read_tokenizer(opened.small_files, name)
    if theirs is not None and theirs[:tokens] != tokenizer.encode(words, add_special_tokens=False).ids[:tokens]:
        raise InputError(
            f"{source.name} makes other tokens of the text than {name} does, so their predictions cannot be compared.",
            "Give a --source with the same tokenizer, or a --text without the tokens that only one of them has.",
        )
    if model.recipe.vocab != source.model.recipe.vocab:
        sizes = f"{model.recipe.vocab} and {source.model.recipe.vocab}"
        warn(progress, f"The vocabularies have {sizes} tokens. Only those that both have are compared.")
    ids = _encode(tokenizer, words)[: min(tokens, model.recipe.max_positions, source.model.recipe.max_positions)]
    found = divergence.measure(model, source.model, ids, progress)

    def spelt(token: int) -> str:
        return tokenizer.decode([int(token)])

    positions = tuple(
        Position(at, spelt(token), float(found.kl[at]), spelt(found.top[at]), spelt(found.source_top[at]))
        for at, token in enumerate(ids)
    )
    kl, top1 = float(found.kl.mean()), float(np.mean((found.top == found.source_top) & np.isfinite(found.kl)))
    return Compared(name, source.name, len(ids), kl, max_kl, top1, found.perplexity, found.source_perplexity, positions)


def _against_server(
    opened: Opened, url: str, api_key: str | None, words: str, longest: int, seed: int, progress: Progress | None
) -> ServerCompared:
    folder = opened.folder
    model, tokenizer = _model_of(folder), read_tokenizer(opened.small_files, folder.name)
    client = Client(url, api_key, [folder.name, folder.manifest.source["model"]])
    note(progress, "Run this before the server takes traffic: on unmodified vLLM its requests can disturb others.")
    _require_intact(folder, progress)

    shapes = [folder.manifest.settings, *(Settings.from_json(entry.facts["settings"]) for entry in opened.sets)]
    limit = min(client.max_model_len or shapes[-1].max_model_len, model.recipe.max_positions)
    buckets = {size for each in shapes for size in (*(each.prompt_buckets or ()), *(each.token_buckets or ()))}
    windows = {shape.window for shape in model.recipe.shapes if shape.window}
    lengths = traffic.prompt_lengths(limit, longest, buckets, windows)
    ids = _encode(tokenizer, words)
    start = ids[: shared_length(tokenizer.encode("").ids, ids)]
    alone, together = traffic.make_requests(lengths, start, ids[len(start) :], limit, seed)
    answers = traffic.send(client, alone, 1, progress) + traffic.send(client, together, traffic.CLIENTS, progress)

    refused, answered = [each for each in answers if each.refusal], [each for each in answers if not each.refusal]
    if refused:
        first = f"The first ({refused[0].request}): {refused[0].refusal}"
        if not any(each.request.top_k == 1 for each in answered):
            raise InputError(f"{client.url} refused every greedy request. {first}", "Give the folder that it serves.")
        warn(progress, f"The server refused {len(refused)} requests, so those are not checked. {first}")
    found = judging.judge(model, tokenizer, answered, folder.manifest.settings.dtype, progress)
    return ServerCompared(
        path=folder.name,
        server=client.url,
        requests=len(answers),
        refused=len(refused),
        longest_prompt=max(len(each.request.prompt) for each in answered),
        tokens=len(found.greedy_best) + len(found.sampled_best),
        top1=float(np.mean(found.greedy_best or [False])),
        largest_gap=found.largest_gap,
        wrong=tuple(found.wrong),
    )


def _require_intact(folder: Folder, progress: Progress | None) -> None:
    """Refuse damaged or swapped weights files. The server and the CPU model would make the same nonsense of them."""
    records = folder.manifest.weights
    advance = counter(progress, "Verifying", sum(record.size for record in records.values()))
    for fault in check_files({name: folder.open(name) for name in records}, records, advance):
        raise NeuronLoaderError(f"{folder.name} is damaged, or its files were swapped: {fault}.", PREPARE_AGAIN)
