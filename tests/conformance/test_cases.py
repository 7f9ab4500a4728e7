"""Our bytes are those that the real libraries wrote."""

from dataclasses import replace
from math import prod

import pytest
from safetensors import safe_open

import neuron_loader
from tests.conformance.check import differences
from tests.conformance.checkpoint import write_checkpoint
from tests.support.buffers import TINY, TINY_AND_TIGHT, using
from tests.support.cases import NAMES, keywords_of, load_case


def as_the_library_read_it(case):
    """Leave out a tied model's own head where the library dropped it. We would use it, on purpose."""
    is_tied = case["config"].get("tie_word_embeddings") and "model.embed_tokens.weight" in case["tensors"]
    if case["layout"] == "tnx" or not is_tied:
        return case
    return case | {"tensors": {name: shape for name, shape in case["tensors"].items() if name != "lm_head.weight"}}


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_bytes_match_whatever_the_buffer_sizes(name, tmp_path, monkeypatch):
    monkeypatch.setattr("neuron_loader.store.prepare.job.time", lambda: 1.0)
    case, source = load_case(name), tmp_path / "source"
    write_checkpoint(as_the_library_read_it(case), source)
    tiny = [TINY, TINY_AND_TIGHT]
    if (size := max(map(prod, case["tensors"].values())) // 10) > 3000:
        # Work grows with the square of the number of cuts: the three largest cases would take minutes each.
        tiny = [replace(each, band=size, window=size, chunk=size) for each in tiny]
    manifests = set()
    for index, buffers in enumerate([None, *tiny]):
        with using(buffers):
            folder = neuron_loader.prepare(source, out=tmp_path / str(index), **keywords_of(case, source)).path
        assert differences(case, folder) == []
        manifests.add((folder / "neuron_loader.json").read_bytes())
    assert len(manifests) == 1
    assert neuron_loader.verify(folder, source).ok
    for file in folder.rglob("*.safetensors"):
        with safe_open(file, "numpy") as opened:
            assert opened.keys()
