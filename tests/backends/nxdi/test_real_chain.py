"""From a hub to an answer over HTTP, through the real NxD Inference's HLO, real vLLM and real vllm-neuron.

All of them and torch-xla must be importable in this one environment.
"""

import os
import sys
from pathlib import Path

import pytest

from neuron_loader.settings import Settings
from neuron_loader.vllm.command import serve_command
from tests.doubles import nxd
from tests.doubles.vllm import platform_paths
from tests.reference.models import downloaded, from_pretrained, greedy
from tests.support.downloads import SMOLLM
from tests.support.hub import REPO, serving
from tests.vllm.server import Vllm, complete, only_loopback

ABSENT = nxd.absent("neuronx_distributed_inference", "vllm", "vllm_neuron")
pytestmark = [pytest.mark.real_library, pytest.mark.skipif(ABSENT is not None, reason=str(ABSENT))]

PROMPTS = ["The capital of France is", "Once upon a time, there was a"]
TOKENS = 12


def test_a_model_streamed_from_a_hub_answers_as_transformers_does(tmp_path):
    assert only_loopback(), "vLLM listens on every interface, so run this through scripts/on-loopback."
    source, double = Path(downloaded(SMOLLM)), nxd.environment()
    paths = [*double["PYTHONPATH"].split(os.pathsep), *platform_paths("vllm_neuron", tmp_path)]
    plugins = "vllm_neuron,neuron_loader"  # optimum-neuron, if it is here, brings a second platform
    vllm = Vllm(Path(sys.prefix), tmp_path, paths, **double, HF_HOME=str(tmp_path / "hub-cache"), VLLM_PLUGINS=plugins)

    flags = ["--layout=nxdi", "--tp=2", "--dtype=f32", "--max-model-len=128", "--compile=require"]
    with serving(source) as hub:
        prepared = vllm.prepare(REPO, *flags, HF_ENDPOINT=hub.url, HF_HUB_OFFLINE="0")
    assert hub.sent and not hub.refused

    command = serve_command(prepared["path"], Settings.from_json(prepared["settings"]))
    with vllm.serve(*command, "--cached-only"):
        answers = complete(prepared["path"], PROMPTS, TOKENS)

    tokenizer, model = (
        pytest.importorskip("transformers").AutoTokenizer.from_pretrained(source),
        from_pretrained(source),
    )
    assert answers == [tokenizer.decode(greedy(model, tokenizer(prompt).input_ids, TOKENS)) for prompt in PROMPTS]
