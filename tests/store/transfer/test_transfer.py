import http.server
import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

import pytest
import urllib3

import neuron_loader
from neuron_loader import InputError, ResourceError, list_cache
from neuron_loader import pull_cache as pull
from neuron_loader import push_cache as push
from neuron_loader.io import remote, s3
from neuron_loader.io.locks import in_use
from neuron_loader.paths import cache_root
from neuron_loader.store.cache.entries import check_entry
from neuron_loader.store.disk.staging import staging
from neuron_loader.store.formats.manifest import checksum
from neuron_loader.store.transfer import items
from neuron_loader.units import MiB
from tests.host.trees import write
from tests.support.cache import flip, graph, graph_set, prepared
from tests.support.s3 import intercepted, with_body


def name_of(item):
    return str(item.path.relative_to(cache_root()))


def stored(directory, name):
    """The folder and the record of a name's only version."""
    [record] = directory.glob(f"parcels/{name}.*.json")
    return directory / record.relative_to(directory / "parcels").with_suffix(""), record


def to_pipe(file):
    file.unlink()
    os.mkfifo(file)


def test_what_is_pulled_is_a_cache_hit(store, tmp_path, other_machine):
    folder, entry = prepared(tmp_path), graph("token")
    names = {name_of(folder), name_of(entry), name_of(graph_set(folder, entry))}
    assert set(push(store).copied) == set(push(store).already_there) == names
    other_machine()
    assert set(pull(store).copied) == set(pull(store).already_there) == names

    again = prepared(tmp_path)
    assert again.cached and again.path != folder.path and neuron_loader.verify(again.path).ok
    assert not graph("token").built_now and graph("token").files == entry.files
    [link] = again.path.glob("graphs/*/link")
    assert link.resolve() == again.path / "config.json"
    assert sorted(item.kind for item in list_cache().items) == ["graph", "weights"]


def test_a_folder_from_outside_the_cache_lands_where_prepare_looks(directory, tmp_path, other_machine):
    folder = prepared(tmp_path, out=tmp_path / "out", layout="nxdi")
    graph("not asked for")
    assert len(push(str(directory), [str(folder.path)]).copied) == 1
    other_machine()
    pull(str(directory))
    assert prepared(tmp_path, layout="nxdi").cached


def test_choosing_by_kind_and_name(directory, tmp_path, other_machine):
    alpha, beta, entry = prepared(tmp_path), prepared(tmp_path, "beta"), graph("token")
    alpha_set, beta_set = (name_of(graph_set(folder, entry)) for folder in (alpha, beta))
    alpha, beta, entry, store = name_of(alpha), name_of(beta), name_of(entry), str(directory)
    assert push(store, ["beta"], only="weights").copied == [beta]
    assert set(push(store, only="graphs").copied) == {entry, alpha_set, beta_set}
    other_machine()
    prepared(tmp_path)
    assert pull(store, only="graphs").copied == [entry, alpha_set]
    assert pull(store, ["beta"]).copied == [beta, beta_set]
    for copy in (push, pull):
        with pytest.raises(InputError, match="nothing to copy that matches 'gamma'"):
            copy(store, ["gamma"])


def test_damage_is_not_pushed_and_holds_up_nothing_else(directory, tmp_path):
    sound, damaged = prepared(tmp_path), prepared(tmp_path, "beta")
    entry = graph("token")
    bad_set = graph_set(sound, entry)
    flip(entry.path / "graph.bin"), flip(damaged.path / "decoder_layer_0.safetensors")
    result = push(str(directory))
    assert (result.copied, set(result.failed)) == ([name_of(sound)], set(map(name_of, (damaged, entry, bad_set))))


