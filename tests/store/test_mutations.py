"""Whatever one of our own records has come to hold, the outcome is success or an error of ours."""

import json

import pytest
import tokenizers

import neuron_loader
from neuron_loader.compiling.misses import explain_miss
from neuron_loader.compiling.sets import newest_settings
from neuron_loader.options.resolve import settings_for
from neuron_loader.store.cache.entries import check_entry
from neuron_loader.store.formats import manifest
from tests.checkpoint.test_mutations import as_bytes, as_json, mutate_json, survive
from tests.support.cache import graph, graph_set, prepared
from tests.support.checkpoints import save


def resealed(raw, rng):
    """A manifest with a wrong field, and a checksum that matches."""
    body = json.loads(raw)
    del body["checksum"]
    field = rng.choice([*body, "settings", "settings", "files"])
    body[field] = mutate_json(body[field], rng)
    return json.dumps(body | {"checksum": manifest._checksum_of(body)}).encode()


@pytest.mark.parametrize("layout", ["tnx", "nxdi"])
def test_a_manifest(layout, tmp_path):
    source = save(tmp_path / "alpha")
    tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a")).save(str(source / "tokenizer.json"))
    path = prepared(tmp_path, layout=layout).path

    def use():
        neuron_loader.prune_cache("alpha", max_size=0, dry_run=True, progress=lambda event: None)
        settings_for(manifest.open_folder(path), {})
        neuron_loader.generate(path, "a", max_new_tokens=1)
        neuron_loader.verify(path, source)
        neuron_loader.info(path)

    assert len(survive(path / manifest.MANIFEST, resealed, use, 100)) == 2


@pytest.mark.parametrize("mutate", [as_bytes, as_json])
def test_an_entry_s_record(mutate, tmp_path):
    folder = manifest.open_folder(prepared(tmp_path))
    entry = graph_set(folder, graph("token"), facts={"settings": folder.manifest.settings.to_json()})

    def use():
        newest_settings(folder), explain_miss(entry.path.parent, "other", {"settings": {}}, {"tp": 2})
        json.dumps(neuron_loader.list_cache().to_json(), allow_nan=False)
        assert check_entry(entry.path).files == entry.files

    assert survive(entry.path / "entry.json", mutate, use, 150)["refused"]


@pytest.mark.parametrize("mutate", [as_bytes, as_json])
def test_a_store_s_record(mutate, directory, tmp_path):
    entry = graph_set(prepared(tmp_path), graph("token"))
    neuron_loader.push_cache(directory, "alpha", only="graphs")
    [record] = directory.glob("parcels/**/*.json")

    def use():
        neuron_loader.list_cache(store=directory)
        failed = neuron_loader.pull_cache(directory, force=True, progress=lambda event: None).failed
        assert check_entry(entry.path).files == entry.files
        if failed:
            raise neuron_loader.NeuronLoaderError("Not pulled.")

    assert survive(record, mutate, use, 100)["refused"]


@pytest.mark.parametrize("record", ["neuron_loader.json", "graphs/*/entry.json"])
def test_a_huge_record_is_not_read(record, tmp_path):
    folder = prepared(tmp_path)
    graph_set(folder, graph("token"))
    with next(folder.path.glob(record)).open("ab") as file:
        file.truncate(1 << 30)
    with pytest.raises(neuron_loader.NeuronLoaderError, match="past the limit"):
        neuron_loader.verify(folder)
