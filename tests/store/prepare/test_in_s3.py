"""`--out s3://bucket/prefix`, against a local server."""

import functools
import json
import os
import shutil
import subprocess
import sys

import pytest

pytest.importorskip("boto3")

from botocore.exceptions import ClientError

import neuron_loader
from benchmarks.make_checkpoint import SHAPES, make_checkpoint
from neuron_loader import InputError, NeuronLoaderError
from neuron_loader.io import bucket as buckets
from neuron_loader.io import remote, s3
from neuron_loader.store.prepare import convert, in_s3
from neuron_loader.units import MiB, parse_size
from tests.support.buffers import TINY
from tests.support.checkpoints import CONFIG, contents, prepare, save, weights
from tests.support.s3 import WRITES, Killed, Prefix, intercepted, killed_before

pytestmark = pytest.mark.slow

ONE_LAYER = CONFIG | {"num_hidden_layers": 1}
SMALLEST = {"tp": 1, "layout": "nxdi"}


@pytest.fixture
def out(bucket, monkeypatch):
    monkeypatch.setattr(s3, "client", functools.cache(s3.client))  # making one takes longer than a tiny model
    return Prefix(f"{bucket}/some team/model")


@pytest.fixture
def source(tmp_path):
    folder = save(tmp_path / "source")
    (folder / "tokenizer_config.json").write_text("{}")
    (folder / "LICENSE").write_text("Be kind.")
    return folder


@pytest.fixture
def small_parts(monkeypatch):
    """Tensors of the tiny model then span several parts, and parts several tensors."""
    monkeypatch.setattr("moto.s3.models.S3_UPLOAD_PART_MIN_SIZE", 1)
    monkeypatch.setattr(buckets, "part_size", lambda size: 2500)
    monkeypatch.setattr(in_s3, "_share_budget", lambda job: (TINY, 3))


def locally(source, tmp_path, **options):
    return contents(prepare(source, out=tmp_path / "local", **{"tp": 2} | options).path)


def writes(seen):
    return [operation for operation, _ in seen if operation in WRITES]


@pytest.mark.parametrize("options", [{}, {"quantize": "s8", "tp": 4}, {"layout": "nxdi"}], ids=str)
def test_it_holds_what_a_local_folder_would(out, source, tmp_path, private_cache, small_parts, options, monkeypatch):
    monkeypatch.setattr("neuron_loader.store.prepare.job.time", lambda: 1.0)
    prepared = prepare(source, out=out.url, **{"tp": 2} | options)
    assert (prepared.path, prepared.cached) == (out.url, False)
    assert not list(private_cache.rglob("*.safetensors")) and not out.uploads()
    assert out.contents() == locally(source, tmp_path, **options)
    assert out.read("neuron_loader.json") == (tmp_path / "local/neuron_loader.json").read_bytes()
    assert out.read("LICENSE") == b"Be kind."


def test_a_repeat_is_a_hit_and_writes_nothing_even_from_a_copy_of_the_source(out, source, tmp_path):
    prepare(source, out=out.url, tp=2)
    with intercepted() as seen:
        assert prepare(source, out=f"{out.url}/", tp=2).cached
        assert prepare(shutil.copytree(source, tmp_path / "copy"), out=out.url, tp=2).cached
    assert not writes(seen)
    assert not prepare(source, out=out.url, tp=2, force=True).cached


@pytest.mark.parametrize("name", ["notes.txt", "config.json", "decoder_layer_0.safetensors", "deep/er/file"])
def test_a_prefix_with_another_s_objects_is_refused(out, source, name):
    out.write(name, b"mine")
    with intercepted() as seen, pytest.raises(InputError, match=f"holds {name}, which neuron-loader did not make"):
        prepare(source, out=out.url, tp=2, force=True)
    assert not writes(seen)


def test_a_folder_that_was_added_to_is_a_hit_but_is_not_replaced(out, source):
    Prefix(f"{out.url}-2").write("neighbour", b"x")
    out.write("", b"")  # as S3's console makes a folder
    prepare(source, out=out.url, tp=2)
    out.write("notes.txt", b"mine")
    assert prepare(source, out=out.url, tp=2).cached
    with pytest.raises(InputError, match=r"holds notes\.txt"):
        prepare(source, out=out.url, tp=4, force=True)


@pytest.mark.parametrize("lost", ["decoder_layer_1.safetensors", "LICENSE"])
def test_a_folder_that_lost_a_file_is_made_again_by_force(out, source, tmp_path, lost):
    prepare(source, out=out.url, tp=2)
    out.remove(lost)
    with pytest.raises(NeuronLoaderError, match=rf"{lost} is missing(?s:.*)force"):
        prepare(source, out=out.url, tp=2)
    prepare(source, out=out.url, tp=2, force=True)
    assert out.contents() == locally(source, tmp_path)


