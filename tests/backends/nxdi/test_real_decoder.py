"""Our own decoder, traced by the real NxD Inference and torch-xla, and held to transformers.

Each decoding step leaves some requests out, whose slots the library then fills with copies of another.
"""

import numpy as np
import pytest

from neuron_loader import prepare
from neuron_loader.backends import open_model
from tests.backends.test_traffic import SLOTS, play
from tests.doubles import nxd
from tests.doubles.nxdi import real
from tests.support import decoders, recorded, traffic
from tests.support.decoders import LENGTH, VOCAB

ABSENT = nxd.absent(real.PACKAGE)
pytestmark = [pytest.mark.real_library, pytest.mark.skipif(ABSENT is not None, reason=str(ABSENT))]

REQUESTS = traffic.schedule(0, VOCAB, LENGTH)


@pytest.fixture
def served(tmp_path, library_worker):
    """Plays requests on one of the models. Gives the answers, the right ones, the folder and transformers' model."""

    def served(name, requests=REQUESTS, **options):
        usual = {"layout": "nxdi", "dtype": "f32", "max_model_len": LENGTH, "max_num_seqs": SLOTS, "for_vllm": "0.11.0"}
        tp, model = decoders.save(tmp_path, name)
        folder = prepare(tmp_path, compile="skip", **{**usual, "tp": tp, **options}).path
        answers = library_worker("nxdi", True)(play, folder, "nxdi", requests, True)
        exact = np.vstack([traffic.alone(model, request) for request in requests])
        return np.array([answer for row in answers for answer in row]), exact, folder, model

    return served


@pytest.mark.parametrize("name", decoders.MODELS)
def test_each_request_gets_transformers_logits(served, name):
    answers, exact, *_ = served(name)
    np.testing.assert_allclose(answers, exact, atol=1e-4)


BUCKETS = {"prompt_buckets": [8, LENGTH], "token_buckets": [8, LENGTH]}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        pytest.param("starcoder2", BUCKETS | {"neuron_config": {"fused_qkv": True}}, id="buckets, fused"),
        pytest.param("olmo 3", {"neuron_config": {"sequence_parallel_enabled": True}}, id="split sequence"),
        pytest.param("gemma 2", {"neuron_config": {"layer_boundary_markers": True}}, id="markers"),
    ],
)
def test_an_option_changes_no_logit(served, name, options):
    answers, exact, *_ = served(name, **options)
    np.testing.assert_allclose(answers, exact, atol=1e-4)


def test_the_device_samples_from_the_capped_logits(served):
    answers, exact, *_ = served("gemma 2", sampling="device")
    assert answers.tolist() == exact.argmax(1).tolist()


def test_a_prompt_of_several_blocks_of_queries(served):
    tokens = np.random.default_rng(0).integers(VOCAB, size=1040).tolist()
    requests = [traffic.Request(0, tokens[:length], tokens[length : length + 2]) for length in (1025, 1028, 1037)]
    answers, exact, *_ = served("gemma 2", requests, max_model_len=1040, prompt_buckets=[1040], token_buckets=[1040])
    np.testing.assert_allclose(answers, exact, atol=1e-3)


@pytest.mark.parametrize(("name", "quantize"), [("gemma 2", "s8"), ("starcoder2", "s8"), ("phi-4-mini", "f8e4m3fn")])
def test_8_bits_give_the_logits_of_the_stored_weights(served, name, quantize):
    answers, exact, folder, _ = served(name, quantize=quantize)
    model, rows = open_model(folder), []
    for _, prompt, continuation in REQUESTS:
        rows.append(model.feed(prompt + continuation, model.new_cache())[len(prompt) - 1 :])
    stored = np.vstack(rows)
    assert 1e-4 < np.linalg.norm(stored - exact) / np.linalg.norm(exact) < 0.15
    np.testing.assert_allclose(answers, stored, atol=1e-4)


@pytest.mark.parametrize("name", ["gemma 2", "olmo 3"])
def test_bfloat16_errs_about_as_much_as_transformers_own(served, name):
    import torch

    answers, exact, _, model = served(name, dtype="bf16")
    model.bfloat16()
    with torch.no_grad():
        theirs = [model(torch.tensor([p + c])).logits[0, len(p) - 1 :].float() for _, p, c in REQUESTS]
    assert np.linalg.norm(answers - exact) < 2 * np.linalg.norm(np.vstack(theirs) - exact)


@pytest.fixture
def replayed(library_worker):
    """Plays requests on a model that only transformers 5 has. Gives the answers, the right ones and the folder."""

    def replayed(name, requests=recorded.SHORT, **options):
        usual = {"layout": "nxdi", "dtype": "f32", "max_model_len": LENGTH, "max_num_seqs": SLOTS, "for_vllm": "0.11.0"}
        source, tp = recorded.SAVES / name / "base", recorded.DEGREES[name]
        folder = prepare(source, compile="skip", **{**usual, "tp": tp, **options}).path
        answers = library_worker("nxdi", True)(play, folder, "nxdi", requests, True)
        return np.array([answer for row in answers for answer in row]), recorded.logits(name, requests), folder

    return replayed


LONG = {"max_model_len": recorded.LONG, "prompt_buckets": [8, recorded.LONG], "token_buckets": [8, recorded.LONG]}


@pytest.mark.parametrize("name", recorded.DEGREES)
def test_each_request_gets_the_logits_of_transformers_5(replayed, name):
    answers, exact, _ = replayed(name, recorded.REQUESTS, **LONG)
    np.testing.assert_allclose(answers, exact, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "keywords"),
    [
        ("gemma4", {"fused_qkv": True, "sequence_parallel_enabled": True}),
        ("qwen3_5_text", {"fused_qkv": True, "sequence_parallel_enabled": True, "layer_boundary_markers": True}),
    ],
)
def test_an_option_changes_no_logit_of_a_later_family(replayed, name, keywords):
    answers, exact, _ = replayed(name, neuron_config=keywords)
    np.testing.assert_allclose(answers, exact, atol=1e-4)


@pytest.mark.parametrize(("name", "quantize"), [("gemma4", "fp8"), ("qwen3_5", "int8")])
def test_8_bits_give_the_logits_of_a_later_family_s_stored_weights(replayed, name, quantize):
    answers, _, folder = replayed(name, quantize=quantize, tp=2)
    tokens, padding = np.hsplit(answers, [recorded.VOCAB])  # which a head in 8 bits keeps
    np.testing.assert_allclose(tokens, recorded.cpu_logits(open_model(folder), recorded.SHORT), atol=1e-4)
    assert (padding < -1e30).all()


@pytest.mark.parametrize("name", recorded.ADAPTED)
def test_bfloat16_errs_in_a_later_family_about_as_much_as_transformers_own(replayed, name):
    answers, exact, _ = replayed(name, dtype="bf16", tp=2)
    theirs = recorded.logits(name, recorded.SHORT, "bfloat16")
    assert np.linalg.norm(answers - exact) < 2 * np.linalg.norm(theirs - exact)
