"""A prepared folder that is used where it lies: under a prefix in S3, or in a store of either kind."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

pytest.importorskip("boto3")

from botocore.exceptions import ClientError, ConnectionClosedError

import neuron_loader
from benchmarks.measure import cached_bytes
from neuron_loader import InputError, NeuronLoaderError, ResourceError, VerificationError
from neuron_loader.io import prefetch, remote
from neuron_loader.io.prefetch import Extent, Pace, prefetched
from neuron_loader.io.source import ByteSource
from neuron_loader.store.remote import mirror
from neuron_loader.store.remote.graphs import send_sets
from neuron_loader.store.remote.mirror import fetch_set, fetch_weights, open_anywhere
from neuron_loader.units import MiB
from neuron_loader.vllm.takeover import local_model
from tests.reference.models import tiny_llama
from tests.support.cache import flip, graph
from tests.support.checkpoints import prepare, save, weights
from tests.support.s3 import (
    WRITES,
    Killed,
    Prefix,
    bytes_fetched,
    intercepted,
    killed_before,
    last_bit_flipped,
    with_body,
)

pytestmark = pytest.mark.slow

RANK = "weights/tp{}_sharded_checkpoint.safetensors".format


@pytest.fixture
def source(tmp_path):
    return save(tmp_path / "source")


@pytest.fixture
def in_s3(bucket, source):
    return Prefix(prepare(source, out=f"{bucket}/model", tp=2, layout="nxdi").path)


@pytest.fixture(params=["prefix", "bucket", "directory"])
def keep(request, other_machine):
    """Prepares a model into S3 or pushes it to a store, moves to another machine, and gives the folder's address."""

    def keep(source, **options):
        if request.param == "prefix":
            url = prepare(source, out=f"{request.getfixturevalue('bucket')}/model", **options).path
        else:
            store = f"{request.getfixturevalue(request.param)}/store"
            prepare(source, **options)
            url = f"{store}/{neuron_loader.push_cache(store).copied[0]}"
        other_machine()
        return url

    return keep


def test_verify_and_plan_keep_no_weights(keep, source, tmp_path):
    url = keep(source, tp=2)
    verified = neuron_loader.verify(url, source)
    assert (verified.ok, verified.path, verified.files) == (True, url, 5)
    with pytest.raises(VerificationError, match="was not made from"):
        neuron_loader.verify(url, save(tmp_path / "other model", tensors=weights(salt="other")))
    forecast, local = (neuron_loader.plan(it) for it in (url, prepare(source, out=tmp_path / "local", tp=2)))
    assert (forecast.model, forecast.weight_bytes, forecast.sets) == (url, local.weight_bytes, ())
    assert not list((tmp_path / "other").rglob("*.safetensors"))


def test_generate_gives_what_a_local_folder_does(keep, tmp_path):
    source = tiny_llama(tmp_path / "source")
    (source / "tokenizer.json").write_text(json.dumps(WORDS))
    url, local = keep(source, tp=2), prepare(source, out=tmp_path / "local", tp=2)
    ours, expected = (neuron_loader.generate(it, "a b", max_new_tokens=3) for it in (url, local))
    assert ours == expected and ours.token_ids


WORDS = {
    "model": {"type": "WordLevel", "vocab": {"a": 0, "b": 1}, "unk_token": "a"},
    "pre_tokenizer": {"type": "Whitespace"},
}


def test_a_set_that_is_compiled_in_a_mirror_reaches_other_machines(keep, source, tmp_path):
    url = keep(source, tp=2)
    folder = open_anywhere(url, None)
    entry = graph("set", root=folder.path / "graphs", facts={"settings": folder.manifest.settings.to_json()})
    expected = (entry.path / "graph.bin").read_bytes()
    send_sets(folder, None)
    with intercepted() as seen:
        send_sets(folder, None)
    assert not WRITES & {operation for operation, _ in seen}

    shutil.rmtree(tmp_path / "other")
    assert [each.path for each in neuron_loader.plan(url).sets] == [f"{url}/graphs/{entry.path.name}"]
    assert not entry.path.exists(), "planning fetches no graph"
    again = open_anywhere(url, None)
    assert again.path == folder.path and os.listdir(entry.path) == ["entry.json"]
    fetch_set(again, entry.path.name, None)
    assert (entry.path / "graph.bin").read_bytes() == expected


