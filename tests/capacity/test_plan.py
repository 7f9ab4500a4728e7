import json
import subprocess
import sys

import pytest

import neuron_loader
from benchmarks.make_checkpoint import SHAPES, make_checkpoint
from neuron_loader import InputError, ResourceError
from neuron_loader.checkpoint.local import LocalFile
from neuron_loader.host.instances import find_instance
from neuron_loader.units import GiB, KiB, MiB
from tests.support.cases import keywords_of, load_case, source_of


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """Llama-3-8B's headers over holes."""
    return make_checkpoint(tmp_path_factory.mktemp("8b"), SHAPES["llama-3-8b"], sparse=True)


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("8x7b"), SHAPES["mixtral-8x7b"], sparse=True)


@pytest.fixture(autouse=True)
def no_neuron_instance(monkeypatch, tmp_path):
    monkeypatch.setattr("neuron_loader.api.plan.find_instance", lambda name: find_instance(name, root=tmp_path))


def plan(model, **keywords):
    return neuron_loader.plan(model, **{"layout": "tnx", "for_vllm": "none", **keywords})


def test_llama_3_8b_on_the_smallest_instance(llama):
    forecast = plan(llama, tp=2, instance="inf2.xlarge", max_num_seqs=4)
    assert (forecast.fits, forecast.warnings, forecast.parameters) == (True, (), 8_030_261_248)
    assert forecast.kv_bytes == 64 * KiB * 4 * 2048
    assert forecast.weight_bytes == pytest.approx((14.96 * GiB - 1002 * MiB) / 2, rel=0.001)
    assert [(degree.tp, degree.verdict) for degree in forecast.degrees] == [(1, "tight"), (2, "fits")]
    convert, _, load = forecast.stages
    assert (convert.host_bytes, convert.stock_host_bytes) == (256 * MiB, 4 * 8_030_261_248)
    assert load.host_bytes < 1.5 * GiB < 5 * GiB < load.stock_host_bytes


def test_no_weight_is_read(llama, monkeypatch):
    sizes, stream = [], LocalFile.stream
    monkeypatch.setattr(
        LocalFile, "stream", lambda file, offset, size: sizes.append(size) or stream(file, offset, size)
    )
    plan(llama)
    assert 0 < sum(sizes) < MiB


@pytest.mark.parametrize("shape", ["max_num_seqs", "max_model_len"])
def test_the_largest_shapes_fit_and_one_step_more_is_tight(llama, shape):
    request = {"instance": "inf2.xlarge", "tp": 2, "max_num_seqs": 256, "max_model_len": 8192}
    refused = plan(llama, **request)
    assert (refused.fits, refused.kv_bytes, refused.smallest) == (False, 128 * GiB, None)
    largest = getattr(refused.largest, shape)
    assert f"--{shape.replace('_', '-')} {largest}" in refused.refusal
    assert plan(llama, **{**request, shape: largest}).warnings == ()
    [warning] = plan(llama, **{**request, shape: largest + (1 if shape == "max_num_seqs" else 128)}).warnings
    assert "tight" in warning


def test_what_does_not_fit_names_the_smallest_instance_that_would(mixtral):
    forecast = plan(mixtral, instance="inf2.xlarge")
    assert (forecast.fits, forecast.smallest.instance, forecast.smallest.tp) == (False, "inf2.24xlarge", 8)
    assert [(degree.tp, degree.verdict) for degree in forecast.degrees] == [(1, "too large"), (2, "too large")]


def test_instance_and_degree_are_chosen_when_not_given(llama, mixtral):
    assert [(it.instance, it.instance_source, it.settings.tp) for it in (plan(llama), plan(mixtral))] == [
        ("inf2.xlarge", "chosen", 2),
        ("inf2.24xlarge", "chosen", 8),
    ]
    assert plan(llama, tp=32).instance == "trn1.32xlarge"
    assert not plan(mixtral, tp=2).fits


