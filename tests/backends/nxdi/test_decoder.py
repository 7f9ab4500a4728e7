"""The models of our own decoder, without the library: their folders and sources on the CPU model, and refusals."""

import json

import numpy as np
import pytest

from neuron_loader import InputError, UnsupportedError, plan
from neuron_loader.backends import BACKENDS, open_model
from neuron_loader.backends.nxdi.decoder.options import UNTRIED
from neuron_loader.checkpoint import open_checkpoint
from neuron_loader.options.resolve import resolve_for
from neuron_loader.options.stack import HostInfo
from neuron_loader.reference.checkpoint import assemble
from tests.reference.models import logits_of
from tests.support import checkpoints, decoders
from tests.support.computed import edit_tensors
from tests.support.decoders import LENGTH, YARN
from tests.vllm.fakes import with_config

pytestmark = pytest.mark.slow

TOKENS = [(37 * index + 5) % decoders.VOCAB for index in range(LENGTH)]


def prepare(source, **options):
    return checkpoints.prepare(source, **{"layout": "nxdi", "dtype": "f32", "max_model_len": LENGTH, **options})


def decoded(model):
    cache = model.new_cache()
    return np.vstack([model.feed(ids, cache) for ids in (TOKENS[:15], *([token] for token in TOKENS[15:]))])


@pytest.mark.parametrize("name", decoders.MODELS)
def test_the_folder_and_the_source_give_transformers_logits(tmp_path, name):
    tp, model = decoders.save(tmp_path, name)
    for ours in (open_model(prepare(tmp_path, tp=tp).path), assemble(open_checkpoint(tmp_path))):
        np.testing.assert_allclose(decoded(ours), logits_of(model, TOKENS), atol=1e-4)


def test_yarn_s_attn_factor_multiplies_its_usual_gain_as_in_vllm(tmp_path):
    gain = 0.8 * (1 + 0.1 * np.log(YARN["factor"]))
    _, model = decoders.save(tmp_path, "qwen2, yarn", rope_scaling=YARN | {"attention_factor": float(gain)})
    folder = prepare(with_config(tmp_path, rope_scaling=YARN | {"attn_factor": 0.8})).path
    np.testing.assert_allclose(decoded(open_model(folder)), logits_of(model, TOKENS), atol=1e-4)


@pytest.mark.parametrize("name", ["phi-4-mini", "ministral 3", "granite 4", "gemma 2, no caps"])
def test_transformers_4_reads_the_folder_s_config_and_a_second_patch_changes_nothing(tmp_path, name):
    decoders.save(tmp_path, name)
    folder = prepare(tmp_path).path
    config = json.loads((folder / "config.json").read_text())
    read = pytest.importorskip("transformers").AutoConfig.from_pretrained(folder)
    assert read.intermediate_size == open_checkpoint(tmp_path).architecture.mlp
    assert BACKENDS["nxdi"].library_config(config) == config


def test_the_user_is_told_that_the_graphs_are_untried_and_vllm_s_own_loader_is_kept_away(tmp_path):
    decoders.save(tmp_path, "qwen2, yarn")
    assert UNTRIED in plan(tmp_path, layout="nxdi").warnings
    assert UNTRIED in plan(prepare(tmp_path).path).warnings
    assert "yarn" in BACKENDS["nxdi"].vllm.stock_fault(open_checkpoint(tmp_path).config, "bf16")
    assert UNTRIED not in plan(with_config(tmp_path, rope_scaling=None), layout="nxdi").warnings


@pytest.mark.parametrize(("name", "dtype"), [("gemma 3", "bf16"), ("glm-4", "bf16"), ("granite", "f16")])
def test_an_f16_checkpoint_becomes_bf16_if_its_family_overflows_f16(tmp_path, name, dtype):
    decoders.save(tmp_path, name)
    edit_tensors(tmp_path / "model.safetensors", lambda old: {key: it.astype(np.float16) for key, it in old.items()})
    assert plan(tmp_path, layout="nxdi").settings.dtype == dtype


def test_f16_is_refused_for_a_family_that_overflows_it(tmp_path):
    decoders.save(tmp_path, "gemma 3")
    with pytest.raises(InputError, match="overflow"):
        prepare(tmp_path, dtype="f16")


