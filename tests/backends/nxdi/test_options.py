"""Kernels and 8 bits: what they mean, and what is refused. The conformance cases hold their bytes."""

import numpy as np
import pytest

from neuron_loader import InputError, MismatchError, UnsupportedError, plan, verify
from neuron_loader.backends import BACKENDS, open_model
from neuron_loader.dtypes import NUMPY
from neuron_loader.options.resolve import settings_for
from neuron_loader.store.formats.manifest import open_folder
from tests.support import cases, checkpoints
from tests.support.buffers import TINY, using
from tests.support.checkpoints import CONFIG, decode, save, weights

QKV = {"fused_qkv": True, "qkv_kernel_enabled": True}
KERNELS = QKV | {"mlp_kernel_enabled": True, "attn_block_tkg_nki_kernel_enabled": True}
FP8_KERNEL = KERNELS | {"quantized_mlp_kernel_enabled": True}
FP8 = NUMPY["F8_E4M3"]
DOWN = "layers.0.mlp.down_proj"


def prepare(source, quantize=None, for_library=None, tp=2, progress=None, **keywords):
    options = {"quantize": quantize, "for_library": for_library, "tp": tp, "progress": progress}
    return checkpoints.prepare(source, layout="nxdi", neuron_config=keywords, **options).path


def rank_file(folder, rank=0):
    return decode(folder / f"weights/tp{rank}_sharded_checkpoint.safetensors")


def logits(folder):
    model = open_model(folder)
    return model.feed([3, 1, 4, 1, 5, 9, 2, 6], model.new_cache())


@pytest.fixture
def source(tmp_path):
    return save(tmp_path / "source")


@pytest.mark.parametrize(
    ("keywords", "error"),
    [
        (KERNELS, 1e-5),
        ({"out_proj_kernel_enabled": True}, 1e-5),
        ({"cast_type": "as-declared"}, 1e-5),
        ({"quantized": True}, 0.02),
        ({"quantize": "f8e4m3fn"}, 0.1),
        (FP8_KERNEL | {"modules_to_not_convert": ["layers.0.mlp"]}, 0.1),
    ],
)
def test_the_model_is_the_same(source, keywords, error):
    plain = logits(prepare(source))
    assert np.abs(logits(prepare(source, **keywords)) - plain).max() < error * np.abs(plain).max()


def test_attention_is_kept_out_of_8_bits_for_its_kernels(source):
    events = []
    folder = prepare(source, progress=events.append, **FP8_KERNEL, modules_to_not_convert=["layers.0.self_attn"])
    assert open_folder(folder).manifest.storage["modules_to_not_convert"] == [f"layers.{n}.self_attn" for n in (0, 1)]
    assert not [name for name in rank_file(folder) if "self_attn" in name and name.endswith("scale")]
    assert any("attention of 1 layers stays in bf16" in event.message for event in events)


def test_per_tensor_leaves_an_excluded_module_as_it_is(source):
    stored = rank_file(prepare(source, tp=1, quantized=True, modules_to_not_convert=["down_proj"]))
    assert stored[f"{DOWN}.weight"].tobytes() == weights()[f"model.{DOWN}.weight"].tobytes()


def in_fp8(folder, codes, scales):
    tensors = weights() | {f"model.{DOWN}.weight": codes.view(FP8), f"model.{DOWN}.weight_scale": scales}
    return save(folder, tensors=tensors, quantization_config={"quant_method": "fp8"})


@pytest.mark.parametrize("geometry", [None, TINY])
@pytest.mark.parametrize("shape", [(32, 1), ()], ids=["by row", "by tensor"])
def test_only_rows_that_pass_240_are_halved(tmp_path, shape, geometry):
    random = np.random.default_rng(0)
    codes = random.integers(0, 0x78, (32, 48), np.uint8) | random.choice(np.uint8([0, 0x80]), (32, 48))
    codes[::4, 40] = [0x78, 0x79, 0x7A, 0x7B, 0xFC, 0xFD, 0x7E, 0xFE]  # 256 to 448, in the second rank's share
    scales = np.asarray(random.uniform(1e-4, 1e-3, shape), NUMPY["BF16"])
    events, source = [], in_fp8(tmp_path, codes, scales)
    with using(geometry):
        folder = prepare(source, "f8e4m3fn", progress=events.append)
    stored = np.hstack([rank_file(folder, rank)[f"{DOWN}.weight"] for rank in (0, 1)])
    factors = np.where(np.arange(32) % 4, 1, 2)[:, None]
    np.testing.assert_array_equal(rank_file(folder)[f"{DOWN}.scale"], scales.astype(np.float32) * factors)
    np.testing.assert_array_equal(stored.view(np.uint8)[factors[:, 0] == 1], codes[factors[:, 0] == 1])

    before, after = codes.view(FP8).astype(np.float32), stored.astype(np.float32)
    assert np.abs(after).max() <= 240
    assert (np.abs(after * factors - before) <= np.where(np.abs(before) < 2**-5, 2**-9, 0)).all()
    assert any(event.kind == "warning" and "above 240" in event.message for event in events)
    assert verify(folder, source).ok


