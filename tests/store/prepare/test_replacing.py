"""A folder that works goes on working until its replacement does."""

import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import neuron_loader
from neuron_loader import InputError, NeuronLoaderError
from neuron_loader.api import compile as compiling
from neuron_loader.api import prepare as preparing
from neuron_loader.compiling.sets import Compiled
from neuron_loader.store.cache.entries import list_entries
from neuron_loader.store.formats.manifest import open_folder, reading
from neuron_loader.store.prepare import convert
from tests.host.trees import write
from tests.support.cache import graph
from tests.support.checkpoints import CONFIG, contents, prepare, save, weights


@pytest.fixture
def out(tmp_path):
    """A prepared folder with one set of graphs."""

    def fill(new):
        write(new / "model.pt", "graphs"), write(new / "neuron_config.json", '{"eos_token_id": 2, "seq_len": 8}')
        (new / "weights").symlink_to("../../weights")

    folder = prepare(save(tmp_path / "v1", eos_token_id=2), out=tmp_path / "place/out", layout="nxdi").path
    graph("the set", root=folder / "graphs", fill=fill)
    return folder


@pytest.fixture
def replace(out, tmp_path):
    def run(config=None, **keywords):
        source, events = tmp_path / "v2", []
        if not source.exists():
            save(source, CONFIG | {"eos_token_id": 2} | (config or {}), weights(salt="v2"))
            write(source / "tokenizer.json", "{}")
        keywords = {"out": out, "layout": "nxdi", "progress": events.append, **keywords}
        return prepare(source, **keywords), " ".join(event.message for event in events if event.kind == "warning")

    return run


def test_graphs_that_fit_are_carried_over_and_take_the_new_end_token(out, replace):
    _, warnings = replace({"eos_token_id": 7})
    [entry] = list_entries(out / "graphs")
    assert not warnings and neuron_loader.verify(out).ok
    assert json.loads((entry.path / "neuron_config.json").read_text()) == {"eos_token_id": 7, "seq_len": 8}
    assert (entry.path / "weights").resolve() == out / "weights"


@pytest.mark.parametrize(
    ("change", "cause"), [({"config": {"rope_theta": 1.0}}, "differs in rope_theta"), ({"dtype": "f32"}, "another way")]
)
def test_graphs_that_do_not_fit_are_dropped_only_by_force_and_by_name(out, replace, change, cause):
    before, events = contents(out), []
    with pytest.raises(InputError, match=rf"would drop its compiled graphs, .*{cause}(?s:.*)force"):
        replace(**change, progress=events.append)
    assert contents(out) == before and not any(event.message == "Converting" for event in events)
    _, warnings = replace(**change, force=True)
    assert "Dropped the set" in warnings and cause in warnings and not list_entries(out / "graphs")


def test_graphs_that_are_added_while_converting_are_not_dropped_either(tmp_path):
    def compile_meanwhile(event):
        if event.message == "Converting":
            graph("late", root=out / "graphs")

    out = prepare(save(tmp_path / "v1"), out=tmp_path / "out").path
    with pytest.raises(InputError, match="would drop its compiled graphs"):
        prepare(save(tmp_path / "v2", tensors=weights(salt="v2"), rope_theta=1.0), out=out, progress=compile_meanwhile)
    assert len(list_entries(out / "graphs")) == 1


@pytest.mark.parametrize("force", [False, True])
def test_the_layout_degree_and_stack_are_kept_unless_others_are_named(tmp_path, force):
    first = prepare(save(tmp_path / "v1"), out=tmp_path / "out", layout="nxdi", tp=4, for_vllm="0.9.1")
    tuned = save(tmp_path / "v2", tensors=weights(salt="v2"))
    second = neuron_loader.prepare(tuned, out=first.path, compile="skip", force=force)
    assert not second.cached and second.settings == first.settings == open_folder(first.path).manifest.settings


