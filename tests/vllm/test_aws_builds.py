"""AWS's fork of vLLM, and its vllm-neuron, over HTTP. Their sources are on no public index.

TEST_VLLM_SOURCES names a folder that has each tree under its name below. A tree runs in the environment of an
upstream release, which lends it its dependencies.
"""

import os
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.doubles import nxdi, tnx
from tests.doubles.vllm import SITE, platform_paths, write_metadata
from tests.vllm.model import MODEL
from tests.vllm.server import COMPILER, SHAPES

pytestmark = pytest.mark.real_library


class Build(NamedTuple):
    environment: str
    for_vllm: str
    installed_as: tuple[str, str]


BUILDS = {
    "v0.6.x-neuron": Build("0.6.6.post1", "2.21", ("vllm", "0.1.dev2830+g22c56ee.neuron216")),
    "neuron-2.22-vllm-v0.7.2": Build("0.10.1.1", "2.22", ("vllm-neuronx", "0.7.2.dev0")),
    "neuron-2.24-vllm-v0.7.2": Build("0.10.1.1", "2.24", ("vllm", "2.24.0.0+neuron219")),
    "vllm-neuron-0.2.0": Build("0.11.0", "0.11", ("vllm-neuron", "0.2.0")),
    "vllm-neuron-0.4.1": Build("0.13.0", "0.13", ("vllm-neuron", "0.4.1")),
    "vllm-neuron-0.5.0": Build("0.16.0", "0.16", ("vllm-neuron", "0.5.0")),
}
FORKS = [name for name, build in BUILDS.items() if build.installed_as[0] != "vllm-neuron"]


@pytest.fixture
def aws_vllm(real_vllm, tmp_path):
    """Makes a build that has the doubles of both libraries beside it."""

    def make(name):
        if not (tree := Path(os.environ.get("TEST_VLLM_SOURCES", ""), name)).is_dir():
            pytest.skip(f"TEST_VLLM_SOURCES has no {name}")
        write_metadata(tmp_path, *BUILDS[name].installed_as)
        beside = [SITE, tmp_path] if name in FORKS else platform_paths("vllm_neuron", tmp_path)
        return real_vllm(BUILDS[name].environment, tree, *beside, nxdi.SITE, tnx.LIBRARY, tnx.SITE, **COMPILER)

    return make


def stock_command(name, model):
    """As AWS's guides start it. Three ranks, since the oldest checks the heads before it runs any plugin."""
    if name in FORKS:
        entry = ["python", "-m", "vllm.entrypoints.openai.api_server", f"--model={model}", "--device=neuron"]
        return [*entry, "-tp", "3", *SHAPES]
    return ["vllm", "serve", model, "-tp", "3", *SHAPES, "--no-enable-prefix-caching"]


@pytest.mark.parametrize("name", BUILDS)
def test_the_launcher_and_the_plugin_find_what_was_prepared(name, aws_vllm, check_answers):
    vllm = aws_vllm(name)
    ahead = ["--tp", "3", "--layout", "nxdi", "--for-vllm", BUILDS[name].for_vllm, "--compile", "require"]
    folder = vllm.prepare(MODEL, *ahead)["path"]
    vllm.variables["NEURON_DOUBLE_COMPILER"] = "fail"

    with vllm.serve("neuron-prep", "serve", folder, "--cached-only"):
        check_answers()
    with vllm.serve(*stock_command(name, MODEL), VLLM_NEURON_FRAMEWORK="neuronx-distributed-inference") as server:
        check_answers()
    assert f"Loading {folder}" in server.log
    assert "Converting" not in server.log


@pytest.mark.parametrize("name", FORKS)
def test_a_fork_serves_from_transformers_neuronx_too(name, aws_vllm, check_answers):
    vllm = aws_vllm(name)
    with vllm.serve("neuron-prep", "serve", MODEL, "--layout", "tnx"):
        check_answers()
    assert vllm.prepare(MODEL, "--layout", "tnx", "--compile", "require", "--cached-only")["cached"]


def test_vllm_neuron_serves_our_folder_with_the_plugin_off(aws_vllm, check_answers):
    vllm = aws_vllm(name := "vllm-neuron-0.4.1")
    prepared = vllm.prepare(MODEL, "--tp", "3", "--compile", "require")
    stock = {"NEURON_LOADER_DISABLE": "1", "NEURON_COMPILED_ARTIFACTS": prepared["graphs"]["path"]}
    with vllm.serve(*stock_command(name, prepared["path"]), **stock) as server:
        check_answers(prepared["path"])
    assert "neuron-loader:" not in server.log
