"""From a hub to an answer over HTTP, through the real NxD Inference's HLO, real vLLM and real vllm-neuron.

All of them and torch-xla must be importable in this one environment.
"""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import WhitespaceSplit

from neuron_loader.checkpoint import open_checkpoint
from neuron_loader.options.commands import serve_command
from neuron_loader.options.settings import Settings
from neuron_loader.reference.checkpoint import assemble
from tests.doubles import nxd
from tests.doubles.vllm import platform_paths
from tests.reference.models import (
    OTHER_NAMES,
    downloaded,
    from_pretrained,
    greedy,
    logits_of,
    random_checkpoint,
    talking_checkpoint,
)
from tests.support import decoders, recorded
from tests.support.downloads import SMOLLM
from tests.support.hardware_check import require_all_passed, run_check
from tests.support.hub import REPO, serving
from tests.vllm.server import Vllm, complete, fetch, only_loopback

ABSENT = nxd.absent("neuronx_distributed_inference", "vllm", "vllm_neuron")
pytestmark = [pytest.mark.real_library, pytest.mark.skipif(ABSENT is not None, reason=str(ABSENT))]

PROMPTS = ["The capital of France is", "Once upon a time, there was a"]
TOKENS = 12


@pytest.fixture
def vllm(tmp_path):
    assert only_loopback(), "vLLM listens on every interface, so run this through scripts/on-loopback."
    double = nxd.environment()
    paths = [*double["PYTHONPATH"].split(os.pathsep), *platform_paths("vllm_neuron", tmp_path)]
    plugins = "vllm_neuron,neuron_loader"  # optimum-neuron, if it is here, brings a second platform
    return Vllm(Path(sys.prefix), tmp_path, paths, **double, HF_HOME=str(tmp_path / "hub-cache"), VLLM_PLUGINS=plugins)


def test_a_model_streamed_from_a_hub_answers_as_transformers_does(vllm):
    source = Path(downloaded(SMOLLM))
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


def counting(path, family, **fields):
    """A tiny model whose words are its tokens' numbers."""
    random_checkpoint(path, family, vocab_size=528, eos_token_id=None, **fields)
    return _add_counting_tokenizer(path, 528)


