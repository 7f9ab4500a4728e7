"""`info`: what it says of a folder, here and in S3, and the hash of a local source."""

import json
import os
import shutil
import time
from datetime import datetime
from pathlib import Path

from click.testing import CliRunner

import neuron_loader
from neuron_loader import info
from neuron_loader.checkpoint import open_checkpoint
from neuron_loader.cli.main import cli
from neuron_loader.store.prepare import contents
from tests.support import recorded
from tests.support.checkpoints import prepare, save, weights
from tests.support.computed import edit_json, factors, save_adapter
from tests.support.s3 import bytes_fetched, intercepted

FORMATS = Path(__file__).parents[1] / "formats"


def test_it_says_what_a_folder_came_from_and_what_serves_it(tmp_path):
    base = save(tmp_path / "base")
    adapter = save_adapter(tmp_path / "adapter", base, factors(weights()))
    folder = prepare(adapter, layout="nxdi", tp=2, quantize="s8", for_vllm="0.13").path
    found = info(folder)
    assert (found.adapter, found.base) == ((str(adapter), None), (str(base), None))
    assert found.written_by == f"neuron-loader {neuron_loader.__version__}"
    assert abs(datetime.strptime(found.created, "%Y-%m-%dT%H:%M:%S%z").timestamp() - time.time()) < 600
    assert found.stack.vllm == "0.13" and "2.28" in found.stack.sdks and "2.24" not in found.stack.sdks
    assert json.loads(CliRunner().invoke(cli, ["info", str(folder), "--json"]).stdout) == found.to_json()
    for shown in (CliRunner().invoke(cli, ["info", str(folder)]).stdout, found._repr_html_()):
        assert all(words in shown for words in (found.source_hash, "quantised to s8", "not compiled"))


def test_it_names_the_overrides_and_the_family_behind_a_llama_s_config(bucket):
    source, url = recorded.SAVES / "qwen3_5" / "base", f"{bucket}/out"
    prepare(source, out=url, layout="nxdi", hf_overrides={"text_config": {"rope_theta": 77}})
    found = info(url)
    assert (found.family, found.to_json()["hf_overrides"]) == ("qwen3_5_text", {"rope_theta": 77})
    assert found.summary()["overrides"] == '{"rope_theta": 77}'


def test_a_copy_was_made_when_its_original_was(tmp_path, bucket, monkeypatch):
    monkeypatch.setattr("neuron_loader.store.prepare.job.time", lambda: 86_400.5)
    source = save(tmp_path / "source")
    copy = shutil.copytree(prepare(source).path, tmp_path / "copy", copy_function=shutil.copyfile)
    prepare(source, out=f"{bucket}/out")
    assert info(copy).created == info(f"{bucket}/out").created == "1970-01-02T00:00:00Z"


def test_a_folder_of_an_earlier_release_with_its_graphs(tmp_path):
    [folder] = FORMATS.glob("stores/version-1/weights/tiny-tnx-*")
    found = info(shutil.copytree(folder, tmp_path / "old"))
    assert (found.source, found.adapter) == (("acme/tiny", "1" * 40), None)
    assert (found.written_by, found.source_hash) == ("neuron-loader 0.1.0", None)
    os.utime(tmp_path / "old/neuron_loader.json", (0, 86_400))
    assert info(tmp_path / "old").created == "1970-01-02T00:00:00Z"
    [graphs] = found.graphs
    assert (graphs.key, graphs.settings.max_model_len) == ("2d4a5406b898e2eaf1be", 16)
    assert "neuronx-cc 2.14.227.0" in str(graphs)


def test_in_s3_no_weights_are_read(tmp_path, bucket):
    source = save(tmp_path / "source")
    prepare(source, out=f"{bucket}/out")
    with intercepted() as seen:
        found = info(f"{bucket}/out")
    assert (found.path, bytes_fetched(seen)) == (f"{bucket}/out", {})
    assert not found.created.startswith("1970")
    assert found.source_hash == info(prepare(source)).source_hash


def test_the_hash_follows_the_contents_and_nothing_else(tmp_path):
    def hash_of(model, **options):
        return info(prepare(model, **options)).source_hash

    source = save(tmp_path / "source", shards=2)
    first = hash_of(source, tp=2)
    copy = shutil.copytree(source, tmp_path / "copy")
    assert first == hash_of(copy, tp=2) == hash_of(copy, layout="nxdi", tp=1)  # the first of these links its weights
    adapter = save_adapter(tmp_path / "adapter", source, factors(weights()))
    tuned = hash_of(adapter)
    assert tuned == hash_of(copy, adapter=shutil.copytree(adapter, tmp_path / "moved"))
    edit_json(adapter / "adapter_config.json", lora_alpha=7)
    other = save(tmp_path / "other", tensors=weights(salt="other"), shards=2)
    assert len({None, first, tuned, hash_of(adapter), hash_of(other)}) == 5


def test_blocks_may_be_hashed_in_any_order_and_again(tmp_path, monkeypatch):
    monkeypatch.setattr(contents, "_BLOCK", 1000)
    checkpoint = open_checkpoint(save(tmp_path / "source"))
    hasher, [file] = contents.ContentHash(checkpoint), checkpoint.sources
    for offset in (7700, 10, 7000):
        hasher.add(file, offset, 2500)
    assert hasher.finish() == contents.ContentHash(checkpoint).finish()
