"""Gemma 4 and Qwen3.5 without the library: their folders and sources on the CPU model, their sizes, and refusals."""

import json

import numpy as np
import pytest

import neuron_loader
from neuron_loader import InputError, UnsupportedError, plan, verify
from neuron_loader.backends import open_model
from neuron_loader.backends.nxdi.decoder.options import UNTRIED
from neuron_loader.checkpoint import open_checkpoint
from neuron_loader.dtypes import NUMPY
from neuron_loader.reference.checkpoint import assemble
from neuron_loader.reference.tokens import Tokens
from tests.families import shelf
from tests.support import checkpoints, recorded
from tests.support.buffers import using
from tests.support.checkpoints import contents
from tests.support.computed import SMALL, edit_json, edit_tensors
from tests.support.hub import REPO, serving
from tests.support.recorded import ADAPTED, DEGREES, LONGER, SAVES, SHORT, cpu_logits

REQUESTS = [*SHORT[:3], *LONGER[-3:]]


def prepare(source, **options):
    return checkpoints.prepare(source, **{"layout": "nxdi", "dtype": "f32", "max_model_len": 24, **options})


def edited(name, path, without=(), **fields):
    """Return a copy of a model with other fields in its text config."""
    config = json.loads((recorded.copy(name, path) / "config.json").read_text())
    text = config.get("text_config", config)
    text |= fields
    for field in without:
        del text[field]
    (path / "config.json").write_text(json.dumps(config))
    return path


def require_right(model, name, saved="logits"):
    np.testing.assert_allclose(cpu_logits(model, REQUESTS), recorded.logits(name, REQUESTS, saved), atol=1e-4)


@pytest.mark.parametrize("name", DEGREES)
def test_the_folder_and_the_source_give_transformers_logits(name):
    source = SAVES / name / "base"
    require_right(assemble(open_checkpoint(source)), name)
    require_right(open_model(prepare(source, tp=DEGREES[name]).path), name)
    require_right(open_model(prepare(source, tp=1, neuron_config={"fused_qkv": True}).path), name)


@pytest.mark.parametrize("name", ADAPTED)
def test_sequences_that_begin_alike_are_computed_in_one_pass(name):
    model, (_, prompt, _) = assemble(open_checkpoint(SAVES / name / "base")), LONGER[0]
    sequences = [(*prompt[:shared], *rest) for shared, rest in ((9, (1, 2)), (9, (1, 3, 4)), (9, (60,)), (2, (0, 0)))]
    tokens, rows = Tokens.merged([*sequences, tuple(prompt[:12]), (5,)])
    together = model.logits(model.states(tokens), range(recorded.VOCAB))
    for sequence in filter(None, rows):
        np.testing.assert_allclose(together[rows[sequence]], model.feed(sequence, model.new_cache()), atol=1e-4)


@pytest.mark.parametrize("name", ADAPTED)
def test_an_adapter_from_peft_is_merged(name):
    folder = prepare(SAVES / name / "base", adapter=SAVES / name / "adapter").path
    require_right(open_model(folder), name, "adapted")


def test_a_text_model_that_was_saved_under_its_nested_names(tmp_path):
    """AutoModelForCausalLM loads a published Qwen3.5 and saves it so."""

    def nested(tensors):
        return {key.replace("model.", "model.language_model.", 1): it for key, it in tensors.items()}

    edit_tensors(recorded.copy("qwen3_5_text", tmp_path) / "model.safetensors", nested)
    require_right(open_model(prepare(tmp_path).path), "qwen3_5_text")


@pytest.mark.parametrize("name", ADAPTED)
def test_int8_stays_close(name):
    folder, exact = prepare(SAVES / name / "base", quantize="int8", tp=4).path, recorded.logits(name, REQUESTS)
    assert 1e-4 < np.linalg.norm(cpu_logits(open_model(folder), REQUESTS) - exact) / np.linalg.norm(exact) < 0.1