def test_a_damaged_set_is_named_passed_over_and_mended(in_s3, other_machine):
    folder = open_anywhere(in_s3.url, None)
    key = graph("set", root=folder.path / "graphs").path.name
    send_sets(folder, None)
    in_s3.flip(f"graphs/{key}/graph.bin")
    with pytest.raises(VerificationError, match=f"graphs/{key}/graph.bin: does not match"):
        neuron_loader.verify(in_s3.url)
    other_machine()
    events = []
    assert not (open_anywhere(in_s3.url, events.append).path / "graphs" / key).exists()
    assert any("Passing over set" in event.message for event in events)
    send_sets(folder, None)
    assert neuron_loader.verify(in_s3.url).ok


def test_a_mirror_refuses_a_folder_that_was_forced_over_its_own(in_s3, tmp_path):
    folder = open_anywhere(in_s3.url, None)
    graph("set", root=folder.path / "graphs")
    send_sets(folder, None)
    prepare(save(tmp_path / "tuned", tensors=weights(salt="tuned")), out=in_s3.url, force=True, layout="nxdi")
    assert not any(name.startswith("graphs/") for name in in_s3.names()) and neuron_loader.verify(in_s3.url).ok
    with pytest.raises(NeuronLoaderError, match="has been replaced since"):
        fetch_weights(open_anywhere(folder.path, None), [RANK(0)], None)
    with pytest.raises(NeuronLoaderError, match="has been replaced since"):
        neuron_loader.verify(folder.path)


def test_verify_reads_the_mirror_s_files_which_a_load_would_take(in_s3):
    fetch_weights(folder := open_anywhere(in_s3.url, None), [RANK(1)], None)
    assert neuron_loader.verify(folder.path).ok
    flip(folder.path / RANK(1))
    for name in (folder.path, in_s3.url):
        with pytest.raises(VerificationError, match=rf"{folder.path / RANK(1)}: tensor(?s:.*)Only this host's mirror"):
            neuron_loader.verify(name)


@pytest.mark.parametrize("nth", range(3))
def test_two_hosts_that_send_one_set_with_other_bytes_leave_it_whole(in_s3, other_machine, nth):
    def fill(out):
        for name in ("model.pt", "weights.json"):
            (out / name).write_bytes(os.urandom(100))

    first = open_anywhere(in_s3.url, None)
    other_machine()
    second = open_anywhere(in_s3.url, None)
    for folder in (first, second):
        graph("set", root=folder.path / "graphs", fill=fill)
    with pytest.raises(Killed), killed_before("PutObject", count=nth + 1):
        send_sets(first, None)
    send_sets(second, None), send_sets(first, None)
    assert neuron_loader.verify(in_s3.url).ok and len([it for it in in_s3.names() if it.startswith("graphs/")]) == 3


def test_folders_under_any_prefix_are_listed_and_never_pruned(bucket, source):
    urls = {prepare(source, out=f"{bucket}/models/{name}").path for name in ("v1", "deeper/v2")}
    prepare(source)
    pushed = neuron_loader.push_cache(f"{bucket}/models").copied
    listing = neuron_loader.list_cache(store=f"{bucket}/models")
    assert {item.name for item in listing.items} == {"v1", "deeper/v2", *pushed}
    [item] = neuron_loader.list_cache(store=f"{bucket}/models/v1").items
    assert item.path in urls and item.nbytes > neuron_loader.verify(item.path).nbytes and "tp 2" in item.description
    assert len(neuron_loader.prune_cache(store=f"{bucket}/models", max_size=0).removed) == 1
    assert all(neuron_loader.verify(url).ok for url in urls)