def test_a_nan_among_stored_fp8_is_not_published(tmp_path):
    source = in_fp8(tmp_path, np.full((32, 48), 0x7F, np.uint8), np.ones((32, 1), np.float32))
    with pytest.raises(InputError, match=r"down_proj.weight holds a NaN"):
        prepare(source, "f8e4m3fn")


def test_int8_with_one_scale_passes_through(tmp_path):
    codes = np.random.default_rng(0).integers(-128, 100, (32, 48), np.int8)
    tensors = weights() | {f"model.{DOWN}.weight": codes, f"model.{DOWN}.scale": np.float32([0.001])}
    stored = rank_file(prepare(save(tmp_path, tensors=tensors), tp=1, quantized=True))
    np.testing.assert_array_equal(stored[f"{DOWN}.weight"], codes)
    np.testing.assert_array_equal(stored[f"{DOWN}.scale"], np.float32([0.001]))


@pytest.mark.parametrize(
    ("keyword", "matrix"),
    [("mlp_tkg_nki_kernel_enabled", DOWN), ("attn_tkg_nki_kernel_enabled", "layers.0.self_attn.o_proj.o_proj")],
)
def test_a_keyword_that_transposes_only_on_0_9(source, keyword, matrix):
    old, new = (prepare(source, for_library=release, **{keyword: True}) for release in ("0.8", "0.9.0"))
    assert old == prepare(source)
    np.testing.assert_array_equal(rank_file(new)[f"{matrix}.weight"], rank_file(old)[f"{matrix}.weight"].T)
    with pytest.raises(UnsupportedError, match=r"do not know those of 0\.10"):
        prepare(source, for_library="0.10", **{keyword: True})


def test_the_release_is_in_no_key_where_it_changes_nothing(source):
    results = [checkpoints.prepare(source, layout="nxdi", for_library=release) for release in (None, "0.10")]
    assert results[0].settings == results[1].settings


def test_a_folder_takes_another_kernel_only_for_the_same_bytes(source):
    folder = open_folder(prepare(source, **QKV))
    settings_for(folder, {"neuron_config": {"qkv_kernel_enabled": False, "qkv_nki_kernel_enabled": True}})
    for keywords in ({"qkv_kernel_enabled": False}, {"mlp_kernel_enabled": True}):
        with pytest.raises(MismatchError, match="_kernel_enabled"):
            settings_for(folder, {"neuron_config": keywords})


@pytest.mark.parametrize(
    ("fields", "keywords", "named"),
    [
        ({}, {"qkv_nki_kernel_enabled": True}, "needs fused_qkv"),
        ({}, {"attn_block_tkg_nki_kernel_enabled": True}, "needs a QKV kernel"),
        ({}, QKV | {"fused_rmsnorm_skip_gamma": True}, "fused_rmsnorm_skip_gamma"),
        ({"mlp_bias": True}, KERNELS, "mlp_bias"),
        ({"hidden_act": "relu"}, KERNELS, "relu"),
        ({}, {"quantized": True, "fused_qkv": True}, "no fused_qkv with .* per_tensor"),
        ({}, {"quantized": True, "quantization_dtype": "f8e4m3"}, "no FP8 with .* per_tensor"),
        ({}, {"quantized": True, "quantization_dtype": "f8e5m2"}, "f8e5m2"),
        ({}, {"quantized": True, "quantization_type": "blockwise_symmetric"}, "blockwise"),
        ({}, {"quantize": "f8e4m3fn", "quantization_dtype": "int8"}, "quantization_dtype = int8"),
        ({}, {"quantize": "s8", "mlp_kernel_enabled": True}, "takes no 8-bit"),
        ({}, {"quantized_mlp_kernel_enabled": True}, "needs mlp_kernel_enabled"),
        ({}, FP8_KERNEL | {"tp": 5}, "MLP of 48"),
        ({}, FP8_KERNEL | {"modules_to_not_convert": ["down_proj"]}, "layers.0.mlp"),
    ],
)
def test_refusals(tmp_path, fields, keywords, named):
    with pytest.raises(UnsupportedError, match=named):
        prepare(save(tmp_path, CONFIG, **fields), **keywords)


@pytest.mark.parametrize(("release", "sequences", "warns"), [("0.8", 15, True), ("0.8", 16, False), ("0.9", 1, False)])
def test_aws_s_least_batch_for_qwen3_moe_is_passed_on(tmp_path, monkeypatch, release, sequences, warns):
    monkeypatch.setattr(BACKENDS["nxdi"], "installed_release", lambda: release)
    forecast = plan(cases.source_of("nxdi/qwen3-moe-tp4", tmp_path), layout="nxdi", max_num_seqs=sequences)
    assert any("16 or more" in warning for warning in forecast.warnings) == warns
