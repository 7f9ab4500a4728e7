"""Which vLLM is installed, and what preparing makes of it."""

import sys

import pytest

import neuron_loader
from neuron_loader import InputError, UnsupportedError
from neuron_loader.host.vllm_eras import installed_vllm
from tests.doubles.vllm import write_metadata

NXDI = {"neuronx_distributed_inference": "0.8"}
BOTH = {"transformers_neuronx": "0.13", **NXDI}


@pytest.mark.parametrize(
    ("modules", "version", "number"),
    [
        ("0.4.2", "0.4.2+neuron214", "0.4.2+neuron214"),
        ("0.4.2", "0.1.dev1", "0.4.2"),
        ("0.6.2", "0.1.dev1", "0.6.2"),
        ("0.6.2", "0.6.3.dev4", "0.6.2"),
        ("0.7.2", "0.7.2", "0.7.2"),
        ("0.9.0", "0.9.1", "0.9.1"),
        ("0.9.0", "2.26.1+neuron221", "2.26.1+neuron221"),
        ("v0.6.x-neuron", "0.1.dev2830+g22c56ee.neuron216", "2.21"),
        ("v0.6.x-neuron", "dev", "2.21"),
        ("neuron-2.22", "0.7.2.dev0", "2.22"),
        ("neuron-2.24", "0.7.2.dev0", "2.24"),
        ("neuron-2.24", "2.24.0.0+neuron219", "2.24.0.0+neuron219"),
        ("no back end", "0.35.0", "0.35.0"),
        ("no back end", "0.1.dev1", "0.10.2"),
        ("vllm-neuron 0.4", "0.13.0", "0.13.0"),
        ("vllm-neuron 0.21", "0.1.dev1", "0.21"),
    ],
)
def test_the_modules_outrank_the_version(install, modules, version, number):
    install(modules, vllm=version)
    assert (installed_vllm().number, installed_vllm().version) == (number, version)
    assert "vllm" not in sys.modules


@pytest.mark.parametrize(
    ("modules", "version", "build"),
    [
        ("neuron-2.22", "0.7.2.dev0", "2.22, from 0.7.2"),
        ("neuron-2.24", "0.7.2.dev0", "2.24, from 0.7.2"),
        ("0.9.0", "0.9.0.dev0+neuron225", "2.25, from 0.9.0"),
    ],
)
def test_aws_s_images_install_it_under_another_name(install, tmp_path, modules, version, build):
    install(modules)
    write_metadata(tmp_path / "site", "vllm-neuronx", version)
    assert str(installed_vllm()) == f"vLLM {version} (AWS's build {build})"


def planned(checkpoint, **options):
    events = []
    settings = neuron_loader.prepare(checkpoint, compile="skip", progress=events.append, **options).settings
    return settings, [event.message for event in events if event.kind == "warning"]


@pytest.mark.parametrize(
    ("modules", "libraries", "framework", "layout"),
    [
        ("v0.6.x-neuron", BOTH, None, "tnx"),
        ("v0.6.x-neuron", NXDI, None, "nxdi"),
        ("v0.6.x-neuron", BOTH, "neuronx-distributed-inference", "nxdi"),
        ("neuron-2.22", BOTH, None, "nxdi"),
        ("neuron-2.22", {}, None, "nxdi"),
        ("neuron-2.24", BOTH, "transformers-neuronx", "tnx"),
        ("0.7.2", BOTH, None, "tnx"),
    ],
)
def test_preparing_takes_the_library_that_vllm_will(
    install, checkpoint, monkeypatch, modules, libraries, framework, layout
):
    install(modules, vllm="0.1.dev2830", **libraries)
    if framework:
        monkeypatch.setenv("VLLM_NEURON_FRAMEWORK", framework)
    settings, _ = planned(checkpoint)
    assert settings.layout == layout
    install()
    assert planned(checkpoint, for_vllm=settings.vllm, layout=layout)[0] == settings


@pytest.mark.parametrize(
    ("number", "error", "message"),
    [
        ("0.21.0", UnsupportedError, "use no NxD Inference"),
        ("0.1.dev2830", UnsupportedError, "2.21 to 2.26"),
        ("latest", InputError, "not a version"),
        ("0.7.2", InputError, "cannot load the nxdi layout"),
    ],
)
def test_nothing_is_prepared_for_a_vllm_that_would_not_load_it(checkpoint, number, error, message):
    with pytest.raises(error, match=message):
        planned(checkpoint, for_vllm=number, layout="nxdi")


def test_beside_a_vllm_neuron_that_needs_no_files(install, checkpoint):
    install("vllm-neuron 0.21", vllm="0.24.0")
    with pytest.raises(UnsupportedError, match="Nothing needs preparing"):
        planned(checkpoint)
    assert planned(checkpoint, for_vllm="0.13")[0].layout == "nxdi"

    install("vllm-neuron 0.21", vllm="0.21.0", **NXDI)
    settings, warnings = planned(checkpoint)
    assert settings.vllm is None
    assert any("will not load this folder" in warning for warning in warnings)
