"""Models that transformers-neuronx is given under another name, or with another spelling of their RoPE."""

import numpy as np
import pytest

import neuron_loader
from tests.reference.models import OTHER_NAMES, logits_of, random_checkpoint

TOKENS = [(7 * index + 3) % 70 for index in range(20)]
PROMPT = 8  # no longer than the window, which the library makes one token too wide in a prompt


def run_graphs(folder):
    import torch

    model, tokens = neuron_loader.load(folder), torch.tensor([TOKENS])
    steps = ((tokens[:, at : at + 1], torch.tensor([at], dtype=torch.int32)) for at in range(PROMPT, len(TOKENS)))
    return torch.cat([model(tokens[:, :PROMPT], None), *(model(*step) for step in steps)]).numpy()


@pytest.mark.parametrize("name", ["phi3", "phi3 with a window", "linear rope", "dynamic rope"])
def test_the_graphs_give_transformers_logits(tmp_path, on_double, name):
    family, fields = OTHER_NAMES[name]
    expected = logits_of(random_checkpoint(tmp_path / "source", family, **fields), TOKENS)
    options = {"layout": "tnx", "dtype": "f32", "max_model_len": 32, "for_vllm": "none", "compile": "skip"}
    folder = neuron_loader.prepare(tmp_path / "source", **options).path
    np.testing.assert_allclose(on_double(run_graphs, folder, device="run"), expected[PROMPT - 1 :], atol=1e-4)
