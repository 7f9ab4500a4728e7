"""`--ray`, from the command line to a real two-node Ray cluster. The libraries and the compiler are doubles."""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

import neuron_loader
from neuron_loader.units import GiB, MiB
from tests.compiling.test_supervisor import wait_until
from tests.doubles import nxdi, tnx
from tests.reference.models import tiny_llama
from tests.support.ray_cluster import loopback_cluster

pytestmark = [pytest.mark.slow, pytest.mark.on_loopback]

ROOT = Path(__file__).parents[2]
SMALL, LARGE = 1 * GiB, 3 * GiB


def doubles(*first):
    sites = *first, nxdi.SITE, tnx.SITE, tnx.LIBRARY, ROOT
    return tnx.environment("keep") | {"PYTHONPATH": os.pathsep.join(map(str, sites))}


def add_node(cluster, name, memory, *first):
    """Its compiler logs to a file of its own, and does as the cluster's `behaviour` file says."""
    (calls := cluster.home / f"{name}.calls").touch()
    told = {"NEURON_DOUBLE_CALLS": str(calls), "NEURON_DOUBLE_COMPILER": f"@{cluster.home / 'behaviour'}"}
    cluster.start(name, memory, doubles(*first) | told)


def calls_on(cluster, name):
    return len((cluster.home / f"{name}.calls").read_text().splitlines())


def compilers_on(cluster):
    found = []
    for process in (each for name in cluster.nodes for each in cluster.processes(name)):
        with suppress(psutil.Error):
            found += [process] * (process.cmdline()[1:2] == [str(tnx.BIN / "neuronx-cc")])
    return found


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.fixture(scope="module")
def two_nodes():
    with loopback_cluster() as cluster:
        add_node(cluster, "small", SMALL)
        add_node(cluster, "large", LARGE)
        yield cluster


@pytest.fixture
def cluster(two_nodes):
    for name in ("behaviour", "small.calls", "large.calls"):
        (two_nodes.home / name).write_text("")
    return two_nodes


def prepared(path, layout="tnx"):
    source = tiny_llama(path / "source")
    return neuron_loader.prepare(source, out=path / "model", layout=layout, for_vllm="none", compile="skip").path


def start(*words):
    """A compiler that ran on this side would fail."""
    command = [sys.executable, "-m", "neuron_loader", *map(str, words), "--json"]
    variables = os.environ | doubles() | {"NEURON_DOUBLE_COMPILER": "fail"}
    return subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finish(command, status=0):
    """Its JSON, and what it said."""
    try:
        out, said = command.communicate(timeout=180)
    finally:
        command.kill()
    assert command.returncode == status, said
    return json.loads(out or "null"), " ".join(said.split())


def compile_held(cluster, folder, address, memory=SMALL, count=2):
    """A command whose graphs are being compiled, and stay so until `behaviour` changes."""
    (cluster.home / "behaviour").write_text("wait")
    command = start("compile", folder, "--ray", address, "--compile-memory", memory)
    wait_until(lambda: command.poll() is not None or sum(calls_on(cluster, name) for name in cluster.nodes) >= count)
    assert command.poll() is None, command.communicate()
    return command


def test_graphs_are_compiled_side_by_side_under_the_same_keys(cluster, tmp_path, private_cache):
    folder = prepared(tmp_path)
    command = compile_held(cluster, folder, cluster.address)
    assert (calls_on(cluster, "small"), calls_on(cluster, "large")) == (1, 1)
    (cluster.home / "behaviour").write_text("")
    result, _ = finish(command)
    assert [graph["cached"] for graph in result["graphs"]] == [False, False]

    other = prepared(tmp_path / "other")
    here, _ = finish(start("compile", other, "--cached-only"))
    assert Path(here["path"]).name == Path(result["path"]).name


def test_nxdis_job_goes_to_the_large_node_from_outside_and_without_the_weights(cluster, tmp_path):
    folder = prepared(tmp_path, "nxdi")
    result, _ = finish(start("compile", folder, "--ray", cluster.client_address))
    assert (calls_on(cluster, "small"), calls_on(cluster, "large")) == (0, 2)
    assert Path(result["path"], "model.pt").stat().st_size and not result["graphs"][0]["cached"]
    assert not list((cluster.home / "large").glob("neuron-loader-*"))
    finish(start("compile", prepared(tmp_path / "other", "nxdi"), "--cached-only"))


PREPARE = """
import os, sys, time, neuron_loader
from neuron_loader.stream.budget import Budget
source, address, calls = sys.argv[1:]
def await_a_compiler(event):
    while event.message == "Converting" and event.done and not os.path.getsize(calls):
        time.sleep(0.05)
options = {"layout": "nxdi", "for_vllm": "none", "max_memory": Budget(256 << 20)}
prepared = neuron_loader.prepare(source, ray=address, progress=await_a_compiler, **options)
print(prepared.peak_rss, prepared.graphs.graphs[0].cached)
"""


