"""Loads a set of graphs and its rank files into NxD Inference, and adds `sample`, which its models lack."""

import tempfile
from collections.abc import Iterator
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from neuron_loader.backends.generation import GENERATION_CONFIG, GenerationDefaults, Sampling, continue_prompts
from neuron_loader.backends.nxd.signature import read_signature
from neuron_loader.backends.nxdi import speculation
from neuron_loader.backends.nxdi.application import check_rank_files, model_class
from neuron_loader.backends.nxdi.patches import patch_model
from neuron_loader.backends.nxdi.weights import PLAIN_DRAFT
from neuron_loader.checkpoint.draft import DRAFT
from neuron_loader.errors import InputError, UnsupportedError
from neuron_loader.events import Progress, warn
from neuron_loader.host.stages import stage
from neuron_loader.options.settings import Settings
from neuron_loader.store.disk.loading import loadable
from neuron_loader.store.formats.manifest import WEIGHTS, Folder

_ON_THE_HOST = "Load it without on_device_sampling_config or a draft, so that it samples on the host."


def load_model(folder: Folder, settings: Settings, graphs_path: Path, progress: Progress | None = None) -> Any:
    """Return NxDI's own model, on the device. NxDI maps the rank files itself, so they take no anonymous memory."""
    with stage("importing", "CPU"):  # while any weights are on their way
        application = model_class(folder.config)
    with loadable(folder, graphs_path, progress, settings.ranks) as path:
        check_rank_files(folder, settings, read_signature(path))
        model = application(str(path))
        model.load(str(path))
        if speculation.is_plain(settings):
            model.draft = _load_draft(folder, path, settings)
    patch_model(model)
    model.sample = partial(sample, model, GenerationDefaults.read(folder.path, folder.config["vocab_size"]))
    return model


def _load_draft(folder: Folder, graphs: Path, settings: Settings) -> Any:
    """Load a plain draft from a folder of links, since NxDI looks for rank files beside the graphs."""
    assert settings.draft_config
    check_rank_files(folder, settings, read_signature(graphs / DRAFT), PLAIN_DRAFT)
    with tempfile.TemporaryDirectory(prefix="neuron-loader-") as view:
        Path(view, WEIGHTS).symlink_to(graphs / PLAIN_DRAFT)
        for file in (graphs / DRAFT).iterdir():
            Path(view, file.name).symlink_to(file)
        draft = model_class(settings.draft_config)(view)
        draft.load(view)
    patch_model(draft)
    return draft


def sample(
    model: Any,
    defaults: GenerationDefaults,
    input_ids: Any,
    sequence_length: int,
    top_k: int | None = None,
    top_p: float | None = None,
    temperature: float | None = None,
    repetition_penalty: float | None = None,
) -> Any:
    """Return each row of `input_ids`, continued to `sequence_length` tokens or until every row has ended.

    The rows are prompts of one length, without padding. A row that has ended repeats its end token. A setting that is
    left out comes from the model's generation_config.json.
    """
    import torch

    config, (rows, length) = model.neuron_config, input_ids.shape
    sampling = defaults.sampling(
        top_k=top_k, top_p=top_p, temperature=temperature, repetition_penalty=repetition_penalty
    )
    _check_fit(config, rows, length, sequence_length)
    if on_device := config.on_device_sampling_config:
        _check_device_can_sample(on_device, sampling, is_asked=(top_k, top_p, temperature) != (None, None, None))
    if (on_device or config.enable_fused_speculation) and sampling.repetition_penalty != 1:
        _report_lost_penalty(sampling.repetition_penalty, is_asked=repetition_penalty is not None)
    for_device = [[sampling.top_k, sampling.top_p, sampling.temperature]] * rows
    inputs = {"seq_ids": torch.arange(rows), "sampling_params": torch.tensor(for_device, dtype=torch.float32)}
    speculated = _speculate(model, input_ids, inputs)

    def next_tokens(tokens: Any) -> Any:
        if not config.enable_fused_speculation:
            output = _step(model, tokens, 0 if tokens is input_ids else tokens.shape[1] - 1, inputs)
            return output.tokens.reshape(-1)[:rows] if on_device else sampling.draw(tokens, output.logits[:rows, -1])
        if sampling.is_greedy or (config.enable_eagle_speculation and on_device.do_sample):
            return next(speculated)
        # Such a draft's token graph is always greedy. Only the prompt graph samples, so it makes every token.
        return _step(model, tokens, 0, inputs).fused_outputs[0][:rows, 0]

    return continue_prompts(next_tokens, input_ids, sequence_length, defaults.end_tokens)


