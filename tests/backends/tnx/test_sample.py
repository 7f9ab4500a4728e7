"""`sample`, on a folder that was prepared for vLLM."""

import pytest

import neuron_loader
from tests.reference.models import from_pretrained, greedy, random_checkpoint

PROMPT = [5, 9, 3]


def sample(folder, options):
    import torch

    return neuron_loader.load(folder, **options).sample(torch.tensor([PROMPT]), 8, top_k=1)[0].tolist()


def test_a_folder_for_vllm_says_how_it_can_sample(tmp_path, on_double):
    random_checkpoint(tmp_path / "source", "llama", vocab_size=528)
    options = {"layout": "tnx", "dtype": "f32", "max_model_len": 32, "for_vllm": "0.6.6", "compile": "skip"}
    folder = neuron_loader.prepare(tmp_path / "source", out=tmp_path / "out", **options).path
    with pytest.raises(neuron_loader.InputError, match=r"vLLM 0\.6\.6") as refusal:
        on_double(sample, folder, {}, device="run")
    assert "for_vllm='none', max_num_seqs=1" in refusal.value.remedy
    tokens = on_double(sample, folder, {"for_vllm": "none", "max_num_seqs": 1}, device="run")
    assert tokens == PROMPT + greedy(from_pretrained(tmp_path / "source"), PROMPT, 5)