def test_the_budget_holds_while_graphs_are_fetched(bucket, source, other_machine):
    def fill(out):
        with (out / "model.pt").open("wb") as file:
            file.truncate(96 * MiB)

    folder = open_anywhere(url := prepare(source, out=f"{bucket}/model").path, None)
    graph("set", root=folder.path / "graphs", fill=fill)
    send_sets(folder, None)
    other_machine()
    code = f"""
from unittest import mock
from neuron_loader.api import compile, prepare
from neuron_loader.host.memory import peak_rss
from neuron_loader.stream.budget import Budget
from tests.support import checkpoints
with mock.patch.object(prepare, "find_toolchain"), mock.patch.object(compile, "compile_folder"):
    checkpoints.prepare({str(source)!r}, out={url!r}, compile="require")  # makes the mirror, and loads the code
import shutil; shutil.rmtree({os.environ["NEURON_LOADER_CACHE"]!r})
open("/proc/self/clear_refs", "w").write("5")
budget = Budget.added("40MiB")
with mock.patch.object(prepare, "find_toolchain"), mock.patch.object(compile, "compile_folder"):
    checkpoints.prepare({str(source)!r}, out={url!r}, compile="require", max_memory=budget)
print(peak_rss() - budget.exempt)
"""
    assert int(subprocess.check_output([sys.executable, "-c", code]).split()[-1]) <= 40 * MiB
    assert list(Path(os.environ["NEURON_LOADER_CACHE"]).glob("mirrors/*/graphs/*/model.pt"))


@pytest.mark.parametrize(("offset", "fault"), [(-1, r"tensor \S+ does not match"), (20, "has a damaged header")])
def test_damage_is_named_and_never_reaches_the_cache(in_s3, private_cache, offset, fault):
    in_s3.flip(RANK(1), offset)
    with pytest.raises(VerificationError, match=f"{RANK(1)}: {fault}"):
        neuron_loader.verify(in_s3.url)
    with pytest.raises(NeuronLoaderError, match=f"{in_s3.url} is damaged: {RANK(1)}: {fault}"):
        fetch_weights(open_anywhere(in_s3.url, None), [RANK(1)], None)
    assert not list(private_cache.rglob("*.safetensors"))


def test_a_host_fetches_its_own_files_once_and_again_only_if_they_are_harmed(in_s3):
    folder, events = open_anywhere(in_s3.url, None), []
    with intercepted() as seen:
        fetch_weights(folder, [RANK(1)], events.append)
    assert list(bytes_fetched(seen)) == [RANK(1).removeprefix("weights/")]
    assert "/s. The " in events[-1].message and "set that rate" in events[-1].message
    with intercepted() as seen:
        fetch_weights(open_anywhere(folder.path, None), [RANK(1)], None)
    assert not seen
    flip(folder.path / RANK(1))
    fetch_weights(open_anywhere(folder.path, None), [RANK(1)], None)
    assert (folder.path / RANK(1)).read_bytes() == in_s3.read(RANK(1))


@pytest.mark.skipif(not shutil.which("fincore"), reason="needs fincore")
@pytest.mark.parametrize("has_room", [True, False])
def test_fetched_files_stay_in_the_page_cache_if_there_is_room(in_s3, monkeypatch, has_room):
    monkeypatch.setattr(mirror, "available_memory", lambda: has_room << 40)
    fetch_weights(folder := open_anywhere(in_s3.url, None), [RANK(0)], None)
    assert bool(cached_bytes(folder.path)) == has_room


def test_a_disk_that_is_too_small_is_refused_first(in_s3, monkeypatch):
    monkeypatch.setattr(mirror, "free_disk", lambda path: 10)
    with pytest.raises(ResourceError, match="cache prune"):
        fetch_weights(open_anywhere(in_s3.url, None), [RANK(0)], None)


