"""The real NxD Inference's graphs, traced by the real torch-xla and executed from our rank files."""

import json
import shutil

import numpy as np
import pytest

from neuron_loader import InputError, NeuronLoaderError, compile, prepare
from neuron_loader.backends import open_model
from tests.doubles import nxd
from tests.doubles.nxdi import real
from tests.reference.models import OTHER_NAMES, from_pretrained, greedy, logits_of, random_checkpoint
from tests.support.checkpoints import eagle_weights, save

ABSENT = nxd.absent(real.PACKAGE)
pytestmark = [pytest.mark.real_library, pytest.mark.skipif(ABSENT is not None, reason=str(ABSENT))]

TOKENS = [(7 * index + 3) % 500 for index in range(20)]
PROMPT = 13
PLAIN = {"for_vllm": "none"}
# Sampling on the device, the logits have to be asked for.
VLLM = {"for_vllm": "0.11.0", "sampling": "device", "neuron_config": {"output_logits": True}}
LEFT_OUT = object()


def prepared(path, family, fields=None, published=None, **options):
    """A prepared folder, and transformers' logits. `published` holds the fields of its config as they are written."""
    source = path / "source"
    random_checkpoint(source, family, vocab_size=528, **fields or {})  # each rank holds vLLM's top 256
    config = json.loads((source / "config.json").read_text()) | (published or {})
    config = {name: value for name, value in config.items() if value is not LEFT_OUT}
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


@pytest.mark.parametrize(
    ("kernels", "quantize"), [(["qkv", "mlp", "out_proj"], None), (["mlp", "quantized_mlp"], "f8e4m3fn")]
)
def test_a_folder_for_closed_kernels_matches_the_model_s_parameters(tmp_path, kernels, quantize):
    keywords = {"fused_qkv": True} | {f"{name}_kernel_enabled": True for name in kernels}
    folder, _ = prepared(tmp_path, "llama", dtype="bf16", quantize=quantize, neuron_config=keywords)
    with nxd.worker() as call:  # NxDI keeps a kernel's matrices for the life of its process
        assert call(real.reaches_tracing, folder)


@pytest.mark.parametrize("options", [PLAIN, VLLM], ids=["plain", "vllm"])
@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "mixtral", "qwen3_moe"])
def test_a_family_gives_transformers_logits(tmp_path, check, family, options):
    check(*prepared(tmp_path, family, **options))


BUCKETS = {"prompt_buckets": [8, 32], "token_buckets": [8, 32]}


@pytest.mark.parametrize(
    ("family", "published", "options"),
    [
        pytest.param("mistral", {"head_dim": LEFT_OUT, "sliding_window": LEFT_OUT}, PLAIN, id="no window"),
        pytest.param("mistral", {"head_dim": None, "sliding_window": None}, PLAIN, id="null window"),
        pytest.param("mistral", {"sliding_window": 8}, VLLM, id="short window"),
        pytest.param("mistral", {"sliding_window": 16}, BUCKETS, id="window among buckets"),
        pytest.param("mistral", {"sliding_window": 32}, BUCKETS, id="window of the whole length"),
        pytest.param("llama", {"sliding_window": 8, "head_dim": None, "pad_token_id": -1}, PLAIN, id="leftovers"),
        pytest.param("qwen2", {"sliding_window": 8, "use_sliding_window": False}, PLAIN, id="unused window"),
    ],
)
def test_configs_as_they_are_published(tmp_path, check, family, published, options):
    check(*prepared(tmp_path, family, published=published, **options), prompt_lengths=(3, 18))


def test_a_tied_model_with_llama_3_rope_and_heads_that_do_not_divide(tmp_path, check):
    rope = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    fields = {"rope_scaling": rope | {"original_max_position_embeddings": 16}, "tie_word_embeddings": True}
    check(*prepared(tmp_path, "llama", fields, tp=3, neuron_config={"fused_qkv": True}))


@pytest.mark.parametrize("name", ["nemo", "phi3", "phi3 with a window", "dynamic rope"])
def test_a_model_under_another_name(tmp_path, check, name):
    check(*prepared(tmp_path, *OTHER_NAMES[name]))