def test_another_folder_takes_force_which_removes_the_manifest_first_and_keeps_an_edit(out, source, tmp_path):
    prepare(source, out=out.url, tp=2)
    out.write("tokenizer_config.json", b'{"edited": true}')
    with intercepted() as seen, pytest.raises(InputError, match=rf"written once.\n.* such as {out.url}-\w{{8}}"):
        prepare(source, out=out.url, tp=2, layout="nxdi")
    assert not writes(seen)
    events = []
    with intercepted() as seen:
        prepare(source, out=out.url, tp=2, layout="nxdi", force=True, progress=events.append)
    removed = [fields["Key"] for operation, fields in seen if operation == "DeleteObject"]
    assert next(key for key in removed if ".partial/" not in key).endswith("/neuron_loader.json")
    assert any("Hosts cannot start" in event.message for event in events)
    kept = {"tokenizer_config.json.edited": b'{"edited": true}'}
    assert out.contents() == locally(source, tmp_path, layout="nxdi") | kept


def test_force_removes_nothing_if_the_new_tokenizer_is_bad(out, source):
    prepare(source, out=out.url)
    (source / "tokenizer.json").write_text('{"a": oops}')
    with intercepted() as seen, pytest.raises(InputError, match="JSON"):
        prepare(source, out=out.url, force=True)
    assert not writes(seen)


@pytest.fixture
def old_and_new(tmp_path):
    return [save(tmp_path / salt, ONE_LAYER, weights(ONE_LAYER, salt=salt)) for salt in ("old", "new")]


@pytest.mark.parametrize(
    ("operation", "name"),
    [
        ("PutObject", "uploads.json"),
        ("CompleteMultipartUpload", ""),
        ("PutObject", "config.json"),
        ("PutObject", "neuron_loader.json"),
        ("DeleteObject", "journal"),
        ("DeleteObject", "claim.json"),
    ],
)
def test_the_next_run_finishes_for_a_killed_one(out, old_and_new, tmp_path, operation, name):
    with pytest.raises(Killed), killed_before(operation, name):
        prepare(old_and_new[1], out=out.url, **SMALLEST)
    prepare(old_and_new[1], out=out.url, **SMALLEST)
    assert out.contents() == locally(old_and_new[1], tmp_path, **SMALLEST) and not out.uploads()


def test_nothing_is_adopted_from_a_folder_that_force_was_killed_removing(out, old_and_new, tmp_path):
    old, new = old_and_new
    prepare(old, out=out.url, **SMALLEST)
    with pytest.raises(Killed), killed_before("DeleteObject", ".safetensors"):
        prepare(new, out=out.url, force=True, **SMALLEST)
    with pytest.raises(InputError, match="was being removed"):
        prepare(new, out=out.url, **SMALLEST)
    prepare(new, out=out.url, force=True, **SMALLEST)
    assert out.contents() == locally(new, tmp_path, **SMALLEST)


def test_an_object_of_the_right_size_and_other_bytes_is_not_adopted(out, source):
    with pytest.raises(Killed), killed_before("PutObject", "neuron_loader.json"):
        prepare(source, out=out.url)
    out.flip("decoder_layer_0.safetensors")
    with pytest.raises(NeuronLoaderError, match=r"Nothing was published.*decoder_layer_0"):
        prepare(source, out=out.url)


def test_a_killed_run_resumes_and_sends_no_part_twice(out, source, tmp_path, small_parts, monkeypatch):
    monkeypatch.setattr(convert, "JOURNAL_EVERY", 1)
    monkeypatch.setattr(in_s3, "_BYTES_A_JOURNAL_BYTE", 4)
    with intercepted() as whole:
        prepare(source, out=f"{out.url}-whole", tp=2)
    with pytest.raises(Killed), killed_before("UploadPart", count=15):
        prepare(source, out=out.url, tp=2)
    events = []
    with intercepted() as rest:
        prepare(source, out=out.url, tp=2, progress=events.append)
    assert writes(rest).count("UploadPart") == writes(whole).count("UploadPart") - 14
    assert next(event.done for event in events if event.message == "Converting") > 0
    assert out.contents() == locally(source, tmp_path)
    assert neuron_loader.verify(out.url, source).ok