@pytest.mark.parametrize(
    "spoil",
    [
        flip,
        to_pipe,
        lambda file: file.unlink(),
        lambda file: file.write_bytes(b""),
        lambda file: write(file, "x" * MiB),
    ],
)
def test_damage_in_the_store_is_not_pulled_and_can_be_mended(directory, tmp_path, monkeypatch, other_machine, spoil):
    name, home, events = name_of(prepared(tmp_path)), cache_root(), []
    push(str(directory))
    spoil(stored(directory, name)[0] / "decoder_layer_1.safetensors")
    other_machine()
    assert pull(str(directory), progress=events.append).failed == [name]
    assert "decoder_layer_1.safetensors" in events[-1].message and list_cache().items == []
    monkeypatch.setenv("NEURON_LOADER_CACHE", str(home))
    push(str(directory), force=True)
    other_machine()
    assert pull(str(directory)).copied == [name]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda path: to_pipe(path / "entry.json"),
        lambda path: to_pipe(path / "graph.bin"),
        lambda path: (path / "graph.bin").unlink() or (path / "graph.bin").mkdir(),
        lambda path: (path / "graph.bin").unlink() or (path / "graph.bin").symlink_to("graph.bin"),
    ],
)
def test_an_odd_item_holds_up_no_other_either_way(directory, monkeypatch, tmp_path, spoil):
    odd, sound = sorted([graph("a"), graph("b")], key=name_of)
    push(directory)
    spoil(odd.path), spoil(stored(directory, name_of(odd))[0])
    expected = [name_of(sound)], [name_of(odd)]
    pushed = push(tmp_path / "second")
    monkeypatch.setenv("NEURON_LOADER_CACHE", str(tmp_path / "other"))
    pulled = pull(directory)
    assert (pushed.copied, pushed.failed) == (pulled.copied, pulled.failed) == expected


def test_an_item_that_is_too_large_or_whose_place_is_taken_holds_up_no_other(directory, other_machine):
    huge, blocked, sound = sorted(name_of(graph(name)) for name in "abc")
    push(directory)
    _, record = stored(directory, huge)
    record.write_text(record.read_text().replace('"size": 1000', f'"size": {1 << 60}'))
    other_machine()
    mine = write(cache_root() / blocked, "mine")
    with pytest.raises(ResourceError, match=huge):
        pull(directory)
    assert [item.name for item in list_cache().items] == [sound] and mine.read_text() == "mine"


def test_a_link_that_leaves_its_folder_stays_at_home(directory, tmp_path, other_machine):
    graph("set", fill=lambda new: (write(new / "model.pt"), (new / "weights").symlink_to(tmp_path)))
    assert push(directory).copied
    other_machine()
    assert sorted(os.listdir(pull(directory).paths[0])) == ["entry.json", "model.pt"]


def test_a_forced_pull_keeps_the_folder_s_own_graphs(directory, tmp_path):
    folder = prepared(tmp_path)
    push(directory)
    own = graph_set(folder, graph("token"))
    assert pull(directory, force=True).paths == [folder.path] and check_entry(own.path).files == own.files


def test_a_pull_mends_local_damage_unless_it_is_in_use(directory, tmp_path):
    folder, entry = prepared(tmp_path), graph("token")
    push(str(directory))
    flip(entry.path / "graph.bin"), (folder.path / "decoder_layer_0.safetensors").unlink()
    with in_use(entry.path), in_use(folder.path):
        assert len(pull(str(directory)).failed) == 2
    assert len(pull(str(directory)).copied) == 2
    assert check_entry(entry.path).files == entry.files and neuron_loader.verify(folder.path).ok