@pytest.mark.parametrize("for_vllm", ["none", "0.11.0"])
def test_sample_gives_transformers_tokens_and_stops_at_the_end_token(tmp_path, device, for_vllm):
    random_checkpoint(tmp_path / "first", "llama", vocab_size=528, eos_token_id=None)
    prompts = [TOKENS[4:8], TOKENS[:4]]
    first, second = (greedy(from_pretrained(tmp_path / "first"), prompt, 6) for prompt in prompts)
    end = first[2]
    assert end not in first[:2] + second

    folder, _ = prepared(tmp_path, "llama", {"eos_token_id": end}, max_num_seqs=3, for_vllm=for_vllm)
    device(real.compile_here, folder)
    assert device(real.sample, folder, prompts, 10) == [prompts[0] + first[:2] + [end] * 4, prompts[1] + second]
    assert device(real.sample, folder, prompts[:1], 10) == [prompts[0] + first[:3]]
    with pytest.raises(InputError, match="33 tokens in all"):
        device(real.sample, folder, prompts, 33)


def test_a_failed_compile_is_tried_again_with_the_users_flags(tmp_path, device, monkeypatch):
    """Through the real watched jobs, and with variables that would spoil them."""
    folder, expected = prepared(tmp_path, "mixtral", compiler_flags="-O3")
    calls = tmp_path / "calls"
    monkeypatch.setenv("NEURON_DOUBLE_CALLS", str(calls))
    monkeypatch.setenv("NEURON_CC_FLAGS", f"--cache_dir={tmp_path} -O2")
    monkeypatch.setenv("XLA_DISABLE_FUNCTIONALIZATION", "0")
    with monkeypatch.context() as failing, pytest.raises(NeuronLoaderError, match="XCG815"):
        failing.setenv("NEURON_DOUBLE_COMPILER", "fail")
        device(compile, folder)
    device(compile, folder)
    levels = [[flag for flag in json.loads(call) if flag.startswith("-O")] for call in calls.read_text().splitlines()]
    assert levels == [["-O3"]] * 3
    answer = device(real.run_graphs, folder, TOKENS, PROMPT, cached_only=True)
    np.testing.assert_allclose(answer["logits"], expected[PROMPT - 1 :], atol=1e-4)


PROMPTS, LENGTH = [TOKENS[:6], TOKENS[6:12]], 27
NO_END = {"eos_token_id": None}


def smaller(path, family="llama"):
    random_checkpoint(path, family, vocab_size=528, num_hidden_layers=1, intermediate_size=32)
    return path


def eagle(path):
    config = json.loads((smaller(path / "like") / "config.json").read_text())
    return save(path / "eagle", config, eagle_weights(config, "F32"))


@pytest.mark.parametrize(
    ("family", "make_draft", "options"),
    [
        pytest.param("llama", smaller, {}, id="fused"),
        pytest.param("qwen3", lambda path: smaller(path, "qwen2"), {"for_vllm": "0.11.0"}, id="two families, vllm"),
        pytest.param("llama", eagle, {"neuron_config": {"fused_qkv": True}}, id="eagle"),
        pytest.param("llama", eagle, {"neuron_config": {"sequence_parallel_enabled": True}}, id="eagle, split"),
    ],
)
def test_speculation_gives_the_targets_own_tokens(tmp_path, device, family, make_draft, options):
    folder, _ = prepared(tmp_path, family, NO_END, draft=make_draft(tmp_path / "draft"), max_num_seqs=2, **options)
    device(real.compile_here, folder)
    model = from_pretrained(tmp_path / "source")
    expected = [prompt + greedy(model, prompt, LENGTH - len(prompt)) for prompt in PROMPTS]
    assert device(real.sample, folder, PROMPTS, LENGTH) == expected


def eagle_like_the_target(path):
    """Return a draft that is the one-layer target's layer, on embeddings alone. Its guesses are often accepted."""
    from safetensors.numpy import load_file, save_file

    source = path.with_name("source")
    tensors = {name.removeprefix("model."): it for name, it in load_file(source / "model.safetensors").items()}
    hidden = len(tensors.pop("norm.weight"))
    shutil.copytree(source, path)
    save_file(tensors | {"fc.weight": np.eye(hidden, 2 * hidden, dtype="float32")}, path / "model.safetensors")
    return path


