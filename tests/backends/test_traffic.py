"""Requests of every length that arrive, overlap and leave. Each answer must be transformers' for that request alone.

The real libraries run here with vLLM's settings, driven as vLLM drives them. The small doubles have the same faults
with one-token prompts, so that the cures are also tested where the real ones are absent.
"""

import json
import sys
from importlib.util import find_spec

import numpy as np
import pytest

import neuron_loader
from tests.doubles import nxd
from tests.doubles.nxdi import real as real_nxdi
from tests.doubles.optimum import real as real_optimum
from tests.reference.models import from_pretrained, greedy, random_checkpoint
from tests.support import traffic

pytestmark = pytest.mark.slow

pytest.importorskip("torch")
pytest.importorskip("transformers")

LENGTH, SLOTS = 24, 4
PAGED_LENGTH, BLOCK = 128, 16  # NxD Inference cuts a sequence's blocks into 128 parts
VLLM = {"tnx": "0.6.6", "nxdi": "0.11.0", "optimum": "0.11.0"}
ON_DEVICE = {"sampling": "device"}
PAGED = {"is_prefix_caching": True, "is_block_kv_layout": True, "pa_block_size": BLOCK, "pa_num_blocks": 32}
ABSENT = {
    "tnx": None if find_spec("transformers_neuronx") and find_spec("jax") else "the real library cannot be imported",
    "nxdi": nxd.absent(real_nxdi.PACKAGE),
    "optimum": real_optimum.ABSENT,
}


def small(layout, *values):
    return pytest.param(layout, False, *values, id=f"small {layout}")


def real(layout, name, *values):
    marks = [pytest.mark.real_library, pytest.mark.skipif(bool(ABSENT[layout]), reason=str(ABSENT[layout]))]
    return pytest.param(layout, True, *values, id=f"{layout}, {name}", marks=marks)


def load(folder, layout):
    if layout != "tnx":
        is_real = str(nxd.SITE) in sys.path
        (real_optimum if is_real and layout == "optimum" else real_nxdi).compile_here(folder)
    return neuron_loader.load(folder)


def play(folder, layout, requests, leaves_out=False):
    """Load the folder, and call it as that library's loader in vLLM does."""
    import torch

    model = load(folder, layout)

    def step(input_ids, positions, slots):
        input_ids, positions, slots = map(torch.tensor, (input_ids, positions, slots))
        if layout == "tnx":
            return model(input_ids, cache_ids=positions, start_ids=slots).squeeze(1).tolist()
        slots, order = slots.sort()
        inputs = {"position_ids": positions[order], "seq_ids": slots, "sampling_params": torch.ones(len(slots), 3)}
        if layout == "optimum":
            output = model(input_ids[order], **inputs)
        else:
            if model.neuron_config.is_prefix_caching:
                inputs |= _blocks(positions[order], slots)
            output = model(input_ids[order], attention_mask=None, **inputs)
            output = output.hidden_states if model.neuron_config.on_device_sampling_config else output.logits
        return (output[:, -1] if output.is_floating_point() else output)[order.argsort()].tolist()

    is_paged = getattr(model.neuron_config, "is_prefix_caching", False)
    return traffic.play(requests, step, SLOTS, 1 if is_paged else None, leaves_out)


def _blocks(positions, slots):
    """Return the inputs of a paged KV cache in which each slot has its own run of blocks."""
    import torch

    return {
        "slot_mapping": slots[:, None] * PAGED_LENGTH + positions,
        "block_table": slots[:, None] * (PAGED_LENGTH // BLOCK) + torch.arange(PAGED_LENGTH // BLOCK),
        "full_context_lens": positions[:, -1:] + 1,
        "computed_context_lens": positions[:, :1],
    }


@pytest.mark.parametrize(
    ("layout", "is_real", "family", "fields", "options"),
    [
        small("tnx", "llama", {}, {}),
        small("nxdi", "llama", {}, {}),
        small("optimum", "llama", {}, {}),
        real("tnx", "odd vocabulary", "llama", {"vocab_size": 529}, {"prompt_buckets": [8, LENGTH]}),
        real("tnx", "vLLM 0.4", "mistral", {}, {"for_vllm": "0.4.2"}),
        real("nxdi", "odd vocabulary", "qwen2", {"vocab_size": 529}, {}),
        real("nxdi", "on the device", "llama", {"vocab_size": 529}, ON_DEVICE),
        real(
            "nxdi",
            "a bucket shorter than the window",
            "mistral",
            {"sliding_window": 16},
            {"prompt_buckets": [8, LENGTH]},
        ),
        real("nxdi", "prefix caching", "llama", {}, {"max_model_len": PAGED_LENGTH, "neuron_config": PAGED}),
        real("optimum", "odd vocabulary", "qwen2", {"vocab_size": 529}, {}),
        real("optimum", "on the device", "llama", {"vocab_size": 529}, {"neuron_config": {"on_device_sampling": True}}),
    ],
)
def test_each_request_gets_its_own_answer(tmp_path, library_worker, layout, is_real, family, fields, options):
    source, fields = tmp_path / "source", {"vocab_size": 528} | fields
    random_checkpoint(source, family, **fields)
    shapes = {"max_model_len": LENGTH, "max_num_seqs": SLOTS, "for_vllm": VLLM[layout]}
    folder = neuron_loader.prepare(source, layout=layout, dtype="f32", compile="skip", **shapes | options).path
    requests, model = traffic.schedule(0, fields["vocab_size"], LENGTH), from_pretrained(source)
    for request, answers in zip(requests, library_worker(layout, is_real)(play, folder, layout, requests), strict=True):
        expected = traffic.alone(model, request)
        if isinstance(answers[0], int):
            assert answers == expected.argmax(1).tolist(), request
        else:
            np.testing.assert_allclose(answers, expected, atol=1e-4, err_msg=str(request))


def generate(folder, layout, prompt, length):
    """Continue a prompt with no settings of the caller's."""
    import torch

    model, input_ids = load(folder, layout), torch.tensor([prompt])
    if layout == "optimum":
        return model.generate(input_ids, torch.ones_like(input_ids), max_length=length)[0].tolist()
    return model.sample(input_ids, length)[0].tolist()


@pytest.mark.parametrize(
    ("layout", "is_real", "family", "fields"),
    [
        small("tnx", "llama", {}),
        small("nxdi", "llama", {}),
        real("tnx", "a prompt past the window", "mistral", {"sliding_window": 3}),
        real("tnx", "gpt2", "gpt2", {}),
        real("nxdi", "llama", "llama", {}),
        real("optimum", "llama", "llama", {}),
    ],
)
def test_the_generation_config_gives_end_tokens_and_defaults(tmp_path, library_worker, layout, is_real, family, fields):
    source, prompt = tmp_path / "source", [5, 9, 78, 4, 31, 8]
    random_checkpoint(source, family, vocab_size=528, **fields)
    free = greedy(from_pretrained(source), prompt, 8)
    (source / "generation_config.json").write_text(
        json.dumps({"eos_token_id": [527, free[3]], "do_sample": True, "top_k": 1})
    )
    options = {"layout": layout, "dtype": "f32", "max_model_len": LENGTH, "for_vllm": "none", "compile": "skip"}
    folder = neuron_loader.prepare(source, **options).path
    expected = prompt + free[: free.index(free[3]) + 1]
    assert library_worker(layout, is_real)(generate, folder, layout, prompt, LENGTH) == expected
