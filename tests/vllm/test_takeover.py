"""`load_weights` with everything real up to the call that would reach the device."""

import json
import logging
from pathlib import Path
from types import SimpleNamespace

import pytest

import neuron_loader
from neuron_loader import InputError, MismatchError, ResourceError, UnsupportedError
from neuron_loader.vllm import takeover, translate
from tests.support import cases
from tests.vllm.fakes import nxdi_call, tnx, tnx_call

SHAPES = {"max_num_seqs": 4, "max_model_len": 32, "compile": "skip"}
SAMPLING = tnx.GenerationConfig(max_length=32, do_sample=True)


@pytest.fixture
def load_weights(monkeypatch, install):
    """Returns what ends up as the model: "stock", or the folder and settings that were to go to the device."""

    def load_folder(folder, settings, progress, **terms):
        return SimpleNamespace(path=folder.path, settings=settings, terms=terms)

    monkeypatch.setattr("neuron_loader.api.load.load_folder", load_folder)

    def call(model, arguments, commit=None):
        class Model:
            def __init__(self, config):
                self.model = None

            def load_weights(self, model_name_or_path, **_):
                self.model = "stock"

        is_tnx = "amp" in arguments
        install(vllm="0.6.2" if is_tnx else "0.10.1.1")
        takeover.install(Model, translate.tnx_options if is_tnx else translate.nxdi_options)
        instance = Model(SimpleNamespace(_commit_hash=commit))
        instance.load_weights(model_name_or_path=str(model), **arguments)
        return instance.model

    return call


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        (tnx_call(), {"for_vllm": "0.6.2"}),
        (tnx_call(fuse_qkv=False), {"for_vllm": "0.6.2", "neuron_config": {"fuse_qkv": False}}),
        (
            tnx_call(quant=tnx.QuantizationConfig("s8", "bf16"), weight_tiling=True),
            {"for_vllm": "0.6.2", "quantize": "s8"},
        ),
        (nxdi_call(), {"for_vllm": "0.10.1.1", "layout": "nxdi"}),
        (
            nxdi_call(quantized=True, quantization_type="per_channel_symmetric", quantized_checkpoints_path="x"),
            {"for_vllm": "0.10.1.1", "layout": "nxdi", "quantize": "s8"},
        ),
    ],
)
def test_ahead_of_time_is_what_vllm_asks_for(load_weights, tmp_path, arguments, options):
    source = cases.source_of("tnx/llama-vllm-0.6-s8-tp2", tmp_path / "source")
    prepared = neuron_loader.prepare(source, **SHAPES, **options)
    for model in (source, prepared.path):
        loaded = load_weights(model, arguments)
        assert (loaded.path, loaded.settings) == (prepared.path, prepared.settings)


def test_a_miss_is_prepared_and_logged(load_weights, checkpoint, caplog):
    with caplog.at_level(logging.INFO):
        loaded = load_weights(checkpoint, tnx_call())
    neuron_loader.verify(loaded.path, checkpoint)
    assert "neuron-loader: Converting" in caplog.text


def name_the_source(model, revision, **_):
    raise InputError(f"{model} at {revision}")


def test_the_commit_that_vllm_read_is_the_one_prepared(load_weights, monkeypatch):
    monkeypatch.setattr(takeover, "prepare", name_the_source)
    with pytest.raises(InputError, match="org/model at abc123"):
        load_weights("org/model", tnx_call(), commit="abc123")


def test_other_shapes_reuse_the_weights_and_inherit_nothing(load_weights, checkpoint):
    first_use = {"prompt_buckets": "8,32", "neuron_config": {"cast_logits_dtype": "bfloat16"}, "target": "trn2"}
    folder = neuron_loader.prepare(checkpoint, for_vllm="0.6.2", **SHAPES, **first_use).path
    arguments = tnx_call(sequences=2, on_device_generation=SAMPLING) | {"n_positions": [16, 32]}
    loaded = load_weights(folder, arguments)
    settings = loaded.settings
    assert loaded.path == folder
    assert (settings.max_num_seqs, settings.prompt_buckets, settings.token_buckets) == (2, (32,), (16, 32))
    assert settings.neuron_config["on_device_generation"] == {"max_length": 32, "do_sample": True}
    assert "cast_logits_dtype" not in settings.neuron_config
    assert settings.target is None


@pytest.mark.parametrize(
    ("stored", "arguments", "message"),
    [
        ({}, tnx_call(tp=1), "tp = 2, but tp = 1"),
        ({}, tnx_call(amp="f16"), '"bf16", but dtype = "f16"'),
        ({}, tnx_call(fuse_qkv=False), "fuse_qkv = true, but fuse_qkv = false"),
        ({}, nxdi_call(), '"tnx", but layout = "nxdi"'),
        ({"quantize": "s8", "neuron_config": {"weight_tiling": False}}, tnx_call(), "quant"),
    ],
)
def test_a_folder_that_disagrees_is_refused(load_weights, checkpoint, stored, arguments, message):
    folder = neuron_loader.prepare(checkpoint, for_vllm="0.6.2", **SHAPES, **stored).path
    with pytest.raises(MismatchError, match=message):
        load_weights(folder, arguments)


