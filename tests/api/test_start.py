"""A start's stages overlap. Each test proves that by order: one side goes on only after a sign from the other."""

import errno
import json
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import psutil
import pytest

import neuron_loader
from neuron_loader import InputError, NeuronLoaderError
from neuron_loader.api import compile_early
from neuron_loader.compiling import supervisor
from neuron_loader.store.formats.manifest import open_folder
from neuron_loader.store.prepare import convert, planned
from neuron_loader.units import GiB, MiB
from tests.doubles import nxdi, tnx
from tests.reference.models import tiny_llama
from tests.support.cache import flip
from tests.support.checkpoints import CONFIG

pytestmark = pytest.mark.slow

pytest.importorskip("torch")

OPTIONS = {"layout": "nxdi", "for_vllm": "none", "tp": 2, "max_model_len": 64}
RANK = "weights/tp1_sharded_checkpoint.safetensors"


def until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline, "the other side gave no sign"
        time.sleep(0.02)


@pytest.fixture(autouse=True)
def compiler(tmp_path, monkeypatch):
    """Gives this process and its children the doubles. The file that it returns says how the compiler behaves."""
    for site in (tnx.SITE, nxdi.SITE):
        monkeypatch.syspath_prepend(site)
    for file in ("calls", "compiler"):
        (tmp_path / file).touch()
    told = {"NEURON_DOUBLE_CALLS": str(tmp_path / "calls"), "NEURON_DOUBLE_COMPILER": f"@{tmp_path}/compiler"}
    for name, value in (nxdi.environment() | told).items():
        monkeypatch.setenv(name, value)
    return tmp_path / "compiler"


@pytest.fixture
def calls(tmp_path):
    return lambda: [json.loads(line) for line in (tmp_path / "calls").read_text().splitlines()]


@pytest.fixture
def source(tmp_path):
    return tiny_llama(tmp_path / "source")


class Events(list):
    """A progress callback that holds the conversion at its first band until `hold` returns."""

    def __init__(self, hold=lambda: None):
        super().__init__()
        self._hold = [hold]

    def __call__(self, event):
        self.append(event)
        if event.message == "Converting" and event.done and self._hold:
            self._hold.pop()()

    def __bool__(self):
        return True

    def say(self, words):
        return [event.message for event in list(self) if words in event.message]


@pytest.fixture
def await_compile(monkeypatch):
    """Returns a function that waits until the early compile has ended, well or not."""
    futures, in_background = [], compile_early.in_background

    @contextmanager
    def watched(work):
        with in_background(work) as future:
            futures.append(future)
            yield future

    monkeypatch.setattr(compile_early, "in_background", watched)
    return lambda: until(futures[-1].done)


def compilers():
    return [each for each in psutil.Process().children(recursive=True) if "neuronx-cc" in str(each.cmdline())]


@pytest.mark.parametrize("out", ["cache", "disk", "bucket"])
def test_the_compiler_runs_while_the_weights_are_converted(
    out, request, source, compiler, calls, private_cache, caplog
):
    def let_the_compiler_go():
        until(calls)
        compiler.write_text("")

    compiler.write_text("wait")
    caplog.set_level("DEBUG", "neuron_loader")
    where = f"{request.getfixturevalue(out)}/model" if out == "bucket" else source.with_name("out")
    events = Events(let_the_compiler_go)
    prepared = neuron_loader.prepare(source, out=None if out == "cache" else where, progress=events, **OPTIONS)
    assert len(calls()) == 2 and not prepared.graphs.graphs[0].cached
    assert len(re.findall("Configuring NxD Inference ended", caplog.text)) == 1, "nothing is done again afterwards"
    assert re.fullmatch(r"Took .*: converting .*-bound\) beside compiling .* \(compiler-bound\)\.", events[-1].message)
    assert not list(private_cache.glob("graphs/.*")) and neuron_loader.verify(prepared.path).ok
    shutil.rmtree(private_cache / "graphs")
    assert neuron_loader.compile(prepared.path, cached_only=True).path == prepared.graphs.path


def test_transformers_neuronx_compiles_early_too(source, calls, monkeypatch, private_cache):
    monkeypatch.syspath_prepend(tnx.LIBRARY)
    prepared = neuron_loader.prepare(source, progress=Events(lambda: until(calls)), **OPTIONS | {"layout": "tnx"})
    shutil.rmtree(private_cache / "graphs")
    assert neuron_loader.compile(prepared.path, cached_only=True).path == prepared.graphs.path and len(calls()) == 2


def test_load_compiles_early_and_ends_with_one_line_of_its_stages(source, calls):
    events = Events(lambda: until(calls))
    assert neuron_loader.load(source, progress=events, **OPTIONS).neuron_config.seq_len == 64
    [line] = events.say("Took ")
    assert re.search("converting .* beside compiling .*, then importing .*, then loading ", line)


