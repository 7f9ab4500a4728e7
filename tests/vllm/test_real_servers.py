"""Real vLLM over HTTP, with doubles for the Neuron libraries. None of the doubles can do a stock load."""

import json
import os
import re
import signal

import pytest

from neuron_loader.settings import Settings
from neuron_loader.vllm.command import serve_command
from tests.doubles import nxdi, tnx
from tests.doubles.vllm import SITE, platform_paths
from tests.vllm.model import MODEL
from tests.vllm.server import KILLED_ARGUMENTS

SHAPES = ["--max-num-seqs", "4", "--max-model-len", "2048", "--swap-space", "0"]


def device_settings(server):
    return json.loads(re.search(r"Device settings: (.*)", server.log)[1])


@pytest.mark.parametrize("version", KILLED_ARGUMENTS)
def test_the_command_that_was_killed_serves(version, real_vllm, check_answers):
    vllm = real_vllm(version, SITE)
    with vllm.serve("neuron-prep", "serve", "--", f"--model={MODEL}", *KILLED_ARGUMENTS[version]) as server:
        check_answers()
        assert "Converting" in server.log
        assert "--max-model-len 2048 --max-num-seqs 4" in server.log
        server.send_signal(signal.SIGTERM)
        assert server.wait(60) == -signal.SIGTERM  # uvicorn shuts down, then dies of the signal
        assert "Shutting down" in server.log
    assert vllm.prepare(MODEL, "--tp", "2")["settings"] == device_settings(server)


def test_plain_vllm_serve_loads_through_the_plugin(real_vllm, check_answers):
    vllm = real_vllm("0.6.6.post1", SITE)
    with vllm.serve("vllm", "serve", MODEL, "-tp", "2", *SHAPES) as server:
        check_answers()
    assert "Converting" in server.log

    ahead_of_time = vllm.prepare(MODEL, "--tp", "2")
    assert ahead_of_time["cached"]
    assert ahead_of_time["settings"] == device_settings(server)
    assert ahead_of_time["settings"]["neuron_config"]["on_device_generation"]


@pytest.mark.parametrize("version", ["0.6.6.post1", "0.10.1.1"])
def test_the_printed_command_asks_for_what_was_prepared(version, real_vllm, check_answers):
    vllm = real_vllm(version, SITE)
    unusual = ["--max-num-seqs", "3", "--prompt-buckets", "64,2048", "--neuron-config", '{"fuse_qkv": false}']
    prepared = vllm.prepare(MODEL, "--tp", "2", *unusual, NEURON_ON_DEVICE_SAMPLING_DISABLED="1")
    with vllm.serve(*serve_command(prepared["path"], Settings.from_json(prepared["settings"]))) as server:
        check_answers()
    assert "Converting" not in server.log
    assert device_settings(server) == prepared["settings"]


def test_a_folder_that_disagrees_stops_the_server(real_vllm):
    vllm = real_vllm("0.6.6.post1", SITE)
    folder = vllm.prepare(MODEL, "--tp", "3")["path"]
    server = vllm.run("vllm", "serve", folder, "-tp", "2", *SHAPES)
    assert server.returncode != 0
    assert re.search(r"MismatchError: .*tp.*3.*2", server.log)


def test_in_tree_nxdi_with_us_and_then_without(real_vllm, check_answers):
    vllm = real_vllm("0.10.1.1", nxdi.SITE, tnx.SITE, PATH=f"{tnx.BIN}{os.pathsep}{os.environ['PATH']}")
    check_nxdi_with_and_without_plugin(vllm, check_answers, "3")  # without us it refuses to split 9 heads in two


def test_vllm_neuron_with_us_and_then_without(real_vllm, check_answers, source_of, tmp_path):
    paths = [source_of("vllm_neuron"), nxdi.SITE, tnx.SITE, *platform_paths("vllm_neuron", tmp_path)]
    vllm = real_vllm("0.11.0", *paths, PATH=f"{tnx.BIN}{os.pathsep}{os.environ['PATH']}")
    check_nxdi_with_and_without_plugin(vllm, check_answers, "2", "--no-enable-prefix-caching")


def check_nxdi_with_and_without_plugin(vllm, check_answers, tp, *stock_flags):
    prepared = vllm.prepare(MODEL, "--tp", tp, "--compile", "require")
    graphs = prepared["graphs"]["path"]
    calls = vllm.scratch / "compiler-calls"

    with vllm.serve("neuron-prep", "serve", MODEL, "--tp", tp, NEURON_DOUBLE_CALLS=str(calls)) as server:
        check_answers()
    assert f"Loading {prepared['path']}" in server.log
    assert os.listdir(os.path.dirname(graphs)) == [os.path.basename(graphs)]

    stock = {"NEURON_LOADER_DISABLE": "1", "NEURON_COMPILED_ARTIFACTS": graphs, "NEURON_DOUBLE_CALLS": str(calls)}
    with vllm.serve("vllm", "serve", prepared["path"], "-tp", tp, *SHAPES, *stock_flags, **stock) as server:
        check_answers(prepared["path"])
    assert "neuron-loader:" not in server.log
    assert not calls.exists()


@pytest.mark.parametrize("version", ["0.6.6.post1", "0.10.1.1"])
def test_the_whole_chain_through_real_tnx(version, real_vllm, check_answers, source_of):
    paths = source_of("transformers_neuronx"), tnx.SITE
    vllm = real_vllm(version, *paths, PATH=f"{tnx.BIN}{os.pathsep}{os.environ['PATH']}")
    if vllm.run("python", "-c", "import jax").returncode:
        pytest.skip(f"jax, which executes the graphs, is not installed beside vLLM {version}")
    shapes = ["--tp", "2", "--dtype", "f32", "--max-model-len", "64", "--max-num-seqs", "2"]
    prepared = vllm.prepare(MODEL, *shapes, "--compile", "require", NEURON_ON_DEVICE_SAMPLING_DISABLED="1")
    command = serve_command(prepared["path"], Settings.from_json(prepared["settings"]))
    with vllm.serve(*command, "--cached-only") as server:
        check_answers()
    assert "Converting" not in server.log


def test_the_load_format_feeds_a_current_release(real_vllm, check_answers, tmp_path):
    vllm = real_vllm("0.35.0", *platform_paths("plain_torch", tmp_path))
    flags = ["--load-format", "neuron_loader", "--dtype", "float32", "--enforce-eager", "--max-model-len", "128"]
    with vllm.serve("neuron-prep", "serve", MODEL, "--", *flags) as server:
        check_answers()
    assert "streaming the tensors" in server.log