@pytest.mark.parametrize("name", ADAPTED)
@pytest.mark.parametrize("quantize", [None, "fp8"])
def test_an_fp8_checkpoint_means_its_codes_times_their_scales(name, quantize, tmp_path):
    def coded(tensors):
        for key in [key for key in tensors if "language_model.layers" in key and tensors[key].ndim == 2]:
            tensors[key] = (tensors[key] * 64).astype(NUMPY["F8_E4M3"])
            tensors[f"{key}_scale"] = np.full(1, 1 / 64, np.float32)
        return tensors

    def decoded(tensors):
        codes = {key: it for key, it in coded(tensors).items() if not key.endswith("weight_scale")}
        return {key: it.astype(np.float32) / 64 if it.itemsize == 1 else it for key, it in codes.items()}

    small, plain = recorded.copy(name, tmp_path / "fp8"), recorded.copy(name, tmp_path / "plain")
    edit_tensors(small / "model.safetensors", coded)
    edit_json(small / "config.json", quantization_config={"quant_method": "fp8", "activation_scheme": "dynamic"})
    edit_tensors(plain / "model.safetensors", decoded)
    folder = prepare(small, quantize=quantize, neuron_config={"modules_to_not_convert": ["lm_head"]}).path
    ours, expected = (cpu_logits(it, SHORT[:3]) for it in (open_model(folder), assemble(open_checkpoint(plain))))
    np.testing.assert_allclose(ours, expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", ADAPTED)
def test_a_stopped_conversion_from_a_hub_resumes_to_the_same_bytes(name, tmp_path, monkeypatch):
    monkeypatch.setattr("neuron_loader.store.prepare.convert.JOURNAL_EVERY", 200)
    source, events = SAVES / name / "base", []

    def interrupt(event):
        if event.kind == "progress" and event.message == "Converting" and event.done > event.total * 0.7:
            raise KeyboardInterrupt

    with serving(source) as hub, using(SMALL):
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hub.url)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        with pytest.raises(KeyboardInterrupt):
            prepare(REPO, tp=4, quantize="int8", out=tmp_path / "out", progress=interrupt)
        resumed = prepare(REPO, tp=4, quantize="int8", out=tmp_path / "out", progress=events.append).path
    assert next(event.done for event in events if event.kind == "progress" and event.message == "Converting") > 0
    assert contents(resumed) == contents(prepare(source, tp=4, quantize="int8").path)
    assert verify(resumed, source).ok


@pytest.mark.parametrize(
    ("name", "spelling"),
    [
        ("gemma4", {"global_head_dim": 8, "num_global_key_value_heads": 1}),  # which counts only if keys are values
        ("gemma4_text", {"global_head_dim": 8, "num_global_key_value_heads": 1, "num_experts": None}),
    ],
)
def test_the_published_spelling_of_gemma_4_s_global_heads_means_the_same(name, spelling, tmp_path):
    require_right(assemble(open_checkpoint(edited(name, tmp_path, ["per_layer_config"], **spelling))), name)


@pytest.mark.parametrize(
    ("name", "without", "unused"),
    [
        ("gemma4", ["rope_parameters"], "model.language_model.layers.3.self_attn.k_proj.weight"),
        ("qwen3_5", [], "mtp.fc.weight"),
        ("qwen3_5_text", ["layer_types"], "mtp.norm.weight"),
    ],
)
def test_usual_fields_may_be_absent_and_unused_tensors_present(name, without, unused, tmp_path):
    source = edited(name, tmp_path, without, full_attention_interval=2)
    edit_tensors(source / "model.safetensors", lambda tensors: tensors | {unused: np.ones((8, 16), np.float32)})
    require_right(open_model(prepare(source).path), name)


@pytest.mark.parametrize("name", ADAPTED)
def test_a_folder_shows_vllm_a_llama_and_us_the_model(name, tmp_path):
    source = recorded.copy(name, tmp_path / "source")
    folder = prepare(source, out=tmp_path / "out").path
    shown = json.loads((folder / "config.json").read_text())
    assert (shown["model_type"], shown["vocab_size"]) == ("llama", recorded.VOCAB)
    assert not {"layer_types", "sliding_window", "rope_scaling", "vision_config"} & shown.keys()
    assert UNTRIED in plan(folder).warnings
    assert f"{name}_text" in json.dumps(neuron_loader.info(folder).to_json())
    (source / "config.json").touch()
    assert prepare(source, out=folder).cached


@pytest.mark.slow
def test_transformers_4_does_not_take_a_folder_s_tokenizer_for_mistral_s(tmp_path):
    from tokenizers import Tokenizer, models
    from transformers import AutoTokenizer

    folder = prepare(SAVES / "qwen3_5" / "base", out=tmp_path / "out").path
    vocabulary = {str(number): number for number in range(100_001)}  # it suspects only one so large
    Tokenizer(models.WordLevel(vocabulary, "0")).save(str(folder / "tokenizer.json"))
    assert not hasattr(AutoTokenizer.from_pretrained(folder), "fix_mistral_regex")


