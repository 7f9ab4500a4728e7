"""Push and pull keep many connections busy in fixed memory, and check the bytes on their way."""

import errno
import os
import subprocess
import sys
import threading
from unittest import mock

import pytest

import neuron_loader
from benchmarks import s3_server
from neuron_loader import NeuronLoaderError, list_cache, pull_cache, push_cache
from neuron_loader.io import s3
from neuron_loader.io.direct import DirectFile
from neuron_loader.io.local import LocalFile
from neuron_loader.io.prefetch import AHEAD, CHUNK, CONNECTIONS
from neuron_loader.io.schemes import open_store
from neuron_loader.store.disk.stamps import check_touched_weights, mark_valid
from neuron_loader.store.formats.manifest import open_folder
from neuron_loader.units import MiB
from tests.support.cache import flip, graph, prepared
from tests.support.s3 import intercepted, last_bit_flipped, with_body


def entry_of(*sizes):
    """A graph entry with a file of random bytes for each size."""

    def fill(out):
        for number, size in enumerate(sizes):
            (out / f"{number}.bin").write_bytes(os.urandom(size))

    return graph("sized", fill=fill)


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.slow
def test_every_connection_is_in_use_at_once_across_files(bucket, other_machine):
    def meet(operation, fields, send):
        if operation in ("PutObject", "UploadPart", "GetObject") and fields["Key"].endswith(".bin"):
            together.wait(60)
        return send()

    together, entry = threading.Barrier(CONNECTIONS), entry_of(*[MiB + 1] * 2, *[10_000] * (CONNECTIONS - 2))
    with intercepted(meet):
        assert push_cache(bucket).copied
        other_machine()
        [path] = pull_cache(bucket).paths
    assert files_in(path) == files_in(entry.path)


@pytest.mark.slow
@pytest.mark.parametrize("has_direct_io", [True, False])
def test_files_that_end_anywhere_in_a_chunk_arrive_whole(store, other_machine, monkeypatch, has_direct_io):
    def without_direct(path, flags, *arguments, **keywords):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        return real_open(path, flags, *arguments, **keywords)

    real_open, entry = os.open, entry_of(0, 1, 4096, 5 * MiB + 1, CHUNK, 2 * CHUNK + 4097)
    if not has_direct_io:
        monkeypatch.setattr(os, "open", without_direct)
    assert push_cache(store).copied
    other_machine()
    assert files_in(pull_cache(store).paths[0]) == files_in(entry.path)


def test_weights_that_are_damaged_during_a_push_leave_the_store_as_it_was(store, tmp_path):
    def damage(event):
        if event.message.startswith("Pushing") and pending:
            flip(pending.pop())

    folder = prepared(tmp_path)
    push_cache(store)
    before, pending = set(open_store(store).files("")), [folder.path / "decoder_layer_1.safetensors"]
    assert push_cache(store, force=True, progress=damage).failed
    assert set(open_store(store).files("")) == before
    assert neuron_loader.verify(pull_cache(store, force=True).paths[0]).ok


def test_damage_that_a_push_finds_is_no_longer_vouched_for(directory, tmp_path):
    folder = open_folder(prepared(tmp_path).path)
    flip(folder.path / "decoder_layer_0.safetensors")
    mark_valid(folder.path, folder.manifest)  # as when a disk decays, and no time changes
    assert push_cache(directory).failed and check_touched_weights(folder, None)


def test_a_part_that_is_refused_leaves_no_object_and_no_upload(bucket):
    def refuse(operation, fields, send):
        if operation == "UploadPart" and fields["Key"].endswith("2.bin"):
            raise NeuronLoaderError("Refused.")
        return send()

    entry_of(10, MiB + 1, MiB + 2)
    with intercepted(refuse), pytest.raises(NeuronLoaderError, match="Refused"):
        push_cache(bucket)
    assert not open_store(bucket).files("")
    assert "Uploads" not in s3.client().list_multipart_uploads(Bucket=bucket.removeprefix("s3://"))


def test_a_chunk_that_arrives_corrupt_publishes_nothing(bucket, other_machine):
    def corrupt(operation, fields, send):
        is_first_chunk = operation == "GetObject" and fields["Range"] == f"bytes=0-{CHUNK - 1}"
        return with_body(send(), last_bit_flipped) if is_first_chunk else send()

    entry_of(CHUNK + 1)
    push_cache(bucket)
    other_machine()
    with intercepted(corrupt):
        assert pull_cache(bucket).failed and list_cache().items == []


def test_a_disk_that_fills_behind_a_pull_publishes_nothing(directory, other_machine, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    entry_of(CHUNK)
    push_cache(directory)
    other_machine()
    monkeypatch.setattr(os, "pwrite", full)
    with pytest.raises(neuron_loader.ResourceError):
        pull_cache(directory)
    assert list_cache().items == []


def test_a_buffer_is_used_again_only_once_nothing_refers_to_it(tmp_path):
    (tmp_path / "file").write_bytes(b"".join(bytes([number]) * CHUNK for number in range(8)))
    chunks = DirectFile(LocalFile(tmp_path / "file")).stream(0, 8 * CHUNK)
    kept = next(chunks)[-1:]
    assert [chunk[-1] for chunk in chunks] == [*range(1, 8)] and kept[0] == 0


def most_growth(store, size, available, other_machine):
    """Return the most that pushing or pulling one file adds to a process, on a host with so much memory available."""

    def growth_in(verb):
        code = (
            f"from neuron_loader.host import memory; memory.available_memory = lambda: {available}\n"
            f"from neuron_loader.api.cache import {verb}_cache as {verb}, open_store\n"
            f"open_store({store!r}); before = memory.peak_rss()\n"
            f"assert {verb}({store!r}).copied; print(memory.peak_rss() - before)"
        )
        return int(subprocess.check_output([sys.executable, "-c", code]))

    def fill(out):
        with (out / "graph.bin").open("wb") as file:
            file.truncate(size)

    graph("large", fill=fill)
    pushing = growth_in("push")
    other_machine()
    return max(pushing, growth_in("pull"))


@pytest.mark.slow
def test_a_small_container_holds_less_on_its_way(store, other_machine):
    assert most_growth(store, 128 * MiB, 256 * MiB, other_machine) < 96 * MiB


@pytest.mark.slow
def test_memory_does_not_hold_a_file(tmp_path, other_machine):
    (tmp_path / "s3/bucket").mkdir(parents=True)
    with mock.patch.dict(os.environ), s3_server.serving(tmp_path / "s3"):
        assert most_growth("s3://bucket/store", 2 * AHEAD, 1 << 40, other_machine) < AHEAD + 64 * MiB