def test_plan_knows_that_a_window_shortens_the_kv_cache(tmp_path):
    decoders.save(tmp_path, "gemma 3")
    tokens = 2 * (6 + 128) + (1000 + 128)  # two layers with a window and one without, each with spare positions
    assert plan(tmp_path, layout="nxdi", max_model_len=1000, max_num_seqs=1).kv_bytes == 2 * tokens * 16 * 2


@pytest.mark.parametrize(
    ("overrides", "fields"),
    [
        ({"rope_scaling": YARN | {"factor": 5.0}}, {"rope_scaling": YARN | {"factor": 5.0}}),
        ({"rope_scaling": None, "rope_theta": 20}, {"rope_scaling": None, "rope_theta": 20.0}),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 9}}, {"rope_scaling": None, "rope_theta": 9.0}),
    ],
)
def test_an_override_of_rope_gives_the_logits_of_a_config_that_has_it(tmp_path, overrides, fields):
    decoders.save(tmp_path / "source", "qwen2, yarn")
    _, model = decoders.save(tmp_path / "edited", "qwen2, yarn", **fields)
    folder = prepare(tmp_path / "source", hf_overrides=overrides).path
    np.testing.assert_allclose(decoded(open_model(folder)), logits_of(model, TOKENS), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "fields", "options", "named"),
    [
        ("phi-3.5", {}, {"max_model_len": LENGTH + 1}, f"max_model_len={LENGTH} or less"),
        ("phi-3.5", {"partial_rotary_factor": 0.5}, {}, "count of short_factor"),
        ("glm-4", {"partial_rotary_factor": 0.2}, {}, "rotary width"),
        ("granite", {"partial_rotary_factor": 0.5}, {}, "partial_rotary_factor"),
        ("granite", {"hidden_act": "relu"}, {}, "hidden_act"),
        ("granite", {}, {"neuron_config": {"is_prefix_caching": True}}, "--no-enable-prefix-caching"),
        ("granite", {}, {"neuron_config": {"mlp_kernel_enabled": True}}, "does not take mlp_kernel_enabled"),
        ("granite", {}, {"neuron_config": {"padding_side": "left"}}, "does not take padding_side"),
        ("granite 4", {"layer_types": ["attention", "mamba"]}, {}, "mamba"),
        ("granite 4", {"num_local_experts": 4}, {}, "num_local_experts"),
        ("granite 4", {"position_embedding_type": None}, {}, "position_embedding_type"),
        ("qwen2, yarn", {"rope_scaling": YARN | {"extrapolation_factor": 0.5}}, {}, "extrapolation_factor"),
        ("starcoder2", {}, {"tp": 5}, "cannot pad the biases"),
    ],
)
def test_refusals(tmp_path, name, fields, options, named):
    decoders.save(tmp_path, name)
    with pytest.raises(UnsupportedError, match=named):
        prepare(with_config(tmp_path, **fields), **options)


def test_another_library_s_own_class_is_preferred_unless_only_this_library_is_there(tmp_path):
    decoders.save(tmp_path, "smollm3")
    for installed, chosen in ((("nxdi", "optimum"), "optimum"), ((), "optimum"), (("nxdi",), "nxdi")):
        assert resolve_for(HostInfo(layouts=installed), open_checkpoint(tmp_path), {}).settings.layout == chosen


def test_it_is_neither_a_draft_nor_a_draft_s_target(tmp_path):
    decoders.save(ours := tmp_path / "ours", "qwen2, yarn")
    decoders.save(plain := tmp_path / "plain", "qwen2, yarn", rope_scaling=None)
    for model, draft in ((ours, plain), (plain, ours)):
        with pytest.raises(UnsupportedError, match=r"no draft|no class"):
            prepare(model, draft=draft)


@pytest.mark.parametrize(
    ("name", "fields", "named"),
    [
        ("qwen2, yarn", {"rope_scaling": YARN | {"beta_fast": "32"}}, "beta_fast"),
        ("gemma 2", {"attn_logit_softcapping": -1}, "attn_logit_softcapping"),
        ("ministral 3", {"rope_parameters": YARN}, "llama_4_scaling_beta"),
    ],
)
def test_a_broken_config_is_named(tmp_path, name, fields, named):
    decoders.save(tmp_path, name)
    with pytest.raises(InputError, match=named):
        prepare(with_config(tmp_path, **fields))