def test_another_request_clears_away_what_a_killed_run_left_only_by_force(out, source, tmp_path):
    with pytest.raises(Killed), killed_before("CompleteMultipartUpload", count=3):
        prepare(source, out=out.url, tp=2)
    with pytest.raises(InputError, match=rf"claimed by another run, for {source}(?s:.*)force"):
        prepare(source, out=out.url, tp=2, layout="nxdi")
    prepare(source, out=out.url, tp=2, layout="nxdi", force=True)
    assert out.contents() == locally(source, tmp_path, layout="nxdi") and not out.uploads()


def refusal(operation, status, code, message=""):
    return ClientError(
        {"Error": {"Code": code, "Message": message}, "ResponseMetadata": {"HTTPStatusCode": status}}, operation
    )


def test_a_completion_whose_reply_is_lost_is_seen_to_have_worked(out, source, tmp_path):
    def lose_reply(operation, fields, send):
        reply = send()
        if operation == "CompleteMultipartUpload":  # what boto3's second try is told
            raise refusal(operation, 404, "NoSuchUpload")
        return reply

    with intercepted(lose_reply):
        prepare(source, out=out.url)
    assert out.contents() == locally(source, tmp_path)


def test_s3_s_own_reason_is_passed_on(out, source):
    def deny(operation, fields, send):
        if operation in WRITES:
            raise refusal(operation, 403, "AccessDenied", "not authorized to perform: kms:GenerateDataKey")
        return send()

    with intercepted(deny), pytest.raises(InputError, match=r"PutObject .*AccessDenied: .* kms:GenerateDataKey"):
        prepare(source, out=out.url)


def test_only_whole_folders_are_listed_as_a_directory_bucket_demands(out, source, bucket):
    with intercepted() as seen:
        neuron_loader.verify(prepare(source, out=out.url))
        prepare(source, out=out.url, force=True), prepare(source)
        neuron_loader.verify(f"{bucket}/store/{neuron_loader.push_cache(f'{bucket}/store').copied[0]}")
        neuron_loader.pull_cache(f"{bucket}/store", force=True)
        neuron_loader.prune_cache(store=f"{bucket}/store", max_size=0)
    assert {fields["Prefix"][-1] for _, fields in seen if "Prefix" in fields} == {"/"}


def test_requests_and_decisions_are_logged_without_secrets(out, source, caplog):
    with caplog.at_level("DEBUG", "neuron_loader"):
        prepare(source, out=out.url)
    assert f"PutObject {out.url}/neuron_loader.json" in caplog.text and "is claimed for job" in caplog.text
    assert "dummy" not in caplog.text and "Signature" not in caplog.text


def test_a_source_that_changes_meanwhile_publishes_nothing(out, source):
    def touch(event):
        os.utime(source / "model.safetensors")

    with pytest.raises(NeuronLoaderError, match="changed while it was being read"):
        prepare(source, out=out.url, tp=2, progress=lambda event: event.done and touch(event))
    assert all(".partial/" in name for name in out.names()) and not out.uploads()


def test_a_passing_fault_at_each_kind_of_request_is_outlived(out, source, tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "FIRST_DELAY", 0.01)
    failed = set()

    def fail_once(operation, fields, send):
        if operation not in failed:
            failed.add(operation)
            raise refusal(operation, 503, "SlowDown")
        return send()

    with intercepted(fail_once):
        prepare(source, out=out.url, tp=2)
    assert failed >= WRITES and out.contents() == locally(source, tmp_path)


def test_no_object_has_more_parts_than_s3_takes():
    assert [-(-size // buckets.part_size(size)) <= 10_000 for size in (1, 80_000 * MiB, 1 << 40)] == [True] * 3


@pytest.mark.parametrize("tp", [2, 16])
def test_the_budget_is_kept_and_one_that_is_too_small_names_one_that_will_do(out, tmp_path, tp):
    config = SHAPES["llama-3-8b"] | {"num_hidden_layers": 1, "vocab_size": 2048, "intermediate_size": 2048}
    source = make_checkpoint(tmp_path / "source", config, sparse=True)
    command = [sys.executable, "-m", "neuron_loader", source, "--tp", str(tp), "--out", out.url, "--json"]
    command += ["--layout", "nxdi", "--for-vllm", "none", "--compile", "skip", "--max-memory"]
    refusal = subprocess.run([*command, "100MiB"], capture_output=True, text=True)
    assert refusal.returncode == 3 and not out.names()
    least = refusal.stderr.partition("Use --max-memory ")[2].split()[0]
    result = json.loads(subprocess.check_output([*command, least], cwd=tmp_path))
    assert result["path"] == out.url and result["peak_rss"] <= parse_size(least, "")
    assert tp > 2 or parse_size(least, "") <= 256 * MiB
    assert os.listdir(tmp_path) == ["source"]
