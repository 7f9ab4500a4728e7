"""Converting leaves the page cache as it found it."""

import shutil

import pytest

from benchmarks.make_checkpoint import make_checkpoint
from benchmarks.measure import cached_bytes, evict
from tests.support.checkpoints import CONFIG, prepare

WIDE = {**CONFIG, "hidden_size": 1024, "intermediate_size": 4096, "vocab_size": 16_000}


@pytest.fixture
def source(tmp_path):
    folder = make_checkpoint(tmp_path / "source", WIDE)
    evict(folder)
    if not shutil.which("fincore") or cached_bytes(folder):
        pytest.skip("needs fincore, and a file system that is not in RAM")
    yield folder
    shutil.rmtree(tmp_path)


def size_of(folder):
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def test_a_source_that_was_not_cached_is_dropped_and_so_is_the_output(source, tmp_path):
    out = prepare(source, out=tmp_path / "out").path
    assert cached_bytes(source) < size_of(source) / 4
    assert cached_bytes(out) < size_of(source) / 100


def test_a_source_that_was_cached_stays_cached(source, tmp_path, monkeypatch):
    monkeypatch.delattr("os.RWF_NOWAIT", raising=False)  # as in conda's Python
    for path in source.glob("*.safetensors"):
        path.read_bytes()
    prepare(source, out=tmp_path / "out")
    assert cached_bytes(source) > size_of(source) * 3 / 4