def test_a_compiler_that_is_stopped_for_memory_is_tried_alone_before_any_fallback(source, compiler, calls):
    def make_room():
        until(lambda: events.say("Trying again alone"))
        compiler.write_text("")

    compiler.write_text("killed")
    graphs = neuron_loader.prepare(source, progress=(events := Events(make_room)), **OPTIONS).graphs
    assert not graphs.fallbacks and not any("-O1" in call for call in calls())


def test_the_fallbacks_follow_and_are_recorded_in_the_folder(source, compiler, private_cache, monkeypatch):
    compiler.write_text("killed")
    monkeypatch.setenv("NEURON_DOUBLE_CURE", "-O1")
    prepared = neuron_loader.prepare(source, **OPTIONS)
    shutil.rmtree(private_cache / "graphs")
    again = neuron_loader.compile(prepared.path, cached_only=True)
    assert again.fallbacks == prepared.graphs.fallbacks == ("--compiler-flags=-O1",)


def test_the_compilers_limit_leaves_room_until_the_conversion_ends(source, compiler, monkeypatch):
    def limits():
        return [event.budget for event in list(events) if event.message.startswith("Compiling nxdi")]

    def watch(event):
        events(event)
        if event.budget == 19 * GiB:
            compiler.write_text("")

    compiler.write_text("wait")
    monkeypatch.setattr(supervisor, "memory_and_swap", lambda: 20 * GiB)
    events = Events(lambda: until(limits))
    neuron_loader.prepare(source, progress=watch, max_memory="512MiB", **OPTIONS)
    assert 19 * GiB - 512 * MiB <= limits()[0] < 19 * GiB - 400 * MiB and limits()[-1] == 19 * GiB


def test_a_wrong_option_ends_the_conversion_which_the_next_run_resumes(
    source, private_cache, monkeypatch, await_compile
):
    monkeypatch.setattr(convert, "JOURNAL_EVERY", 1)
    events = Events(await_compile)
    with pytest.raises(InputError, match="refuses these settings: the context is longer"):
        neuron_loader.prepare(source, progress=events, neuron_config={"max_context_length": 99}, **OPTIONS)
    reached = [event for event in events if event.message == "Converting"][-1]
    assert reached.done < reached.total and not list(private_cache.glob("weights/[!.]*"))
    prepared = neuron_loader.prepare(source, progress=(events := Events()), compile="skip", **OPTIONS)
    assert next(event for event in events if event.message == "Converting").done == reached.done
    assert neuron_loader.verify(prepared, source).ok


def test_a_failed_compile_is_told_at_once_and_the_weights_are_finished(source, compiler, await_compile):
    compiler.write_text("fail")
    events = Events(await_compile)
    with pytest.raises(NeuronLoaderError, match="XCG815"):
        neuron_loader.prepare(source, progress=events, **OPTIONS)
    assert len(events.say("Converting goes on")) == 1
    assert neuron_loader.prepare(source, compile="skip", **OPTIONS).cached


def test_an_exception_from_progress_stops_both_whichever_side_called_it(source, private_cache, await_compile):
    def progress(event):
        events(event)
        if event.message.startswith("Graphs for"):
            raise LookupError("the user cancelled")

    events = Events(await_compile)
    with pytest.raises(LookupError, match="cancelled"):
        neuron_loader.prepare(source, progress=progress, **OPTIONS)
    assert not list(private_cache.glob("weights/[!.]*"))


def test_a_failed_conversion_keeps_the_graphs(source, calls, await_compile):
    def lose_the_network():
        await_compile()
        raise ConnectionError("no route")

    with pytest.raises(NeuronLoaderError, match="no route"):
        neuron_loader.prepare(source, progress=Events(lose_the_network), **OPTIONS)
    assert neuron_loader.prepare(source, cached_only=True, **OPTIONS).graphs and len(calls()) == 2


def test_ctrl_c_ends_both(source, compiler, calls, private_cache):
    def interrupt():
        until(calls)
        assert compilers()
        signal.raise_signal(signal.SIGINT)

    compiler.write_text("hang")
    with pytest.raises(KeyboardInterrupt):
        neuron_loader.prepare(source, progress=Events(interrupt), **OPTIONS)
    until(lambda: "background" not in [each.name for each in threading.enumerate()])
    assert not compilers() and not list(private_cache.glob("graphs/.planned*"))