def test_an_interrupted_push_leaves_nothing_to_pull(store, tmp_path):
    def interrupt(event):
        if event.message.startswith("Pushing") and event.done > event.total // 2:
            raise KeyboardInterrupt

    prepared(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        push(store, progress=interrupt)
    with pytest.raises(InputError, match="nothing to copy"):
        pull(store)


def test_a_failed_pull_leaves_a_half_made_conversion_as_it_was(directory, tmp_path, other_machine):
    name = name_of(prepared(tmp_path))
    push(str(directory))
    flip(stored(directory, name)[0] / "config.json")
    other_machine()
    with staging(cache_root() / name) as work:
        half = write(work / "new/decoder_layer_0.safetensors", "half")
    assert pull(str(directory)).failed == [name] and half.read_text() == "half"


@pytest.mark.parametrize(
    ("files", "links"),
    [
        (["../../../../../escaped"], {}),
        (["{tmp}/escaped"], {}),
        (["a/../../escaped"], {}),
        ([], {"../escaped": "graph.bin"}),
        ([], {"out": "{tmp}"}),
        ([], {"out": "../../.."}),
        ([], {"up": "../../graphs", "out": "up/../.."}),
        ([], {"up": "../../graphs", "up/out": "../../../config.json"}),
        (["up/escaped"], {"up": "../../graphs"}),
    ],
)
def test_no_name_from_a_store_leads_outside(directory, tmp_path, other_machine, files, links):
    name, events = name_of(graph_set(prepared(tmp_path), graph("token"))), []
    push(str(directory))
    _, record = stored(directory, name)
    body = json.loads(record.read_text())
    body["files"] |= {file.format(tmp=tmp_path): {"size": 0, "checksum": checksum(b"")} for file in files}
    body["links"] |= {link: target.format(tmp=tmp_path) for link, target in links.items()}
    record.write_text(json.dumps(body))
    other_machine()
    assert pull(str(directory), progress=events.append).failed == [name]
    assert "leads outside" in events[-1].message
    assert not (cache_root() / name).exists() and not list(tmp_path.rglob("escaped"))


def test_keys_that_are_no_items_names_are_ignored(bucket):
    for key in ("parcels/../../x.json", f"parcels/weights/../../{'a' * 20}.json", "parcels/weights/.json"):
        s3.client().put_object(Bucket=bucket.removeprefix("s3://"), Key=key, Body=b"{}")
    with pytest.raises(InputError, match="nothing to copy"):
        pull(bucket)


def test_an_item_under_anothers_name_is_refused(directory, tmp_path, other_machine):
    names = [name_of(prepared(tmp_path)), name_of(graph("token"))]
    push(str(directory))
    for name in names:
        for path in stored(directory, name):
            path.rename(path.with_name(path.name.replace(name[-20:], "0" * 20)))
    other_machine()
    assert len(pull(str(directory)).failed) == 2 and list_cache().items == []


def test_a_newer_format_is_refused(directory, monkeypatch):
    name, events = name_of(graph("token")), []
    with monkeypatch.context() as newer:
        newer.setattr(items, "FORMAT_VERSION", 99)
        push(str(directory))
    assert pull(str(directory), progress=events.append).failed == [name]
    assert "Upgrade neuron-loader" in events[-1].message


def test_too_little_disk_is_refused_first(directory, monkeypatch, other_machine):
    graph("token")
    push(str(directory))
    other_machine()
    monkeypatch.setattr("neuron_loader.store.transfer.push_pull.free_disk", lambda path: 10)
    with pytest.raises(ResourceError, match="10 B free"):
        pull(str(directory))


def test_wrong_stores(bucket, private_cache):
    graph("token")
    for store in ("s3://no-such-bucket/x", "s3://", "gs://bucket", "", str(private_cache)):
        with pytest.raises(InputError):
            push(store)


def test_an_object_missing_from_a_bucket(bucket, other_machine):
    name = name_of(graph("token"))
    push(bucket)
    bucket_name, folder = s3.split_url(list_cache(store=bucket).items[0].path)
    s3.client().delete_object(Bucket=bucket_name, Key=f"{folder}/graph.bin")
    other_machine()
    assert pull(bucket).failed == [name]


@pytest.fixture
def dripping(bucket, monkeypatch):
    """The URL of a store whose one item arrives a byte at a time, and an event that is set when it begins to."""
    graph("token"), push(bucket)
    upstream, began, over = os.environ["AWS_ENDPOINT_URL"], threading.Event(), threading.Event()

    class Proxy(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            reply = urllib3.PoolManager().request(self.command, upstream + self.path, headers=dict(self.headers))
            self.send_response_only(reply.status)
            for header in reply.headers.items():
                self.send_header(*header)
            self.end_headers()
            if not (self.path.endswith("graph.bin") and reply.data):
                return self.wfile.write(reply.data)
            began.set()
            with suppress(OSError):
                while not over.wait(0.1):
                    self.wfile.write(b"x")
            return None

        do_HEAD = do_GET

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.server_port}")
        yield bucket, began
        over.set(), server.shutdown()


def test_a_connection_that_drips_meets_a_deadline_and_yields_to_ctrl_c(dripping, monkeypatch):
    bucket, began = dripping
    command = [sys.executable, "-m", "neuron_loader", "cache", "pull", bucket, "--force"]
    with subprocess.Popen(command) as child:
        assert began.wait(120)
        child.send_signal(signal.SIGINT)
        assert child.wait(30) == 130  # the drip would last for 100 seconds
    monkeypatch.setattr(s3, "TIMEOUT", 1.5)
    monkeypatch.setattr(remote, "ATTEMPTS", 1)
    with pytest.raises(neuron_loader.NeuronLoaderError, match=r"graph\.bin could not .* next to nothing"):
        pull(bucket, force=True)


def test_a_connection_that_drops_is_not_blamed_on_the_store(bucket, other_machine):
    def drop_once(operation, fields, send):
        if operation == "GetObject" and fields["Key"].endswith("graph.bin") and len(dropped) < 2:
            dropped.append(fields)
            return with_body(send(), lambda data: data[: len(data) // 2])
        return send()

    name, dropped = name_of(graph("token")), []
    push(bucket)
    other_machine()
    with intercepted(drop_once):
        assert pull(bucket).copied == [name] and dropped
