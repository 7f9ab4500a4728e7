"""Starting from a folder in S3, over the double."""

import pytest

pytest.importorskip("boto3")

import neuron_loader
from neuron_loader.errors import NeuronLoaderError
from tests.backends.tnx.conftest import on_both
from tests.backends.tnx.oracle import prepare, write_source
from tests.backends.tnx.test_same_as_stock import ON_DEVICE
from tests.support.s3 import Prefix, intercepted, last_bit_flipped, with_body

pytestmark = pytest.mark.slow


def logits_and_notes(path, harm=False):
    """With `harm`, the first reply for each tensor has a wrong byte."""
    import torch

    events, harmed = [], set()

    def flip_once(operation, fields, send):
        reply, which = send(), (fields.get("Key"), fields.get("Range"))
        if harm and operation == "GetObject" and not which[1].startswith("bytes=0-") and which not in harmed:
            harmed.add(which)
            return with_body(reply, last_bit_flipped)
        return reply

    with intercepted(flip_once):
        model = neuron_loader.load(path, cached_only=True, progress=events.append)
    assert bool(harmed) == harm
    return model(torch.tensor([[3, 50, 7, 60]]), None).tolist(), [it.message for it in events if it.kind == "note"]


def compiled(path):
    return neuron_loader.compile(path).url


@on_both
@pytest.mark.parametrize("keywords", [{}, ON_DEVICE], ids=["host embedding", "device embedding"])
def test_a_new_host_starts_with_no_weights_on_its_disk(on_double, bucket, tmp_path, monkeypatch, keywords):
    source = on_double(write_source, tmp_path / "source")
    local, url = (prepare(source, out, neuron_config=keywords) for out in (tmp_path / "local", f"{bucket}/model"))
    assert on_double(compiled, url).startswith(f"{url}/graphs/")
    expected, _ = on_double(logits_and_notes, local, device="run")

    monkeypatch.setenv("NEURON_LOADER_CACHE", str(tmp_path / "new host"))
    logits, notes = on_double(logits_and_notes, url, True, device="run")
    assert logits == expected and not list((tmp_path / "new host").rglob("*.safetensors"))
    assert f"from {url} in" in notes[-2] and "set that rate" in notes[-2]
    assert "then fetching the graphs" in notes[-1] and "then loading" in notes[-1]


@on_both
def test_a_tensor_that_is_stored_damaged_is_refused(on_double, bucket, tmp_path):
    url = prepare(on_double(write_source, tmp_path / "source"), f"{bucket}/model")
    on_double(compiled, url)
    Prefix(url).flip("decoder_layer_1.safetensors")
    with pytest.raises(NeuronLoaderError, match=rf"{url}/decoder_layer_1.safetensors: \S+ does not match its checksum"):
        on_double(logits_and_notes, url)