@pytest.mark.parametrize("address", ["address", "client_address"])
def test_the_cluster_compiles_while_this_host_converts_within_the_default_budget(cluster, tmp_path, address):
    arguments = tiny_llama(tmp_path / "source"), getattr(cluster, address), cluster.home / "large.calls"
    command = [sys.executable, "-c", PREPARE, *arguments]
    peak, cached = subprocess.check_output(command, env=os.environ | doubles(), text=True, timeout=300).split()[-2:]
    assert cached == "False" and int(peak) < 192 * MiB, "what is left of 256 MiB is for a large model's bands"


def test_a_compilers_error_and_its_log_come_back(cluster, tmp_path, private_cache):
    (cluster.home / "behaviour").write_text("fail")
    flags = "--layout", "tnx", "--for-vllm", "none", "--ray", cluster.address
    _, said = finish(start(tiny_llama(tmp_path / "source"), *flags), status=1)
    assert "On the Ray worker" in said and "XCG815" in said
    [log] = [log for log in private_cache.glob("logs/*") if str(log) in said]
    assert "Running the tensorizer" in log.read_text()


def test_a_job_that_outgrows_the_last_peak_gets_the_largest_node(cluster, tmp_path):
    words = "compile", prepared(tmp_path), "--ray", cluster.address
    finish(start(*words))
    (cluster.home / "behaviour").write_text("large")
    result, said = finish(start(*words, "--max-model-len", 64))
    assert "Asking Ray for 3 GiB" in said and not result["fallbacks"]


def test_a_job_is_held_to_the_memory_that_it_asked_for(cluster, tmp_path):
    (cluster.home / "behaviour").write_text("greedy")
    words = "compile", prepared(tmp_path), "--ray", cluster.address, "--no-fallback", "--compile-memory"
    assert "over its limit of 200" in finish(start(*words, "200MiB"), status=3)[1]
    assert "largest node has 3" in finish(start(*words, "4GiB"), status=3)[1]


@pytest.mark.parametrize(
    ("address", "sent"), [("address", signal.SIGINT), ("client_address", signal.SIGINT), ("address", signal.SIGKILL)]
)
def test_ending_the_command_ends_the_remote_compilers(cluster, tmp_path, address, sent):
    command = compile_held(cluster, prepared(tmp_path), getattr(cluster, address))
    compilers = compilers_on(cluster)
    assert len(compilers) == 2
    command.send_signal(sent)
    finish(command, status=130 if sent == signal.SIGINT else -sent)
    wait_until(lambda: all(map(has_ended, compilers)))
    assert sent == signal.SIGKILL or not list(cluster.home.glob("*/neuron-loader-*"))


def test_a_wrong_token_is_reported_and_not_shown(cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_AUTH_TOKEN", "not-the-token")
    result, said = finish(start("compile", prepared(tmp_path), "--ray", cluster.client_address), status=2)
    assert "token" in str(result).lower() and "not-the-token" not in said and "Traceback" not in said


def test_a_lost_nodes_job_is_run_again_once_a_node_has_room(cluster, tmp_path):
    command = compile_held(cluster, prepared(tmp_path), cluster.address, 2 * GiB, count=1)
    cluster.kill("large")
    assert any("waits for a Ray node with 2 GiB" in line for line in command.stderr)
    (cluster.home / "behaviour").write_text("")
    add_node(cluster, "replacement", LARGE)
    result, _ = finish(command)
    assert len(result["graphs"]) == calls_on(cluster, "replacement") == 2 and calls_on(cluster, "small") == 0


def test_a_worker_with_other_versions_is_refused_by_name(cluster, tmp_path):
    (package := tmp_path / "site/neuronxcc").mkdir(parents=True)
    (package / "__init__.py").write_text('__version__ = "2.99"\n')
    add_node(cluster, "odd", SMALL, package.parent)
    try:
        _, said = finish(start("compile", prepared(tmp_path), "--ray", cluster.address), status=4)
    finally:
        cluster.kill("odd")
    assert socket.gethostname() in said and "has neuronx-cc 2.99 (here 2.14" in said
    assert calls_on(cluster, "small") == 0


@pytest.mark.parametrize("address", ["local", "", "head", "http://head:8265", 6379])
def test_what_is_not_a_clusters_address_is_refused(tmp_path, address):
    with pytest.raises(neuron_loader.InputError, match="ray is "):
        neuron_loader.compile(tmp_path, ray=address)


def test_a_cluster_that_is_down_is_reported_at_once(cluster, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"ray://127.0.0.1:{closed.getsockname()[1]}"
        assert "cannot be reached" in finish(start("compile", prepared(tmp_path), "--ray", address), status=2)[1]