@pytest.mark.parametrize("fault", ["503", "closed", "cut short", "flipped"])
def test_a_passing_fault_in_every_object_is_outlived(in_s3, other_machine, monkeypatch, fault):
    other_machine()
    monkeypatch.setattr(remote, "FIRST_DELAY", 0.01)
    failed = set()

    def fail_once(operation, fields, send):
        if operation != "GetObject" or (which := (fields["Key"], fields["Range"])) in failed:
            return send()
        failed.add(which)
        if fault == "503":
            raise ClientError({"Error": {"Code": "SlowDown"}, "ResponseMetadata": {"HTTPStatusCode": 503}}, operation)
        if fault == "closed":
            raise ConnectionClosedError(endpoint_url="")
        if fault == "cut short":
            return with_body(send(), lambda data: data[:-1]) if fields["Range"].startswith("bytes=0-") else send()
        return with_body(send(), last_bit_flipped)

    with intercepted(fail_once):
        fetch_weights(folder := open_anywhere(in_s3.url, None), [RANK(0)], None)
    assert len(failed) >= 3 and (folder.path / RANK(0)).read_bytes() == in_s3.read(RANK(0))


def test_a_mirror_is_listed_and_pruned_but_not_pushed(in_s3, directory):
    fetch_weights(folder := open_anywhere(in_s3.url, None), [RANK(0)], None)
    assert [item.path for item in neuron_loader.list_cache().items if item.kind == "mirror"] == [str(folder.path)]
    with pytest.raises(InputError, match="nothing to copy"):
        neuron_loader.push_cache(directory)
    neuron_loader.prune_cache(max_size=0)
    assert not folder.path.exists() and neuron_loader.verify(in_s3.url).ok


def test_what_is_no_prepared_folder_is_told_apart(bucket, source):
    prepare(source, tp=2)
    name = neuron_loader.push_cache(f"{bucket}/store").copied[0]
    with pytest.raises(InputError, match=f"is a store, not a prepared folder.\nGive one .*\n  {bucket}/store/{name}"):
        neuron_loader.verify(f"{bucket}/store")
    with pytest.raises(InputError, match=r"is not a prepared folder: it has no neuron_loader\.json"):
        neuron_loader.compile(f"{bucket}/nothing")
    assert local_model(f"{bucket}/nothing", None) == f"{bucket}/nothing"
    [item] = neuron_loader.list_cache(store=f"{bucket}/store").items
    assert neuron_loader.verify(item.path).ok


def test_a_range_is_received_straight_into_its_buffer(in_s3):
    place, expected = open_anywhere(in_s3.url, None).open(RANK(0)), in_s3.read(RANK(0))
    with intercepted() as seen:
        place.read_into(100, buffer := memoryview(bytearray(5000)))
    assert buffer == expected[100:5100] and len(seen) == 1, "a second request means that boto3's insides have changed"


class Recording(ByteSource):
    size = 1000

    def __init__(self):
        self.asked = 0

    def stream(self, offset, size, cancelled=None):
        self.asked = max(self.asked, offset + size)
        yield bytes(at % 251 for at in range(offset, offset + size))


@pytest.mark.parametrize(("slow", "named"), [("place", "network"), ("taker", "disk")])
def test_the_log_names_what_set_the_rate(slow, named):
    class Slow(Recording):
        def stream(self, offset, size, cancelled=None):
            time.sleep(offset / 10 if slow == "place" else 0)
            return super().stream(offset, size)

    for _ in prefetched([[Extent(Slow(), offset, 1)] for offset in range(3)], 10, pace := Pace()):
        time.sleep(0.2 if slow == "taker" else 0)
    assert f"The {named} set that rate" in pace.describe("S3", "disk")


def test_prefetching_stays_within_its_allowance_and_reuses_no_buffer(monkeypatch):
    monkeypatch.setattr(prefetch, "CHUNK", 10)
    place, sizes, kept = Recording(), [25, 0, 100, 5, 5, 40], []
    groups = [[Extent(place, sum(sizes[:index]), size)] for index, size in enumerate(sizes)]
    for [span], [data] in zip(groups, prefetched(groups, 30, Pace()), strict=True):
        assert place.asked <= span.offset + span.size + 30
        kept.append(data)
    assert b"".join(kept) == bytes(at % 251 for at in range(sum(sizes)))
