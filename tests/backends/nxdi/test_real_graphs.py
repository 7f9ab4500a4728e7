"""The real NxD Inference's graphs, traced by the real torch-xla and executed from our rank files."""

import json

import numpy as np
import pytest

from neuron_loader import prepare
from tests.doubles import nxd
from tests.doubles.nxdi import real
from tests.reference.models import from_pretrained, logits_of, random_checkpoint

ABSENT = nxd.absent(real.PACKAGE)
pytestmark = [pytest.mark.real_library, pytest.mark.skipif(ABSENT is not None, reason=str(ABSENT))]

TOKENS = [(7 * index + 3) % 500 for index in range(20)]
PROMPT = 13
PLAIN = {"for_vllm": "none"}
# vLLM samples on the device, so the logits have to be asked for.
VLLM = {"for_vllm": "0.11.0", "neuron_config": {"output_logits": True}}
ABSENT_FIELD = object()


def prepared(path, family, fields=None, published=None, **options):
    """A prepared folder, and transformers' logits. `published` holds the fields of its config as they are written."""
    source = path / "source"
    random_checkpoint(source, family, vocab_size=528, **fields or {})  # each rank holds vLLM's top 256
    config = json.loads((source / "config.json").read_text()) | (published or {})
    config = {name: value for name, value in config.items() if value is not ABSENT_FIELD}
    (source / "config.json").write_text(json.dumps(config))
    options = {"layout": "nxdi", "dtype": "f32", "max_model_len": 32, "compile": "skip", **PLAIN, **options}
    return prepare(source, out=path / "out", **options).path, logits_of(from_pretrained(source), TOKENS)


@pytest.fixture(scope="module")
def device():
    with nxd.worker() as call:
        yield call


@pytest.fixture
def check(device):
    """Compiles and loads a folder, and compares its answers to prompts of these lengths and the tokens after them."""

    def check(folder, expected, prompt_lengths=(PROMPT,)):
        device(real.compile_here, folder)
        for length in prompt_lengths:
            answer = device(real.run_graphs, folder, TOKENS, length, cached_only=True)
            np.testing.assert_allclose(answer["logits"], expected[length - 1 :], atol=1e-4)
            assert answer["tokens"] == expected[length - 1 :].argmax(1).tolist()

    return check


@pytest.mark.parametrize("options", [PLAIN, VLLM], ids=["plain", "vllm"])
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "mixtral", "qwen3_moe"])
def test_a_family_gives_transformers_logits(tmp_path, check, family, options):
    check(*prepared(tmp_path, family, **options))