@pytest.mark.parametrize("prepared", [False, True])
def test_a_kv_cache_that_cannot_fit_is_refused_first(load_weights, checkpoint, private_cache, monkeypatch, prepared):
    model = neuron_loader.prepare(checkpoint, for_vllm="0.6.2", **SHAPES).path if prepared else checkpoint
    before = set(private_cache.rglob("*"))
    monkeypatch.setenv("NEURON_LOADER_OPTIONS", '{"instance": "inf2.xlarge"}')
    with pytest.raises(ResourceError, match=r"largest that fit: --max-num-seqs \d+"):
        load_weights(model, tnx_call(sequences=100_000, length=8192))
    assert set(private_cache.rglob("*")) == before


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (tnx_call(quant=tnx.QuantizationConfig("s8", "bf16", "direct_cast")), "direct_cast"),
        (tnx_call(on_device_generation={"top_k": 1}), "bare dict"),
        (tnx_call() | {"unroll": 2}, "unroll"),
        (nxdi_call(lora_serving_config=object()), "LoRA"),
        (nxdi_call(quantized=True), "per_tensor_symmetric"),
        (nxdi_call(mlp_kernel_enabled=True), "mlp_kernel_enabled"),
    ],
)
def test_what_we_do_not_support_goes_to_stock_with_one_line(load_weights, checkpoint, caplog, arguments, reason):
    assert load_weights(checkpoint, arguments) == "stock"
    (line,) = caplog.text.splitlines()
    assert reason in line


def test_an_unknown_family_goes_to_stock(load_weights, checkpoint):
    config = Path(checkpoint, "config.json")
    config.write_text(json.dumps(json.loads(config.read_text()) | {"model_type": "dbrx"}))
    assert load_weights(checkpoint, nxdi_call()) == "stock"


def test_a_prepared_folder_never_goes_to_stock(load_weights, checkpoint):
    folder = neuron_loader.prepare(checkpoint, for_vllm="0.6.2", **SHAPES).path
    with pytest.raises(UnsupportedError, match="unroll"):
        load_weights(folder, tnx_call() | {"unroll": 2})


def test_compiled_artifacts_are_followed_or_left_to_stock(load_weights, checkpoint, monkeypatch, tmp_path):
    folder = neuron_loader.prepare(checkpoint, for_vllm="0.10.1.1", layout="nxdi", **SHAPES).path
    monkeypatch.setenv("NEURON_COMPILED_ARTIFACTS", str(folder / "graphs" / "key"))
    assert load_weights("org/model", nxdi_call()).path == folder
    with pytest.raises(MismatchError, match="tp"):
        load_weights("org/model", nxdi_call(tp_degree=1))
    monkeypatch.setenv("NEURON_COMPILED_ARTIFACTS", str(tmp_path))
    assert load_weights("org/model", nxdi_call()) == "stock"


def test_our_options_go_on_top(load_weights, checkpoint, monkeypatch):
    extras = {"compile_memory": "2GiB", "compiler_flags": "-O1", "neuron_config": {"on_device_embedding": True}}
    monkeypatch.setenv("NEURON_LOADER_OPTIONS", json.dumps(extras))
    loaded = load_weights(checkpoint, tnx_call())
    assert (loaded.terms, loaded.settings.compiler_flags) == ({"compile_memory": "2GiB"}, "-O1")
    assert loaded.settings.neuron_config["on_device_embedding"]
    assert loaded.settings.neuron_config["fuse_qkv"]


@pytest.mark.parametrize(
    ("extras", "message"),
    [
        ("{", "not JSON"),
        ("[]", "not an object"),
        ('{"tp": 2}', "no option tp"),
        ('{"max_memory": "lots"}', "lots"),
        ('{"neuron_config": {"on_device_generation": {"top_k": 1}}}', "mistake tokens for logits"),
    ],
)
def test_bad_options_are_refused(load_weights, checkpoint, monkeypatch, extras, message):
    monkeypatch.setenv("NEURON_LOADER_OPTIONS", extras)
    with pytest.raises(InputError, match=message):
        load_weights(checkpoint, tnx_call())


@pytest.mark.parametrize("offline", [False, True])
def test_a_snapshot_that_vllm_put_for_a_hub_id_is_traced_back(load_weights, monkeypatch, tmp_path, offline):
    (snapshot := tmp_path / "models--org--model" / "snapshots" / ("a" * 40)).mkdir(parents=True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", offline)
    monkeypatch.setattr(takeover, "prepare", name_the_source)
    with pytest.raises(InputError) as named:
        load_weights(snapshot, tnx_call())
    assert str(named.value) == (f"org/model at {'a' * 40}" if offline else f"{snapshot} at None")
