"""`compare --server`, against a small server of our own that can be given the faults which real ones have."""

import json
import shutil
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from neuron_loader import InputError, NeuronLoaderError, compare
from neuron_loader.backends import open_model
from neuron_loader.checkpoint import open_checkpoint
from neuron_loader.cli.main import cli
from neuron_loader.reference import checkpoint
from neuron_loader.reference.client import Answer, Request
from neuron_loader.reference.judging import ROUNDING, judge
from neuron_loader.reference.text import open_tokenizer
from neuron_loader.reference.traffic import prompt_lengths
from neuron_loader.store.formats.manifest import is_prepared
from tests.reference.models import WORDS, downloaded, tiny_llama
from tests.support.checkpoints import prepare
from tests.support.computed import edit_tensors
from tests.support.downloads import SMOLLM

LENGTH = 40


class Server(ThreadingHTTPServer):
    """Decodes with a checkpoint or a folder. `meddle` may change a request's fields, or return a reply."""

    def __init__(self, source, meddle, key, tells_ids):
        super().__init__(("127.0.0.1", 0), Handler)
        self.model = open_model(source) if is_prepared(source) else checkpoint.assemble(open_checkpoint(source))
        self.meddle, self.key = meddle, key
        self.tells_ids, self.lock, self.chance = tells_ids, threading.Lock(), np.random.default_rng(0)

    def answer(self, fields):
        if fields.get("return_token_ids") and not self.tells_ids:
            return 400, {"message": "Extra inputs are not permitted: return_token_ids"}
        assert len(fields["prompt"]) + fields["max_tokens"] <= LENGTH
        if reply := self.meddle(fields):
            return reply
        cache, fed, ids = self.model.new_cache(), fields["prompt"], []
        for _ in range(fields["max_tokens"]):
            best = np.argsort(-self.model.feed(fed, cache)[-1])
            fed = [int(self.chance.choice(best[: fields.get("top_k", 1)]))]
            ids += fed
        text = "".join(f" {WORDS[token]}" for token in ids)
        return 200, {"choices": [{"text": text, "token_ids": ids if self.tells_ids else None}]}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(200 if self.path == "/v1/models" else 404, {"data": [{"id": "tiny", "max_model_len": LENGTH}]})

    def do_POST(self):
        with self.server.lock:
            self.reply(*self.server.answer(json.loads(self.rfile.read(int(self.headers["Content-Length"])))))

    def reply(self, status, body):
        is_allowed = self.server.key is None or self.headers["Authorization"] == f"Bearer {self.server.key}"
        self.send_response(status if is_allowed else 401)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *arguments):
        pass


@contextmanager
def serving(source, meddle=lambda fields: None, key=None, tells_ids=True):
    with Server(source, meddle, key, tells_ids) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def source(tmp_path):
    """A model whose every token depends on its context, with a window."""
    path, chance = tiny_llama(tmp_path / "source", model_type="mistral", sliding_window=20), np.random.default_rng(0)

    def lively(tensor):
        return np.float32(chance.normal(0, 0.3, tensor.shape) if tensor.ndim == 2 else np.ones(tensor.shape))

    edit_tensors(path / "model.safetensors", lambda tensors: {name: lively(each) for name, each in tensors.items()})
    return path


@pytest.fixture
def folder(source):
    return prepare(source, layout="nxdi", tp=2, dtype="f32", max_model_len=16).path


@pytest.fixture
def check(folder, tmp_path):
    (tmp_path / "text").write_text(" ".join(np.random.default_rng(0).choice(list(WORDS), 200)))
    return lambda url, **keywords: compare(folder, server=url, text=tmp_path / "text", **keywords)


@pytest.mark.parametrize("tells_ids", [True, False])
def test_a_right_server_passes(source, check, tells_ids):
    sent, events = [], []
    with serving(source, sent.append, tells_ids=tells_ids) as url:
        found = check(f"{url}/v1/", progress=events.append)
    assert (found.ok, found.top1, found.refused, found.requests) == (True, 1, 0, len(sent))
    assert found.tokens == sum(fields["max_tokens"] for fields in sent)
    assert {1, 21, LENGTH - 8} <= {len(fields["prompt"]) for fields in sent}
    assert "before the server takes traffic" in events[0].message


def lose_a_lone_token(fields):
    if len(fields["prompt"]) == 1:
        fields["prompt"] = [(fields["prompt"][0] + 1) % len(WORDS)]


def lose_the_end_past_the_window(fields):
    fields["prompt"] = fields["prompt"][:20]


def leak_settings():
    """Once a client has sampled, everyone does."""
    kept = {}

    def meddle(fields):
        kept.update({"top_k": fields["top_k"]} if "top_k" in fields else {})
        fields.update(kept)

    return meddle


@pytest.mark.parametrize("tells_ids", [True, False])
@pytest.mark.parametrize(
    ("make_fault", "is_affected"),
    [
        (lambda: lose_a_lone_token, lambda wrong: len(wrong.prompt) == 1),
        (lambda: lose_the_end_past_the_window, lambda wrong: len(wrong.prompt) > 20),
        (leak_settings, lambda wrong: "greedy" in wrong.request and "under traffic" in wrong.request),
        (lambda: lambda fields: fields.update(top_k=1), lambda wrong: "given the greedy token" in wrong.cause),
        (lambda: lambda fields: "top_k" in fields and fields.update(top_k=16), lambda wrong: "5 best" in wrong.cause),
        (lambda: lambda fields: (500, "It died"), lambda wrong: "answered 500" in wrong.cause),
    ],
)
def test_a_fault_is_found_where_it_is(source, check, make_fault, is_affected, tells_ids):
    with serving(source, make_fault(), tells_ids=tells_ids) as url:
        found = check(url)
    assert not found.ok and all(map(is_affected, found.wrong)), found.wrong
    assert all(wrong.position >= len(wrong.prompt) for wrong in found.wrong)


