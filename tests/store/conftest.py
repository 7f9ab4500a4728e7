import pytest


@pytest.fixture
def directory(tmp_path):
    return tmp_path / "store"


@pytest.fixture(params=["directory", "bucket"])
def store(request):
    return f"{request.getfixturevalue(request.param)}/some prefix/"


@pytest.fixture
def other_machine(tmp_path, monkeypatch):
    return lambda: monkeypatch.setenv("NEURON_LOADER_CACHE", str(tmp_path / "other/cache"))