@pytest.mark.parametrize("make_draft", [smaller, eagle_like_the_target])
def test_sampling_with_a_draft_keeps_the_targets_distribution(tmp_path, device, make_draft):
    """Each new token's rank among the target's logits is counted, against the probability that the rank has."""
    fields = NO_END | {"num_hidden_layers": 1}
    random_checkpoint(tmp_path / "source", "llama", vocab_size=528, **fields)
    folder, _ = prepared(tmp_path, "llama", fields, draft=make_draft(tmp_path / "draft"), max_num_seqs=8)
    device(real.compile_here, folder)
    prompt, top_k, temperature = PROMPTS[0], 4, 0.5
    rows, passes = device(real.sample_often, folder, prompt, 26, 20, {"top_k": top_k, "temperature": temperature})
    assert passes < 20 * 20 or make_draft is smaller, "no guess was accepted"
    model, seen, expected = from_pretrained(tmp_path / "source"), np.zeros(top_k), np.zeros(top_k)
    for row in rows:
        for logits, token in zip(logits_of(model, prompt + row)[len(prompt) - 1 : -1], row, strict=True):
            likeliest = np.argsort(-logits)[:top_k]
            weights = np.exp(logits[likeliest] / temperature)
            seen[likeliest.tolist().index(token)] += 1
            expected += weights / weights.sum()
    assert ((seen - expected) ** 2 / expected).sum() < 30.7  # chi-squared's one in a million, at 3 degrees of freedom


def test_a_draft_that_is_the_target_is_always_accepted(tmp_path, device):
    """The tokens are right whatever the draft's weights are. Only this shows that those are right too."""
    folder, _ = prepared(tmp_path, "llama", NO_END, draft=tmp_path / "source")
    device(real.compile_here, folder)
    tokens, passes = device(real.sample_counting, folder, PROMPTS[:1], LENGTH)
    assert tokens == [PROMPTS[0] + greedy(from_pretrained(tmp_path / "source"), PROMPTS[0], 21)]
    assert passes == 1 + 20 / 5


def test_a_plain_draft_and_its_target_give_transformers_logits(tmp_path, device):
    draft, keywords = smaller(tmp_path / "draft", "qwen2"), {"speculation_length": len(TOKENS) - PROMPT}
    folder, expected = prepared(tmp_path, "llama", draft=draft, neuron_config=keywords)
    assert len(device(real.compile_here, folder).graphs) == 2
    of_target, of_draft = device(real.run_plain_draft, folder, TOKENS, PROMPT)
    np.testing.assert_allclose(of_target, expected[PROMPT:], atol=1e-4)
    np.testing.assert_allclose(of_draft, logits_of(from_pretrained(draft), TOKENS)[PROMPT - 1], atol=1e-4)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        pytest.param("llama", {"quantize": "s8", "neuron_config": {"fused_qkv": True}}, id="int8 by channel"),
        pytest.param(
            "qwen3", {"neuron_config": {"quantized": True, "modules_to_not_convert": ["down_proj"]}}, id="by tensor"
        ),
        pytest.param("llama", {"quantize": "f8e4m3fn"}, id="fp8"),
        pytest.param("qwen2", {"quantize": "s8", "tp": 4, "neuron_config": {"fused_qkv": True}}, id="with biases"),
    ],
)
def test_8_bits_give_the_logits_of_the_stored_weights(tmp_path, check, family, options):
    folder, unquantised = prepared(tmp_path, family, {"tie_word_embeddings": True}, **options)
    model = open_model(folder)
    expected = model.feed(TOKENS, model.new_cache())
    assert 1e-4 < np.linalg.norm(expected - unquantised) / np.linalg.norm(unquantised) < 0.15
    check(folder, expected)


def test_a_llama_with_attention_biases_takes_8_bits(tmp_path, check):
    folder, _ = prepared(tmp_path, "llama", {"attention_bias": True}, quantize="s8")
    model = open_model(folder)
    check(folder, model.feed(TOKENS, model.new_cache()))