def test_many_near_misses_are_no_rounding(source, check, monkeypatch):
    monkeypatch.setitem(ROUNDING, "f32", 2)  # so that no single token is wrong
    with serving(source, lambda fields: fields.update(top_k=5)) as url:
        [wrong] = check(url).wrong
    assert "which rounding does not explain" in wrong.cause


def test_the_command_names_the_request_and_position(source, folder):
    with serving(source, lose_a_lone_token) as url:
        result = CliRunner().invoke(cli, ["compare", str(folder), "--server", url])
    assert result.exit_code == 1 and "greedy, a 1-token prompt, alone: at position " in result.stdout


def swap_ranks(folder):
    first, second = sorted(folder.glob("weights/*"))
    spare = first.rename(folder / "spare")
    second.rename(first)
    spare.rename(second)
    return folder


def test_a_server_whose_own_copy_has_swapped_rank_files_fails(folder, check, tmp_path):
    with serving(swap_ranks(shutil.copytree(folder, tmp_path / "copy"))) as url:
        found = check(url)
    assert len(found.wrong) > found.requests / 2


def test_swapped_rank_files_are_refused(source, folder, check):
    swap_ranks(folder)
    with serving(source) as url, pytest.raises(NeuronLoaderError, match="files were swapped: weights/tp0"):
        check(url)


def test_refusals_are_counted_and_are_no_pass_alone(source, check):
    with serving(source, lambda fields: "top_k" in fields and (400, "greedy only")) as url:
        found = check(url)
    assert (found.ok, found.refused) == (True, 8)
    with serving(source, lambda fields: (400, "no")) as url, pytest.raises(InputError, match="refused every greedy"):
        check(url)


def test_the_api_key_is_sent_and_never_shown(source, check, monkeypatch):
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    with serving(source, lambda fields: (500, "bad day for opensesame"), key="opensesame") as url:
        for key, message in ((None, "wants an API key"), ("other", "refuses the API key")):
            with pytest.raises(InputError, match=message):
                check(url, api_key=key)
        monkeypatch.setenv("VLLM_API_KEY", "opensesame")
        shown = json.dumps(check(url).to_json())
    assert "bad day" in shown and "opensesame" not in shown


def test_addresses_that_are_no_server(source, check):
    with serving(source) as url, pytest.raises(InputError, match="answered 404"):
        check(f"{url}/elsewhere")
    with pytest.raises(NeuronLoaderError, match="does not answer"):
        check(url)
    with pytest.raises(InputError, match="not a plain HTTP address"):
        check("ftp://127.0.0.1")


def test_prompts_lie_at_every_edge_and_past_the_window():
    lengths = prompt_lengths(8192, 300, buckets=[100], windows=[4096])
    assert lengths == [1, 2, 96, 100, 101, 124, 128, 129, 252, 256, 257, 300, 4092, 4097, 4224]


def test_a_position_that_is_sensitive_to_rounding_is_no_false_alarm():
    """NxD Inference's bf16 graphs gave these answers to "?.", where the second token may become an attention sink."""
    source = Path(downloaded(SMOLLM))
    model, tokenizer = checkpoint.assemble(open_checkpoint(source)), open_tokenizer(source)

    def wrong_positions(*answers):
        return [wrong.position for wrong in judge(model, tokenizer, answers, "bf16", None).wrong]

    greedy, sampling = Request((47, 30), 3), Request((47, 30), 2, top_k=5)
    assert wrong_positions(Answer(greedy, "", (284, 260, 550)), Answer(sampling, "", (30, 376))) == []
    prompt = tuple(tokenizer.encode("The capital of France is").ids)
    sixth = np.argsort(model.feed(prompt, model.new_cache())[-1])[-6]
    assert wrong_positions(Answer(Request(prompt, 1), "", (int(sixth),))) == [len(prompt)]


def test_text_that_was_spelt_in_unusual_tokens_is_no_false_alarm(tmp_path):
    """This model can only say " Par" and then "is", which the tokenizer would spell as one token."""
    tokenizer = open_tokenizer(tmp_path.joinpath(downloaded(SMOLLM)))
    [start], [par], [rest] = (tokenizer.encode(text).ids for text in ("a", " Par", "is"))
    source = tiny_llama(tmp_path / "source", vocab_size=49152)

    def scripted(tensors):
        tensors = {name: np.full(each.shape, each.ndim == 1, np.float32) for name, each in tensors.items()}
        tensors["model.embed_tokens.weight"][[start, par], [0, 1]] = tensors["lm_head.weight"][[par, rest], [0, 1]] = 1
        return tensors

    edit_tensors(source / "model.safetensors", scripted)
    model = checkpoint.assemble(open_checkpoint(source))
    for text, wrong in ((" Paris", 0), (" London", 1)):
        assert len(judge(model, tokenizer, [Answer(Request((start,), 2), text)], "f32", None).wrong) == wrong