def test_a_detected_instance_is_used_and_its_disk_checked(llama, monkeypatch):
    monkeypatch.setattr("neuron_loader.api.plan.find_instance", lambda name: find_instance("trn1.2xlarge"))
    monkeypatch.setattr("neuron_loader.api.plan.free_disk", lambda path: GiB)
    forecast = plan(llama)
    assert (forecast.instance, forecast.instance_source) == ("trn1.2xlarge", "detected")
    assert "only 1 GiB free" in forecast.warnings[0]


def test_degrees_that_the_runtime_or_the_layout_rejects(llama, mixtral):
    assert not plan(llama, tp=4, instance="trn1.32xlarge").fits
    assert not plan(llama, tp=4, instance="inf2.xlarge").fits
    undocumented = plan(llama, tp=6, instance="inf2.24xlarge")
    assert undocumented.fits and "does not document" in undocumented.warnings[0]
    twelve = plan(mixtral, layout="nxdi", instance="inf2.24xlarge").degrees[-1]
    assert (twelve.tp, twelve.verdict) == (12, "invalid") and "vocabulary" in twelve.reason
    with pytest.raises(InputError, match="vocabulary"):
        plan(mixtral, layout="nxdi", tp=12)


def test_one_nodes_share_of_a_larger_degree(llama):
    assert plan(llama, layout="nxdi", tp=64, ranks="32-63", instance="trn1.32xlarge").fits


def test_copied_kv_heads_are_counted(llama):
    at_8, at_32 = (plan(llama, tp=tp).kv_bytes for tp in (8, 32))
    assert at_8 == at_32 == 16 * KiB * 2048


@pytest.mark.parametrize(
    "name",
    [
        *(f"tnx/{name}" for name in ("llama-s8-tp2", "mistral-tp2", "mixtral-tp2", "opt-tp2", "bloom-6h-tp4-pad")),
        *(f"nxdi/{name}" for name in ("llama-int8-tp2", "mistral-tp2", "mixtral-tp2", "qwen2-tp2-tied")),
        *("tnx/gpt2-unprefixed-tp2", "nxdi/qwen3-tp2-tied", "nxdi/qwen3-moe-tp4"),
    ],
)
def test_every_family_is_forecast_as_it_is_then_written(name, tmp_path):
    source, keywords = source_of(name, tmp_path / "source"), keywords_of(load_case(name))
    folder = neuron_loader.prepare(source, **keywords)
    del keywords["compile"]
    forecast = neuron_loader.plan(source, **keywords)
    files = [file.read_bytes() for file in folder.path.rglob("*.safetensors")]
    assert forecast.disk_bytes == sum(len(data) - 8 - int.from_bytes(data[:8], "little") for data in files)
    assert forecast.fits and forecast.settings == folder.settings


def test_prepare_makes_the_same_checks_before_writing(llama, private_cache):
    request = {"instance": "inf2.xlarge", "layout": "tnx", "for_vllm": "none"}
    with pytest.raises(ResourceError, match="max_num_seqs=12 max_model_len=8192"):
        neuron_loader.prepare(llama, max_num_seqs=256, max_model_len=8192, **request)
    with pytest.raises(InputError, match="needs 8 NeuronCores"):
        neuron_loader.prepare(llama, tp=8, **request)
    assert list(private_cache.iterdir()) == []


def test_json_and_html(tmp_path):
    forecast = plan(source_of("tnx/mistral-tp2", tmp_path / "<b>"))
    assert json.loads(json.dumps(forecast.to_json())) == forecast.to_json()
    html = forecast._repr_html_()
    assert html.startswith("<table>") and "&lt;b&gt;" in html and "(estimate)" in html


def test_the_command(llama):
    command = [sys.executable, "-m", "neuron_loader", "plan", llama, "--instance", "inf2.xlarge", "--layout", "tnx"]
    table = subprocess.run(command, capture_output=True, text=True)
    assert table.returncode == 0 and "[####" in table.stdout and "It fits inf2.xlarge at --tp 2." in table.stdout
    refused = subprocess.run([*command, "--json", "--max-num-seqs", "100"], capture_output=True, text=True)
    answer = json.loads(refused.stdout)
    assert (refused.returncode, answer["fits"], answer["smallest"]["instance"]) == (3, False, "inf2.24xlarge")
