"""A store holds one whole version of each name, and no litter, whatever pushes meet or die in it."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import neuron_loader
from neuron_loader import list_cache, prune_cache, pull_cache, push_cache
from neuron_loader.io import s3
from neuron_loader.io.schemes import open_store
from neuron_loader.store.transfer import push_pull, versions
from tests.support.cache import graph, graph_set, prepared


@pytest.fixture
def hosts(tmp_path):
    """Two folders that have one name and other bytes."""
    return [prepared(tmp_path, out=tmp_path / f"host{seqs}", max_num_seqs=seqs).path for seqs in (1, 2)]


class Stepping:
    """A store that calls `act` before the nth thing that it is asked to do."""

    def __init__(self, store, nth, act):
        self._remote, self._left, self._act = open_store(store), nth, act
        self.url = self._remote.url

    def __getattr__(self, name):
        self._step()
        return getattr(self._remote, name)

    @contextmanager
    def writing(self, memory):
        def create_after_a_step(name, size):
            self._step()
            return create(name, size)

        with self._remote.writing(memory) as create:
            yield create_after_a_step

    def _step(self):
        self._left -= 1
        if self._left == 0:
            self._act()


def blobs(store):
    return open_store(store).files("")


def assert_one_whole_version(store):
    [path] = pull_cache(store, force=True).paths
    assert len(blobs(store)) == neuron_loader.verify(path).files + 2


def test_a_second_push_at_every_step_of_the_first(store, hosts):
    for nth in [5] if store.startswith("s3") else range(1, 13):
        place, rivals = f"{store}{nth}", []
        remote = Stepping(place, nth, lambda: rivals.append(push_cache(place, hosts[1], force=True)))  # noqa: B023
        assert not push_pull.push(remote, [str(hosts[0])], None, False, None).failed and not rivals[0].failed
        assert_one_whole_version(place)


def test_a_push_that_began_first_and_ends_last_leaves_the_other_whole(directory, hosts):
    remote = open_store(str(directory))
    with ThreadPoolExecutor(4) as pool:
        pushes = [pool.submit(push_pull.push, remote, [str(host)], None, True, None) for host in hosts * 4]
    assert not any(push.result().failed for push in pushes)
    assert_one_whole_version(str(directory))


def test_a_pull_follows_a_push_that_overtakes_it(directory, hosts):
    push_cache(directory, hosts[0])

    def overtake(event):
        if event.message.startswith("Pulling") and rivals:
            push_cache(directory, rivals.pop(), force=True)

    rivals = [hosts[1]]
    [path] = pull_cache(directory, progress=overtake).paths
    assert (path / "config.json").read_bytes() == (hosts[1] / "config.json").read_bytes()


@contextmanager
def dying_as(owner, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(versions, "this_process", lambda: owner)
        yield


def die(event):
    if event.message.startswith("Pushing") and event.done > event.total // 2:
        raise KeyboardInterrupt


@pytest.mark.slow
def test_the_next_push_of_a_name_clears_up_after_a_killed_one(store, hosts, monkeypatch):
    with dying_as("elsewhere 1", monkeypatch):
        push_cache(store, hosts[0], progress=die)
    [litter] = list_cache(store=store).items
    assert (litter.kind, litter.in_use) == ("partial", True) and not prune_cache(store=store, max_size=0).removed
    if in_s3 := store.startswith("s3://"):
        bucket, prefix = s3.split_url(litter.path)
        s3.client().create_multipart_upload(Bucket=bucket, Key=f"{prefix}/large")
    push_cache(store, hosts[1])
    assert_one_whole_version(store)
    assert not in_s3 or "Uploads" not in s3.client().list_multipart_uploads(Bucket=bucket)


@pytest.mark.parametrize("known_by", ["its process", "its age"])
def test_any_push_clears_up_after_one_that_is_known_to_be_dead(directory, hosts, monkeypatch, known_by):
    code = "from neuron_loader.io.locks import this_process; print(this_process(), end='')"
    owner = subprocess.check_output([sys.executable, "-c", code], text=True) if known_by == "its process" else "far 1"
    with dying_as(owner, monkeypatch):
        push_cache(directory, hosts[0], progress=die)
    if known_by == "its age":
        later = time.time() + 2 * 86400
        monkeypatch.setattr(time, "time", lambda: later)
    graph("token")
    push_cache(directory)
    assert [item.kind for item in list_cache(store=directory).items] == ["graph"]
    assert not list(directory.glob("weights/*"))


@pytest.mark.slow
def test_a_store_is_listed_and_pruned_but_for_a_stranger_s_files(store, tmp_path):
    first, tenth, entry = prepared(tmp_path, "v1"), prepared(tmp_path, "v10"), graph("token")
    graph_set(first, entry)
    pushed = push_cache(store)
    listing = list_cache(store=store)
    assert {item.name for item in listing.items} == set(pushed.copied) and listing.nbytes == pushed.copied_bytes

    remote = open_store(store)
    mine = {"notes", "parcels/notes.json", f"{listing.items[0].path.removeprefix(remote.url + '/')}/notes"}
    for name in mine:
        remote.put(name, [b"mine"], 4)
    preview = prune_cache("v1", store=store, dry_run=True)
    assert prune_cache("v1", store=store).removed == preview.removed and len(preview.removed) == 2
    assert set(pull_cache(store).paths) == {tenth.path, entry.path}
    assert not prune_cache(store=store, older_than="1d").removed
    prune_cache(store=store, max_size=0)
    assert set(blobs(store)) == mine and first.path.exists()