def _step(model: Any, tokens: Any, fed: int, inputs: dict[str, Any]) -> Any:
    """Run the model on the tokens after the first `fed`, which are in its KV cache."""
    import torch

    rows, length = tokens.shape
    mask, positions = torch.ones(rows, fed or length, dtype=torch.long), torch.arange(fed, length).repeat(rows, 1)
    return model(tokens[:, fed:], attention_mask=mask, position_ids=positions, **inputs)


def _speculate(model: Any, prompts: Any, inputs: dict[str, Any]) -> Iterator[Any]:
    """Yield the next token of every row. One step gives each row as many as the target accepts for it."""
    import torch

    rows, length = prompts.shape
    made = _step(model, prompts, 0, inputs).fused_outputs[0][:rows, :1].tolist()
    last_start = model.neuron_config.seq_len - model.neuron_config.speculation_length
    for index in count():
        if any(len(row) == index for row in made):
            # A row that is ahead repeats a step, rather than run past the end of its cache.
            starts = [min(len(row) - 1, last_start - length) for row in made]
            positions = torch.tensor(starts)[:, None] + length
            ids = torch.tensor([[row[start]] for row, start in zip(made, starts, strict=True)])
            accepted, _, _, reached, *_ = model(ids, position_ids=positions, **inputs).fused_outputs
            for row, start, new, end in zip(made, starts, accepted.tolist(), reached.flatten().tolist(), strict=False):
                if start == len(row) - 1:
                    row += new[: end - length - start]
        yield torch.tensor([row[index] for row in made])


def _check_device_can_sample(on_device: Any, sampling: Sampling, is_asked: bool) -> None:
    """Refuse settings that the sampler in these graphs would not follow."""
    if not (on_device.dynamic or on_device.do_sample):
        if is_asked and not sampling.is_greedy:
            raise UnsupportedError("sample was asked to sample, and these graphs are always greedy.", _ON_THE_HOST)
    elif sampling.top_k > on_device.global_topk:
        raise UnsupportedError(
            f"sample needs the {sampling.top_k} likeliest tokens, and these graphs keep {on_device.global_topk}.",
            f"Give a smaller top_k. Or: {_ON_THE_HOST}",
        )


def _report_lost_penalty(penalty: float, is_asked: bool) -> None:
    """Refuse a repetition penalty that the caller gave, and warn of the model's own. The device's sampler has none."""
    lost = f"These graphs sample on the device, which cannot apply a repetition_penalty of {penalty}"
    if is_asked:
        raise UnsupportedError(f"{lost}.", _ON_THE_HOST)
    warn(None, f"{lost}, as {GENERATION_CONFIG} recommends. {_ON_THE_HOST}")


def _check_fit(config: Any, rows: int, prompt_length: int, sequence_length: int) -> None:
    """Refuse graphs that `sample` cannot drive, and more than they take."""
    if config.is_block_kv_layout:
        raise UnsupportedError(
            "sample cannot drive graphs with a paged KV cache.",
            "Serve this model with vLLM, or load it without those settings and with for_vllm='none'.",
        )
    if config.speculation_length and not config.enable_fused_speculation:
        raise UnsupportedError(
            "sample cannot drive speculation that is not fused.",
            "Use NxD Inference's HuggingFaceGenerationAdapter, with model.draft in another as its assistant_model.",
        )
    for what, asked, most, keyword in (
        ("prompts", rows, config.batch_size, "max_num_seqs"),
        ("tokens of prompt", prompt_length, config.max_context_length, "max_model_len"),
        ("tokens in all", sequence_length, config.seq_len - config.speculation_length, "max_model_len"),
    ):
        if asked > most:
            raise InputError(
                f"sample was given {asked} {what}, and the graphs take {most}.", f"Load with a larger {keyword}."
            )
