"""`plan`'s times follow the order of a start, and the network's rate for a folder in S3."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from benchmarks.make_checkpoint import SHAPES, make_checkpoint
from neuron_loader import plan
from neuron_loader.backends.backend import Weights
from neuron_loader.capacity.estimates import estimate_stages
from neuron_loader.capacity.subjects import Cut
from neuron_loader.families.config import Architecture, normalise
from neuron_loader.host.instances import find_instance
from neuron_loader.options.settings import Settings
from neuron_loader.units import GiB, MiB


def test_converting_is_hidden_behind_the_compiler(tmp_path):
    forecast = plan(make_checkpoint(tmp_path, SHAPES["llama-3-8b"], sparse=True), instance="inf2.xlarge", layout="nxdi")
    assert [(it.least_seconds // 60, it.most_seconds // 60) for it in forecast.stages] == [(3, 4), (3, 15), (1, 2)]
    assert "A first start takes 5 min to 17 min (convert and compile together, then load)" in str(forecast)


@pytest.mark.parametrize(
    ("name", "layout", "seconds"),
    [("/folder", "tnx", (8, 66)), ("s3://b/folder", "tnx", (80, 80)), ("s3://b/folder", "nxdi", (80, 80))],
)
def test_a_folder_in_s3_loads_at_the_networks_rate(name, layout, seconds):
    model = Architecture.of(normalise(SHAPES["llama-3-8b"], "config.json"))
    folder = SimpleNamespace(name=name, architecture=model, parameters=1, source_bytes=0, download_bytes=0)
    instance = replace(find_instance("inf2.8xlarge"), disk_rate=GiB, network_rate=GiB / 10)
    cut = Cut(Weights(4 * GiB, 8 * GiB, MiB), Settings(layout, 2, "bf16"))
    load = estimate_stages(folder, cut, instance, MiB)[-1]
    assert (load.least_seconds, load.most_seconds) == seconds
