"""The whole process stays inside its budget, on tensors that are each eight times that."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from benchmarks.make_checkpoint import SHAPES, make_checkpoint
from neuron_loader import ResourceError
from neuron_loader.stream import budget
from neuron_loader.units import MiB, parse_size
from tests.support.checkpoints import prepare, save

COMMAND = """
import atexit, sys
from neuron_loader.cli.main import main
from neuron_loader.host.memory import peak_rss
atexit.register(lambda: print("peak", peak_rss(), "torch" in sys.modules, file=sys.stderr))
main()
"""


@pytest.fixture(scope="module")
def one_layer_of_8b(tmp_path_factory):
    config = {**SHAPES["llama-3-8b"], "num_hidden_layers": 1}
    folder = make_checkpoint(tmp_path_factory.mktemp("8b"), config, sparse=True)
    yield folder
    shutil.rmtree(folder)


def run(*arguments):
    command = [sys.executable, "-c", COMMAND, *map(str, arguments), "--compile", "skip", "--for-vllm", "none", "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    peak, torch = done.stderr.split()[-2:]
    assert torch == "False"
    return json.loads(done.stdout), int(peak)


@pytest.mark.parametrize(
    "flags",
    [
        ["--layout", "tnx", "--tp", "2"],
        ["--layout", "tnx", "--tp", "2", "--dtype", "f16"],
        ["--layout", "tnx", "--tp", "32", "--quantize", "s8", "--neuron-config", '{"weight_tiling": true}'],
        ["--layout", "nxdi", "--tp", "2", "--quantize", "s8"],
    ],
)
@pytest.mark.parametrize("size", ["128MiB", "the least"])
def test_the_budget_holds(flags, size, one_layer_of_8b, tmp_path):
    if size == "the least":
        refusal, _ = run(one_layer_of_8b, *flags, "--max-memory", "8MiB")
        assert refusal["error"]["status"] == 3
        size = re.search(r"--max-memory (\w+)", refusal["error"]["remedy"])[1]
        assert parse_size(size) <= 96 * MiB
    result, peak = run(one_layer_of_8b, *flags, "--max-memory", size, "--out", tmp_path / "out")
    shutil.rmtree(result["path"])
    assert peak <= parse_size(size)


IMPORTS_AT_FIT = """
import atexit, sys
from neuron_loader.cli.main import main
from neuron_loader.stream import budget
def say(): print("ml_dtypes" in sys.modules, file=open(sys.argv[-1] + ".txt", "a"))
def available_memory(): say(); return 1 << 40
budget.available_memory = available_memory
atexit.register(say)
main()
"""


@pytest.mark.parametrize("layout", ["tnx", "nxdi"])
@pytest.mark.parametrize(
    ("flags", "rounded"),
    [([], False), (["--dtype", "f32"], False), (["--dtype", "f16"], True), (["--quantize", "s8"], True)],
)
def test_ml_dtypes_is_imported_only_for_rounding_and_before_the_budget_is_divided(layout, flags, rounded, tmp_path):
    options = ["--layout", layout, *flags, "--compile", "skip", "--for-vllm", "none", "--out", tmp_path / "out"]
    subprocess.run([sys.executable, "-c", IMPORTS_AT_FIT, save(tmp_path / "source"), *options], check=True)
    assert (tmp_path / "out.txt").read_text().split() == [str(rounded)] * 2


def test_too_little_memory_is_refused_with_the_figure_that_would_do(tmp_path, monkeypatch, private_cache):
    monkeypatch.setattr(budget, "available_memory", lambda: 40 * MiB)
    source = save(tmp_path)
    with pytest.raises(ResourceError, match=r"has 40 MiB available.\nFree or allow .* the least is (\d+MiB)") as caught:
        prepare(source)
    assert not list(private_cache.iterdir())
    assert not prepare(source, max_memory=re.search(r"the least is (\w+)", str(caught.value))[1]).cached