def test_a_folder_that_is_replaced_lends_its_graphs(source, tmp_path, private_cache, calls):
    neuron_loader.prepare(source, out=tmp_path / "out", **OPTIONS)
    shutil.rmtree(private_cache)
    tuned = tiny_llama(tmp_path / "tuned", eos_token_id=7)
    graphs = neuron_loader.prepare(tuned, out=tmp_path / "out", force=True, **OPTIONS).graphs
    assert len(calls()) == 2 and json.loads((graphs.path / "neuron_config.json").read_text())["eos_token_id"] == 7
    assert (graphs.path / RANK).samefile(tmp_path / "out" / RANK)


def test_a_read_only_cache_still_lends_its_graphs(source, tmp_path, monkeypatch):
    def refuse(_):
        raise OSError(errno.EROFS, "Read-only file system")

    neuron_loader.prepare(source, **OPTIONS)
    monkeypatch.setattr(planned, "staging", refuse)  # permissions would not bind root
    assert neuron_loader.prepare(source, out=tmp_path / "out", cached_only=True, **OPTIONS).graphs.graphs[0].cached


def test_graphs_are_handed_over_only_to_the_files_that_they_were_checked_against(source, tmp_path):
    first = neuron_loader.prepare(source, **OPTIONS).path
    other = neuron_loader.prepare(source, compile="skip", neuron_config={"fused_qkv": True}, **OPTIONS).path
    same = neuron_loader.prepare(source, out=tmp_path / "same", compile="skip", **OPTIONS).path
    for path in (other, same):
        planned.hand_over_sets(open_folder(first), open_folder(path))
    assert [len(list(path.glob("graphs/*"))) for path in (other, same)] == [0, 1]


def test_the_command_keeps_its_budget_and_imports_no_torch_while_it_compiles(source):
    def run(budget):
        code = "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules, file=sys.stderr)); "
        code += "from neuron_loader.cli.main import main; main()"
        flags = ["--layout=nxdi", "--for-vllm=none", "--tp=2", "--json", "--force", f"--max-memory={budget}MiB"]
        return subprocess.run([sys.executable, "-c", code, source, *flags], capture_output=True, text=True)

    least = int(re.search(r"--max-memory (\d+)MiB or more", run(1).stderr)[1])
    for budget, is_serial in ((least + 64, False), (least, True)):
        ran = run(budget)
        assert json.loads(ran.stdout)["compiled"] and json.loads(ran.stdout)["peak_rss"] <= budget * MiB
        assert ("no room to compile while" in ran.stderr) == is_serial and ran.stderr.endswith("False\n")


@pytest.fixture
def library(monkeypatch):
    """Returns a function that has the library call its argument in the middle of loading."""
    from neuron_loader.backends.nxdi.application import model_class

    application = model_class(CONFIG)
    load = application.load
    return lambda call: monkeypatch.setattr(application, "load", lambda *given: (call(), load(*given)))


@pytest.mark.parametrize("fate", ["valid", "damaged", "damaged, and the library fails"])
def test_the_check_runs_beside_the_librarys_read_and_decides(source, tmp_path, library, fate):
    folder = shutil.copytree(neuron_loader.prepare(source, **OPTIONS).path, tmp_path / "copy", symlinks=True)
    checking, loading = threading.Event(), threading.Event()

    def progress(event):
        if event.message == "Checking the weights":
            checking.set()
            until(loading.is_set)

    def read():
        until(checking.is_set)
        loading.set()
        if "fails" in fate:
            raise RuntimeError("the device met a NaN")

    library(read)
    if fate == "valid":
        assert neuron_loader.load(folder, progress=progress).neuron_config.seq_len == 64
        return
    flip(folder / RANK)
    with pytest.raises(NeuronLoaderError, match=f"is damaged: {RANK}"):
        neuron_loader.load(folder, progress=progress)


def test_a_new_host_fetches_only_its_set_while_the_weights_are_on_their_way(source, bucket, tmp_path, monkeypatch):
    url = neuron_loader.prepare(source, out=f"{bucket}/model", **OPTIONS).path
    newest = neuron_loader.compile(url, max_model_len=32).path.name
    monkeypatch.setenv("NEURON_LOADER_CACHE", str(host := tmp_path / "host"))
    events = Events()

    def progress(event):
        events(event)
        for mine, other in (("Fetching the weights", "Fetching the graphs"), ("Fetching the graphs", "Fetching the w")):
            if event.message.startswith(mine):
                until(lambda other=other: events.say(other))

    assert neuron_loader.load(url, cached_only=True, progress=progress).neuron_config.seq_len == 32
    assert [path.parent.name for path in host.glob("mirrors/*/graphs/*/model.pt")] == [newest]
    assert re.search("fetching the (weights|graphs) .* beside fetching the (weights|graphs)", events[-1].message)
    assert neuron_loader.verify(url).ok
    assert neuron_loader.load(url, cached_only=True, max_model_len=64).neuron_config.seq_len == 64
