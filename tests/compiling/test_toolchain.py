"""The toolchain is found, or its absence explained, from what is on the import path."""

import sys

import pytest

import neuron_loader
from neuron_loader.backends import BACKENDS
from neuron_loader.compiling.toolchain import find_toolchain
from neuron_loader.errors import ToolchainError
from tests.doubles.tnx import BIN, SITE
from tests.host import trees
from tests.support.cases import source_of

NEEDS = BACKENDS["tnx"].requirements


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Leaves only the double on the path, and returns a function that adds a transformers-neuronx."""
    monkeypatch.setattr(sys, "path", [str(tmp_path), str(SITE)])
    monkeypatch.setattr("sysconfig.get_path", lambda name: str(tmp_path))
    monkeypatch.setenv("PATH", str(BIN))

    def install(source):
        (tmp_path / "transformers_neuronx").mkdir()
        (tmp_path / "transformers_neuronx/__init__.py").write_text(f"{source}\nraise SystemExit('imported')")

    return install


@pytest.mark.parametrize("version", ["0.10.0.360", "0.11.351", "0.12.x", "0.13.1315"])
def test_a_whole_toolchain_is_found_without_importing_it(install, version):
    install(f"__version__ = '{version}'")
    toolchain = find_toolchain(NEEDS)
    assert toolchain.versions["transformers-neuronx"] == version and toolchain.compiler == BIN / "neuronx-cc"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (None, "transformers-neuronx is not installed"),
        ("# WRONG PACKAGE", "transformers-neuronx is PyPI's empty placeholder"),
        ("__version__ = '0.9.474'", "works with 0.10 to 0.13"),
        ("__version__ = '0.14.0'", "works with those before 0.14"),
    ],
)
def test_a_missing_or_wrong_library_gives_the_install_command(install, source, cause):
    if source:
        install(source)
    with pytest.raises(ToolchainError, match=cause) as caught:
        find_toolchain(NEEDS)
    assert "pip install --extra-index-url https://pip.repos.neuron.amazonaws.com" in caught.value.remedy


def test_the_compilers_command_must_exist(install, monkeypatch, tmp_path):
    install("__version__ = '0.13.0'")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ToolchainError, match="not on PATH"):
        find_toolchain(NEEDS)


@pytest.mark.parametrize(
    ("layout", "versions", "cause"),
    [
        ("tnx", {"transformers-neuronx": "0.12.313", "torch-neuronx": "1.13.1.1.16.0"}, "takes torch 2.1"),
        ("tnx", {"transformers-neuronx": "0.9.474"}, "0.10 to 0.13"),
        ("nxdi", {"neuronx-distributed-inference": "0.4.7422"}, "before 0.5"),
    ],
)
def test_an_old_library_is_refused_before_converting(tmp_path, monkeypatch, private_cache, layout, versions, cause):
    for name, version in versions.items():
        trees.install(tmp_path / "site", name, version)
    monkeypatch.syspath_prepend(tmp_path / "site")
    source = source_of("tnx/llama-gqa-tp2", tmp_path / "source")
    with pytest.raises(ToolchainError, match=cause):
        neuron_loader.prepare(source, layout=layout)
    assert list(private_cache.iterdir()) == []
    assert neuron_loader.prepare(source, layout=layout, compile="skip").path.exists()