@pytest.mark.parametrize("change", [{"layout": "tnx"}, {"tp": 4}, {"for_vllm": "0.9.1"}], ids=str)
def test_another_layout_degree_or_stack_needs_force(tmp_path, change):
    usual = {"out": tmp_path / "out", "layout": "nxdi", "tp": 2}
    before = contents(prepare(save(tmp_path / "v1"), **usual).path)
    tuned, [value] = save(tmp_path / "v2", tensors=weights(salt="v2")), change.values()
    with pytest.raises(InputError, match=rf"would replace it with one for .* {value},(?s:.*)force"):
        prepare(tuned, **usual | change)
    assert contents(usual["out"]) == before
    assert neuron_loader.verify(prepare(tuned, **usual | change, force=True), tuned).ok


def test_a_failed_compile_replaces_nothing_and_the_next_run_converts_nothing(out, replace, monkeypatch):
    def fail(action, folder, settings, progress, terms):
        raise NeuronLoaderError("Compiling was turned off.")

    def find(action, folder, settings, progress, terms):
        return Compiled(list_entries(folder.path / "graphs")[0].path, settings, [])

    before = contents(out)
    monkeypatch.setattr(preparing, "find_toolchain", lambda layout: None)
    monkeypatch.setattr(compiling, "with_graphs", fail)
    with pytest.raises(NeuronLoaderError, match="turned off"):
        replace(compile="require")
    assert contents(out) == before

    monkeypatch.setattr(compiling, "with_graphs", find)
    monkeypatch.delattr(convert.Writer, "write")
    prepared, _ = replace(compile="require")
    assert prepared.graphs.path == list_entries(out / "graphs")[0].path
    assert contents(out) != before and os.listdir(out.parent) == ["out"]


def test_a_replacement_waits_for_a_reader_and_keeps_what_that_adds(out, replace):
    folder, before, waiting = open_folder(out), contents(out), threading.Event()
    with ThreadPoolExecutor(1) as pool, reading(folder):
        replaced = pool.submit(replace, progress=lambda event: "is reading" in event.message and waiting.set())
        assert waiting.wait(60) and contents(out) == before
        graph("later", root=out / "graphs")
    assert not replaced.result()[0].cached and len(list_entries(out / "graphs")) == 2
    with pytest.raises(NeuronLoaderError, match="was replaced"), reading(folder):
        pass


@pytest.mark.parametrize("empty", [False, True])
def test_the_mode_and_owner_are_kept(out, replace, tmp_path, empty):
    if empty:
        (out := tmp_path / "empty").mkdir()
    owner = (1234, 5678) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown(out, *owner), out.chmod(0o2750)
    replace(out=out)
    assert (out.stat().st_mode & 0o7777, out.stat().st_uid, out.stat().st_gid) == (0o2750, *owner)


@pytest.mark.parametrize("name", ["graphs/my.neff", "graphs/{set}/notes", f"graphs/{'0' * 20}/my.neff", "weights/x"])
def test_nothing_is_replaced_around_a_stranger_s_file(out, replace, name):
    name = name.format(set=list_entries(out / "graphs")[0].path.name)
    write(out / name, "mine")
    before = contents(out)
    with pytest.raises(InputError, match=f"holds {name}, which neuron-loader did not make"):
        replace(force=True)
    assert contents(out) == before


@pytest.mark.parametrize("text", ["", "mine"])
def test_a_file_named_like_a_lock_is_left(out, replace, text):
    lock = write(out.with_name(".out.lock"), text)
    replace(), replace()
    assert lock.read_text() == text


def test_a_damaged_manifest_is_rebuilt_with_its_graphs_but_not_around_a_stranger(out, replace):
    write(out / "neuron_loader.json", ""), write(out / "model.safetensors", "mine")
    with pytest.raises(InputError, match=r"holds model\.safetensors"):
        replace(force=True)
    (out / "model.safetensors").unlink()
    assert "neuron_loader.json is damaged" in replace()[1]
    assert neuron_loader.verify(out).ok and len(list_entries(out / "graphs")) == 1
