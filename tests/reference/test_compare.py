"""`compare` against a source: its figures, what it takes as a source, what it reads and what it refuses."""

import json
import shutil
import tracemalloc

import numpy as np
import pytest
from click.testing import CliRunner

from neuron_loader import InputError, compare
from neuron_loader.backends import open_model
from neuron_loader.checkpoint import open_checkpoint
from neuron_loader.cli.main import cli
from neuron_loader.paths import cache_root
from neuron_loader.reference import checkpoint, divergence, stored
from tests.reference.models import WORDS, overwrite, tiny_llama
from tests.support.checkpoints import prepare
from tests.support.computed import QUANTIZED, edit_json, factors, save_adapter
from tests.support.s3 import Prefix, bytes_fetched, intercepted

IDS = np.random.default_rng(0).integers(len(WORDS), size=40).tolist()


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text").write_text(" ".join(WORDS[token] for token in IDS))
    return tmp_path / "text"


@pytest.fixture
def source(tmp_path):
    return tiny_llama(tmp_path / "source")


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    monkeypatch.setattr(stored, "BAND_ELEMENTS", 300)
    monkeypatch.setattr(divergence, "LOGITS_AT_ONCE", 5 * len(IDS))


def run(*arguments):
    return CliRunner().invoke(cli, ["compare", *map(str, arguments)])


def log_probabilities(model):
    logits = model.feed(IDS, model.new_cache()).astype(np.float64)
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


@pytest.mark.parametrize(("layout", "quantize"), [("tnx", "f8e4m3fn"), ("nxdi", "s8")])
def test_the_figures_are_those_of_the_whole_distributions(source, text, layout, quantize):
    folder = prepare(source, layout=layout, tp=2, quantize=quantize)
    ours, theirs = map(log_probabilities, (open_model(folder), checkpoint.assemble(open_checkpoint(source))))
    kl = (np.exp(theirs) * (theirs - ours)).sum(axis=1)
    found = compare(folder, text=text)
    np.testing.assert_allclose([each.kl for each in found.positions], kl, rtol=0.01, atol=1e-8)
    assert found.kl == pytest.approx(kl.mean(), rel=1e-3) and found.kl > 0
    assert found.worst[0].position == kl.argmax()
    assert [each.top for each in found.positions] == [WORDS[token] for token in ours.argmax(axis=1)]
    assert found.top1 == np.mean(ours.argmax(axis=1) == theirs.argmax(axis=1))
    for figure, rows in ((found.perplexity, ours), (found.source_perplexity, theirs)):
        assert figure == pytest.approx(np.exp(-rows[np.arange(len(IDS) - 1), IDS[1:]].mean()), rel=1e-5)
    assert (found.ok, compare(folder, text=text, max_kl=found.kl / 2).ok) == (True, False)


def test_the_command_and_the_notebook_show_the_result(source, text):
    folder = prepare(source, tp=2, quantize="s8").path
    result = compare(folder, text=text, tokens=9)
    assert result._repr_html_().count("<rect") == result.tokens == 9
    printed = run(folder, "--text", text, "--tokens", 9, "--json")
    assert json.loads(printed.stdout[printed.stdout.index("{") :]) == result.to_json()
    passed, failed = run(folder), run(folder, "--text", text, "--max-kl", 0)
    assert (passed.exit_code, failed.exit_code) == (0, 1)
    assert "OK: " in passed.stdout and "FAILED: " in failed.stdout


def test_a_nan_fails_whatever_is_allowed(source, text):
    folder = prepare(source, tp=2).path
    overwrite(folder / "decoder_layer_0.safetensors", "pre_attn_ln_weight*1", np.float32("nan"))
    found = compare(folder, text=text, max_kl=float("inf"))
    assert not found.ok and "the folder gives logits that are not finite" in found.verdict
    assert json.loads(json.dumps(found.to_json(), allow_nan=False))["kl"] is None
    assert "the source gives" in compare(prepare(source, tp=1), folder, text=text).verdict


def test_an_adapter_is_the_recorded_source_and_its_base_another(source, text, tmp_path):
    tensors = open_checkpoint(source).tensors
    adapter = save_adapter(tmp_path / "adapter", "moved", factors(tensors, dora=True), use_dora=True)
    tuned = prepare(source, adapter=adapter, dtype="f32", tp=2)
    assert compare(tuned, text=text).kl < 1e-9
    assert compare(tuned, source, adapter=adapter, text=text).kl < 1e-9
    moved = compare(tuned, source, text=text).kl
    assert moved > 1e-6
    assert compare(tuned, prepare(source, layout="nxdi"), text=text).kl == pytest.approx(moved, rel=0.01)