def _add_counting_tokenizer(path, vocab):
    tokenizer = Tokenizer(WordLevel({str(index): index for index in range(vocab)}, unk_token="0"))
    tokenizer.pre_tokenizer = WhitespaceSplit()
    tokenizer.save(str(path / "tokenizer.json"))
    (path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    return path


SOURCES = {"llama": ("llama", {}), **OTHER_NAMES}


@pytest.mark.parametrize(
    ("name", "drafted"), [("llama", True), *((name, False) for name in ("nemo", "phi3", "dynamic rope"))]
)
def test_serving_a_source_with_a_draft_or_of_another_family(tmp_path, vllm, name, drafted):
    family, fields = SOURCES[name]
    source, prompts = counting(tmp_path / "model", family, **fields), [[5, 70, 3, 41], [400, 17, 66, 29, 8, 52, 11]]
    draft = ["--draft", str(counting(tmp_path / "draft", "llama", num_hidden_layers=1))] if drafted else []
    with vllm.serve("neuron-prep", "serve", str(source), "--tp=2", "--dtype=f32", "--max-model-len=32", *draft):
        answers = complete(str(source), [" ".join(map(str, prompt)) for prompt in prompts], TOKENS)
    model = from_pretrained(source)
    assert [list(map(int, answer.split())) for answer in answers] == [greedy(model, each, TOKENS) for each in prompts]


@pytest.mark.parametrize("name", ["gemma 3", "phi-4-mini", "ministral 3", "granite 4"])
def test_serving_a_model_that_our_own_decoder_runs(tmp_path, vllm, name):
    source, prompts = tmp_path / "model", [[5, 70, 3, 41], [400, 17, 66, 29, 8, 52, 11]]
    _, model = decoders.save(source, name, eos_token_id=1)
    _add_counting_tokenizer(source, decoders.VOCAB)
    with vllm.serve("neuron-prep", "serve", str(source), "--dtype=f32", f"--max-model-len={decoders.LENGTH}"):
        answers = complete(str(source), [" ".join(map(str, prompt)) for prompt in prompts], TOKENS)
    for prompt, answer in zip(prompts, answers, strict=True):
        tokens = list(map(int, answer.split()))
        *likeliest, following = logits_of(model, prompt + tokens)[len(prompt) - 1 :].argmax(1).tolist()
        assert tokens == likeliest
        assert len(tokens) == TOKENS or following == model.config.eos_token_id


@pytest.mark.parametrize("name", recorded.ADAPTED)
def test_serving_a_model_that_transformers_4_does_not_know(tmp_path, vllm, name):
    source = _add_counting_tokenizer(recorded.copy(name, tmp_path / "model"), recorded.VOCAB)
    (source / "chat_template.jinja").write_text("9 {% for each in messages %}{{ each.content }} {% endfor %}8")
    prompts = [request.prompt for request in recorded.SHORT if len(request.prompt) in (1, 4, 11)]
    chat = {"model": str(source), "messages": [{"role": "user", "content": "5 30"}], "temperature": 0, "max_tokens": 5}
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}]}]
    with vllm.serve("neuron-prep", "serve", str(source), "--dtype=f32", f"--max-model-len={recorded.LENGTH}"):
        answers = complete(str(source), [" ".join(map(str, prompt)) for prompt in prompts], TOKENS)
        reply = json.loads(fetch("POST", "/v1/chat/completions", json.dumps(chat))[1])
        assert fetch("POST", "/v1/chat/completions", json.dumps(chat | {"messages": image}))[0] == 400
    model = assemble(open_checkpoint(source))  # which the recorded logits hold to transformers 5
    answers.append(reply["choices"][0]["message"]["content"])
    assert sum(len(answer.split()) for answer in answers) > 4 * TOKENS
    for prompt, answer in zip([*prompts, [9, 5, 30, 8]], answers, strict=True):
        tokens = list(map(int, answer.split()))
        assert tokens == model.feed(prompt + tokens, model.new_cache())[len(prompt) - 1 : -1].argmax(1).tolist()


def test_plain_vllm_serve_applies_its_overrides_of_rope(tmp_path, vllm):
    source, prompt = counting(tmp_path / "model", "qwen2", max_position_embeddings=16), list(range(100, 120))
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
    shapes = ["--tensor-parallel-size=2", "--max-num-seqs=2", "--max-model-len=48", "--dtype=float32"]
    flags = [*shapes, "--no-enable-prefix-caching", "--swap-space=0", "--rope-scaling", json.dumps(yarn)]
    with vllm.serve("vllm", "serve", str(source), *flags):
        [answer] = complete(str(source), [" ".join(map(str, prompt))], TOKENS)
    edited = counting(tmp_path / "edited", "qwen2", max_position_embeddings=64, rope_scaling=yarn)
    expected, unscaled = (greedy(from_pretrained(each), prompt, TOKENS) for each in (edited, source))
    assert list(map(int, answer.split())) == expected != unscaled


def test_plain_vllm_serve_takes_a_folder_in_s3(tmp_path, bucket, vllm):
    source, url, prompt = counting(tmp_path / "model", "llama"), f"{bucket}/model", [5, 70, 3, 41]
    vllm.prepare(source, "--layout=nxdi", "--dtype=f32", "--max-model-len=32", "--compile=require", "--out", url)
    shutil.rmtree(tmp_path / "cache")
    shapes = ["--tensor-parallel-size=2", "--max-num-seqs=4", "--max-model-len=32", "--dtype=float32"]
    flags = [*shapes, "--no-enable-prefix-caching", "--swap-space=0"]
    with vllm.serve("vllm", "serve", url, *flags, NEURON_LOADER_OPTIONS='{"cached_only": true}'):
        [answer] = complete(url, [" ".join(map(str, prompt))], TOKENS)
    assert list(map(int, answer.split())) == greedy(from_pretrained(source), prompt, TOKENS)


def test_the_hardware_check_passes_with_an_adapter_and_from_s3(tmp_path, bucket, vllm):
    source = talking_checkpoint(tmp_path / "source", "llama")
    require_all_passed(*run_check(source, "nxdi", tmp_path, vllm.variables, "--s3", f"{bucket}/checks"))
