"""`model.sample`, as transformers-neuronx's models have it. NxD Inference's own models take one step at a time."""

from collections.abc import Iterator
from itertools import count
from typing import Any

from neuron_loader.errors import InputError, UnsupportedError


def sample(
    model: Any, input_ids: Any, sequence_length: int, *, top_k: int = 50, top_p: float = 1.0, temperature: float = 1.0
) -> Any:
    """Each row of `input_ids`, continued to `sequence_length` tokens or until every row has ended.

    The rows are prompts of one length, without padding. A row that has ended repeats its end token.
    """
    import torch

    rows, length = input_ids.shape
    _check_fit(model.neuron_config, rows, length, sequence_length)
    ends = getattr(model.config, "eos_token_id", None)
    ends = torch.tensor([] if ends is None else ends, dtype=torch.long)
    terms = {
        "seq_ids": torch.arange(rows),
        "sampling_params": torch.tensor([[top_k, top_p, temperature]] * rows, dtype=torch.float32),
    }
    proposed = _speculating(model, input_ids, terms) if model.neuron_config.enable_fused_speculation else None
    tokens, fed, ended = input_ids, 0, torch.zeros(rows, dtype=torch.bool)
    while tokens.shape[1] < sequence_length and not ended.all():
        if proposed:
            chosen = next(proposed)
        elif model.neuron_config.on_device_sampling_config:
            chosen = _step(model, tokens, fed, terms).tokens.reshape(-1)[:rows]
        else:
            chosen = _draw(_step(model, tokens, fed, terms).logits[:rows, -1].float(), top_k, top_p, temperature)
        chosen = torch.where(ended, tokens[:, -1], chosen)
        ended = torch.isin(chosen, ends)
        fed, tokens = tokens.shape[1], torch.cat([tokens, chosen[:, None]], 1)
    return tokens


def _step(model: Any, tokens: Any, fed: int, terms: dict[str, Any]) -> Any:
    import torch

    rows, length = tokens.shape
    mask, positions = torch.ones(rows, fed or length, dtype=torch.long), torch.arange(fed, length).repeat(rows, 1)
    return model(tokens[:, fed:], attention_mask=mask, position_ids=positions, **terms)


def _speculating(model: Any, prompts: Any, terms: dict[str, Any]) -> Iterator[Any]:
    """The next token of every row, again and again. One step gives each row as many as the target accepts for it."""
    import torch

    rows, length = prompts.shape
    made = _step(model, prompts, 0, terms).fused_outputs[0][:rows, :1].tolist()
    last_start = model.neuron_config.seq_len - model.neuron_config.speculation_length
    for index in count():
        if any(len(row) == index for row in made):
            # A row that is ahead repeats a step, rather than run past the end of its cache.
            starts = [min(len(row) - 1, last_start - length) for row in made]
            positions = torch.tensor(starts)[:, None] + length
            ids = torch.tensor([[row[start]] for row, start in zip(made, starts, strict=True)])
            accepted, _, _, reached, *_ = model(ids, position_ids=positions, **terms).fused_outputs
            for row, start, new, end in zip(made, starts, accepted.tolist(), reached.flatten().tolist(), strict=False):
                row += new[: end - length - start] if start == len(row) - 1 else []
        yield torch.tensor([row[index] for row in made])


def _draw(logits: Any, top_k: int, top_p: float, temperature: float) -> Any:
    from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    for warp in (TemperatureLogitsWarper(float(temperature)), TopKLogitsWarper(top_k), TopPLogitsWarper(top_p)):
        logits = warp(None, logits)
    return logits.softmax(-1).multinomial(1)[:, 0]


def _check_fit(config: Any, rows: int, prompt_length: int, sequence_length: int) -> None:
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