@pytest.mark.parametrize("name", sorted(path.name for path in QUANTIZED.iterdir()))
def test_a_quantised_checkpoint_is_a_source(name, source, text, tmp_path):
    folder = prepare(shutil.copytree(QUANTIZED / name, tmp_path / name), tokenizer=source, dtype="f32", tp=1)
    assert compare(folder, text=text).kl < 1e-9


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["tnx", "nxdi"])
def test_from_s3_each_weight_is_read_once_and_none_is_stored(layout, source, text, bucket, tmp_path, monkeypatch):
    monkeypatch.setattr(stored, "BAND_ELEMENTS", 1 << 20)
    monkeypatch.setattr(divergence, "LOGITS_AT_ONCE", 12 * len(IDS))
    for file in source.iterdir():
        Prefix(f"{bucket}/source").write(file.name, file.read_bytes())
    local = prepare(source, layout=layout, tp=1, quantize="s8")
    expected = compare(local, text=text).kl
    prepare(f"{bucket}/source", layout=layout, tp=1, quantize="s8", out=f"{bucket}/out")
    monkeypatch.setenv("NEURON_LOADER_CACHE", str(tmp_path / "empty"))
    with intercepted() as seen:
        assert compare(f"{bucket}/out", text=text).kl == pytest.approx(expected, rel=1e-3)
    sizes = {file.name: file.stat().st_size for root in (source, local.path) for file in root.rglob("*.safetensors")}
    fetched = bytes_fetched(seen)
    assert fetched.keys() == sizes.keys()
    assert all(fetched[name] <= size + 64 for name, size in sizes.items()), (fetched, sizes)  # a look at the header
    assert not cache_root().exists()


def test_the_logits_are_never_all_held(tmp_path, monkeypatch):
    monkeypatch.setattr(stored, "BAND_ELEMENTS", 1 << 16)
    monkeypatch.setattr(divergence, "LOGITS_AT_ONCE", 1 << 17)
    folder = prepare(tiny_llama(tmp_path / "source", vocab_size=1 << 14), tp=2)
    tracemalloc.start()
    assert compare(folder, tokens=256).tokens == 256
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 256 * (1 << 14) * 4 / 2


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_changes_nothing(source, text, encoding):
    folder = prepare(source)
    expected = compare(folder, text=text)
    text.write_text(text.read_text(), encoding)
    assert compare(folder, text=text) == expected


def test_the_text_stops_at_the_last_position(tmp_path, text):
    assert compare(prepare(tiny_llama(tmp_path / "short", max_position_embeddings=7)), text=text).tokens == 7


def test_sources_that_have_changed(source, text, tmp_path):
    folder, events = prepare(source), []
    compare(folder, text=text, progress=events.append)
    assert {event.kind for event in events} == {"progress"}
    (source / "model.safetensors").touch()
    compare(folder, text=text, progress=events.append)
    assert any("written or copied after" in event.message for event in events)
    larger = tiny_llama(tmp_path / "larger", vocab_size=20)
    compare(folder, larger, text=text, progress=events.append)
    assert any("16 and 20 tokens" in event.message for event in events)
    edit_json(larger / "tokenizer.json", model={"type": "WordLevel", "vocab": {"a": 1, "b": 0}, "unk_token": "a"})
    with pytest.raises(InputError, match="makes other tokens"):
        compare(folder, larger, text=text)
    moved = source.rename(tmp_path / "moved")
    with pytest.raises(InputError, match="give --source"):
        compare(folder, text=text)
    assert compare(folder, moved, text=text).ok


@pytest.mark.parametrize(
    ("arguments", "contents", "message"),
    [
        (["--tokens", 1], None, "--tokens is 1"),
        (["--max-kl", "nan"], None, "--max-kl is nan"),
        (["--text", "absent"], None, "--text absent cannot be read"),
        ([], b"a", "fewer than two tokens"),
        ([], b"a b \xe9", "not UTF-8 at byte 4"),
        (["--seed", 1], None, "--seed has no meaning without --server"),
        (["--adapter", "a"], None, "--adapter has no meaning without --source"),
        (["--server", "localhost", "--max-kl", 1], None, "--max-kl has no meaning with --server"),
    ],
)
def test_bad_arguments(source, text, arguments, contents, message):
    if contents:
        text.write_bytes(contents)
    result = run(prepare(source).path, *(arguments or ["--text", text]))
    assert (result.exit_code, message in result.output) == (2, True), result.output
