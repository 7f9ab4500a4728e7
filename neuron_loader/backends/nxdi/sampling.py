"""`model.sample`, as transformers-neuronx's models have it. NxD Inference's own models take one step at a time."""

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
    tokens, fed, ended = input_ids, 0, torch.zeros(rows, dtype=torch.bool)
    while tokens.shape[1] < sequence_length and not ended.all():
        output = model(
            tokens[:, fed:],
            attention_mask=torch.ones(rows, fed or length, dtype=torch.long),
            position_ids=torch.arange(fed, tokens.shape[1]).repeat(rows, 1),
            seq_ids=torch.arange(rows),
            sampling_params=torch.tensor([[top_k, top_p, temperature]] * rows, dtype=torch.float32),
        )
        if model.neuron_config.on_device_sampling_config:
            chosen = output.tokens.reshape(-1)[:rows]
        else:
            chosen = _draw(output.logits[:rows, -1].float(), top_k, top_p, temperature)
        chosen = torch.where(ended, tokens[:, -1], chosen)
        ended = torch.isin(chosen, ends)
        fed, tokens = tokens.shape[1], torch.cat([tokens, chosen[:, None]], 1)
    return tokens


def _draw(logits: Any, top_k: int, top_p: float, temperature: float) -> Any:
    from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

    for warp in (TemperatureLogitsWarper(float(temperature)), TopKLogitsWarper(top_k), TopPLogitsWarper(top_p)):
        logits = warp(None, logits)
    return logits.softmax(-1).multinomial(1)[:, 0]


def _check_fit(config: Any, rows: int, prompt_length: int, sequence_length: int) -> None:
    if config.is_block_kv_layout or getattr(config, "speculation_length", 0):
        raise UnsupportedError(
            "sample cannot drive graphs with a paged KV cache or speculation.",
            "Serve this model with vLLM, or load it without those settings and with for_vllm='none'.",
        )
    for what, asked, most, keyword in (
        ("prompts", rows, config.batch_size, "max_num_seqs"),
        ("tokens of prompt", prompt_length, config.max_context_length, "max_model_len"),
        ("tokens in all", sequence_length, config.seq_len, "max_model_len"),
    ):
        if asked > most:
            raise InputError(
                f"sample was given {asked} {what}, and the graphs take {most}.", f"Load with a larger {keyword}."
            )
