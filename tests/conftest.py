import os

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    """No test sees the user's cache or Neuron settings, or another test's."""
    for name in [name for name in os.environ if name.startswith("NEURON_") and not name.startswith("NEURON_LOADER_")]:
        monkeypatch.delenv(name)
    cache = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("NEURON_LOADER_CACHE", str(cache))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    return cache