def kv_bytes(name, folder, length):
    return plan(shelf.build(name, folder), layout="nxdi", tp=2, max_num_seqs=3, max_model_len=length).kv_bytes


def test_plan_knows_that_a_windowed_layer_caches_its_window_and_a_borrower_nothing(tmp_path):
    local, others = 12 * (512 + 128) * 256, 3 * (8192 + 128) * 512
    assert kv_bytes("google/gemma-4-E2B-it", tmp_path, 8192) == 3 * 2 * (local + others) * 2


def test_plan_knows_that_a_recurrent_state_does_not_grow(tmp_path):
    recurrent, others = 24 * (16 * 128 * 128 * 4 + 3 * 4096 * 2), 8 * 2 * 2 * (8192 + 128) * 256 * 2
    assert kv_bytes("Qwen/Qwen3.5-9B", tmp_path, 8192) == 3 * (recurrent + others)


@pytest.mark.parametrize(
    ("name", "fields", "options", "named"),
    [
        ("gemma4", {"enable_moe_block": True}, {}, "enable_moe_block"),
        ("gemma4", {"use_bidirectional_attention": "all"}, {}, "use_bidirectional_attention"),
        ("gemma4", {"attention_bias": True}, {}, "attention_bias"),
        ("gemma4", {}, {"neuron_config": {"layer_boundary_markers": True}}, "share more than the residual stream"),
        ("gemma4", {}, {"layout": "optimum"}, "not gemma4_text"),
        ("qwen3_5", {"attn_output_gate": False}, {}, "attn_output_gate"),
        ("qwen3_5", {"output_gate_type": "sigmoid"}, {}, "output_gate_type"),
        ("qwen3_5", {}, {"max_num_seqs": 4, "neuron_config": {"ctx_batch_size": 2}}, "ctx_batch_size"),
        ("qwen3_5", {}, {"neuron_config": {"is_prefix_caching": True}}, "--no-enable-prefix-caching"),
        ("qwen3_5_text", {"model_type": "qwen3_5_moe_text"}, {}, "qwen3_5_moe_text"),
    ],
)
def test_refusals(name, fields, options, named, tmp_path):
    with pytest.raises(UnsupportedError, match=named):
        prepare(edited(name, tmp_path, **fields), **options)


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("gemma4", {"num_kv_shared_layers": 4}),
        ("gemma4", {"num_kv_shared_layers": -1}),
        ("gemma4", {"vocab_size_per_layer_input": 60}),
        ("gemma4", {"per_layer_config": {"1": {"head_dim": 8}}}),
        ("gemma4", {"per_layer_config": {"1": {"sliding_window": 8}}}),
        ("qwen3_5", {"linear_num_key_heads": 4}),
        ("qwen3_5", {"linear_conv_kernel_dim": 1}),
        ("qwen3_5", {"layer_types": ["mamba"] * 3}),
    ],
)
def test_a_broken_config_is_named(name, fields, tmp_path):
    with pytest.raises(InputError, match=next(iter(fields))):
        prepare(edited(name, tmp_path, **fields))


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}


@pytest.mark.parametrize("name", ["Qwen/Qwen3-8B", "Qwen/Qwen3.5-9B"])
def test_m_rope_in_an_override_is_left_out(name, tmp_path):
    """Its cards give it for Qwen3-VL too, whose text model is a Qwen3. vLLM would then feed three positions a token."""
    overrides = {"rope_scaling": YARN | {"mrope_section": [24, 20, 20], "mrope_interleaved": True}}
    assert open_checkpoint(shelf.build(name, tmp_path), hf_overrides=overrides).config["rope_scaling"] == YARN


@pytest.mark.parametrize(
    ("name", "overrides", "named"),
    [
        ("gemma4", {"rope_scaling": YARN}, "hf_overrides would replace this model's proportional RoPE"),
        ("gemma4", {"rope_parameters": {"rope_theta": 9}}, "hf_overrides would replace this model's proportional"),
        ("qwen3_5", {"rope_scaling": {"factor": 4}}, "hf_overrides has a factor but no rope_type"),
        ("qwen3_5", {"rope_theta": "9"}, "hf_overrides: rope_theta .*\\sCorrect hf_overrides"),
        ("qwen3_5", {"max_model_len": 9}, "Give that value as"),
    ],
)
def test_a_harmful_or_broken_override_is_named(name, overrides, named):
    with pytest.raises(InputError, match=named):
        prepare(SAVES / name / "base", hf_overrides=overrides)
