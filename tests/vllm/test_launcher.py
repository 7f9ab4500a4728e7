import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

import neuron_loader
from benchmarks.make_checkpoint import SHAPES, make_checkpoint
from neuron_loader import InputError, MismatchError, ResourceError, ToolchainError
from neuron_loader.io import s3
from neuron_loader.units import parse_size
from neuron_loader.vllm.command_line import read_arguments
from neuron_loader.vllm.launcher import plan_launch
from tests.doubles import nxdi
from tests.support import cases, checkpoints
from tests.vllm.fakes import with_config, write_packages

TNX = {"transformers_neuronx": "0.13"}
LOOPBACK = "--host 127.0.0.1"
NXDI = {"neuronx_distributed_inference": "0.8"}


@pytest.fixture
def model(checkpoint):
    return with_config(checkpoint, max_position_embeddings=8192)


def launch(*typed, **options):
    return plan_launch(typed, options, lambda event: None)


def vllm_sees(planned):
    return read_arguments(planned.command[4:])


@pytest.mark.parametrize(
    ("version", "packages", "added"),
    [
        ("0.4.2", TNX, ["--device neuron", "--swap-space 0"]),
        ("0.5.0.post1", TNX, ["--device neuron", "--swap-space 0", "--distributed-executor-backend mp"]),
        ("0.6.2+neuron215", TNX, ["--device neuron", "--swap-space 0", "VLLM_RPC_TIMEOUT=100000"]),
        ("0.6.6.post1", TNX, ["NEURON_ON_DEVICE_SAMPLING_DISABLED=1", "--device neuron", "--swap-space 0"]),
        ("0.10.1.1", NXDI, ["--swap-space 0"]),
        ("0.11.0", NXDI | {"vllm_neuron": "0.2"}, ["--swap-space 0", "--no-enable-prefix-caching"]),
    ],
)
def test_each_era_gets_what_it_needs(install, model, version, packages, added):
    install(vllm=version, **packages)
    shapes = ["--tensor-parallel-size 2", "--dtype bfloat16", "--max-model-len 2048", "--max-num-seqs 4"]
    assert sorted(launch(model=model).changes) == sorted([*shapes, *added, LOOPBACK])


@pytest.mark.parametrize(
    ("era", "version", "added"),
    [
        ("v0.6.x-neuron", "0.1.dev2830+g22c56ee.neuron216", ["VLLM_RPC_TIMEOUT=100000"]),
        ("neuron-2.22", "0.7.2.dev0", []),
        ("neuron-2.24", "2.24.0.0+neuron219", []),
        ("0.9.0", "2.26.1+neuron221", []),
    ],
)
def test_aws_s_builds_start_on_nxdi_alone(install, model, era, version, added):
    install(era, vllm=version, **NXDI)
    planned = launch(model=model)
    assert planned.changes[4:] == ["--device neuron", "--swap-space 0", *added, LOOPBACK]
    assert launch(model=model, for_vllm="0.7.2").changes == planned.changes
    assert planned.command[3] == "vllm.entrypoints.openai.api_server"


def test_a_build_with_two_libraries_is_steered_to_the_folder_s(install, model, monkeypatch):
    install("v0.6.x-neuron", vllm="0.1.dev2830", **TNX, **NXDI)
    folder = str(neuron_loader.prepare(model, layout="nxdi", compile="skip").path)
    assert "VLLM_NEURON_FRAMEWORK" not in launch(model=model).environ
    assert launch(model=folder).environ["VLLM_NEURON_FRAMEWORK"] == "neuronx-distributed-inference"
    monkeypatch.setenv("VLLM_NEURON_FRAMEWORK", "transformers-neuronx")
    with pytest.raises(MismatchError, match="layout"):
        launch(model=folder)


def test_a_library_that_is_too_old_for_us_yields_to_the_other(install, model):
    install("neuron-2.22", vllm="0.7.2.dev0", neuronx_distributed_inference="0.2.0", **TNX)
    assert neuron_loader.plan(model).settings.layout == "tnx"
    assert launch(model=model).environ["VLLM_NEURON_FRAMEWORK"] == "transformers-neuronx"
    assert "VLLM_NEURON_FRAMEWORK" not in launch(model=with_config(model, model_type="dbrx")).environ


def test_a_vllm_neuron_that_needs_no_files_is_started_as_it_is(install, model):
    folder = str(neuron_loader.prepare(model, compile="skip").path)
    install("vllm-neuron 0.21", vllm="0.24.0", vllm_neuron="0.24.0.1.1.0")
    events = []
    assert plan_launch([], {"model": model, "tp": 2}, events.append).changes == ["--tensor-parallel-size 2", LOOPBACK]
    assert "none of neuron-loader's files" in events[0].message
    with pytest.raises(ToolchainError, match=f"Serve {model} itself"):
        launch(model=folder)


@pytest.mark.slow
def test_a_folder_is_served_with_the_graphs_compiled_last(install, model):
    def run(*arguments):
        command = [sys.executable, "-m", "neuron_loader", *arguments, "--json"]
        return json.loads(subprocess.check_output(command, env=os.environ | nxdi.environment()))

    install(vllm="0.10.1.1", **NXDI)
    folder = str(neuron_loader.prepare(model, compile="skip", max_num_seqs=4, max_model_len=64).path)
    shapes = ["--max-num-seqs=2", "--max-model-len=256", "--prompt-buckets=32,256"]
    run("compile", folder, *shapes, '--neuron-config={"async_mode": true, "is_prefix_caching": true}')

    planned = launch(model=folder)
    assert [vllm_sees(planned)[name] for name in ("max_num_seqs", "max_model_len")] == [2, 256]
    for_the_plugin = json.loads(planned.environ["NEURON_LOADER_OPTIONS"])
    assert for_the_plugin == {"prompt_buckets": [32, 256], "neuron_config": {"async_mode": True}}
    assert launch("--max-num-seqs=3", model=folder).environ["NEURON_LOADER_OPTIONS"] == "{}"


def test_what_the_user_gave_is_passed_on_untouched(install, model, monkeypatch):
    install(vllm="0.6.2", **TNX)
    monkeypatch.setenv("VLLM_RPC_TIMEOUT", "5")
    typed = ["-tp", "1", "--max_model_len=1K", "--max-num-seq", "2", "--swap-space", "1", "--dtype", "half"]
    typed += [
        "--host",
        "0.0.0.0",
        "--device=neuron",
        "--served-model-name",
        "a",
        "b",
        "--model-loader-extra-config",
        "{}",
    ]
    planned = launch("--model", model, *typed)
    assert planned.command[4:] == [f"--model={model}", *typed]
    assert (planned.changes, planned.environ["VLLM_RPC_TIMEOUT"]) == ([], "5")


def test_values_in_a_config_file_count_as_given(install, model, tmp_path):
    install(vllm="0.6.6", **TNX)
    (tmp_path / "vllm.yaml").write_text("max-num-seqs: 9\ntensor_parallel_size: 1\nenforce-eager: true\n")
    planned = launch("--config", str(tmp_path / "vllm.yaml"), model=model)
    assert not {"--max-num-seqs", "--tensor-parallel-size"} & set(planned.command)


def test_prefix_caching_is_dropped_in_tree_and_given_a_block_size_in_vllm_neuron(install, model):
    install(vllm="0.5.0", **TNX)
    assert "--enable-prefix-caching" not in launch("--enable-prefix-caching", model=model).command
    install(vllm="0.11.0", vllm_neuron="0.2", **NXDI)
    seen = vllm_sees(launch("--enable-prefix-caching", model=model))
    assert (seen["enable_prefix_caching"], seen["block_size"], seen["num_gpu_blocks_override"]) == (True, 32, 256)
    seen = vllm_sees(launch("--enable-prefix-caching", "--block-size=16", model=model, max_model_len=128))
    assert seen["num_gpu_blocks_override"] == 32
    with pytest.raises(InputError, match="--block-size 32 must divide --max-model-len 100"):
        launch("--enable-prefix-caching", model=model, max_model_len=100)


@pytest.mark.parametrize(
    ("typed", "key"), [(["--host=0.0.0.0"], ""), (["--api-key", "k1", "k2"], ""), (["--uds=/tmp/s"], ""), ([], "k")]
)
def test_a_host_or_a_key_opens_the_server_to_others(install, model, monkeypatch, typed, key):
    install(vllm="0.11.0", vllm_neuron="0.2", **NXDI)
    monkeypatch.setenv("VLLM_API_KEY", key)
    assert "127.0.0.1" not in launch(*typed, model=model).command


def test_listening_on_loopback_is_announced(install, model):
    install(vllm="0.11.0", vllm_neuron="0.2", **NXDI)
    events = []
    plan_launch([], {"model": model}, events.append)
    assert any("Only this machine" in event.message for event in events)


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192}


@pytest.mark.parametrize(
    "typed",
    [
        ["--hf-overrides", json.dumps({"text_config": {"rope_parameters": YARN | {"rope_theta": 7e5}}})],
        [f"--rope_scaling={json.dumps(YARN)}", "--rope-theta=7e5"],
    ],
)
def test_overrides_of_rope_go_into_the_folder_that_is_served(install, model, typed):
    install(vllm="0.11.0", vllm_neuron="0.2", **NXDI)
    planned = launch(*typed, model=model)
    config = json.loads(Path(planned.model, "config.json").read_text())
    assert (config["rope_scaling"], config["rope_theta"]) == (YARN, 7e5)
    assert not {"hf_overrides", "rope_scaling", "rope_theta"} & vllm_sees(planned).keys()
    assert neuron_loader.verify(planned.model, model).ok
    assert launch(*typed, model=planned.model).model == planned.model
    with pytest.raises(MismatchError, match=r"(?s)not prepared with these overrides.*--hf-overrides .*rope_theta"):
        launch("--rope-theta=9", model=planned.model)


def test_any_other_override_is_refused(install, model):
    install(vllm="0.11.0", vllm_neuron="0.2", **NXDI)
    with pytest.raises(InputError, match="has hidden_act"):
        launch("--hf-overrides", '{"hidden_act": "gelu"}', model=model)


def test_a_model_s_own_code_is_never_passed_off_as_run(install, model):
    install(vllm="0.11.0", vllm_neuron="0.2", **NXDI)
    assert "--trust-remote-code" in launch("--trust-remote-code", model=model).command
    with_config(model, auto_map={"AutoModelForCausalLM": "modeling_x.X"})
    launch(model=model)
    with pytest.raises(InputError, match=r"modeling_x\.X"):
        launch("--trust-remote-code", model=model)


@pytest.mark.parametrize(
    "fields", [{"rope_scaling": {"rope_type": "longrope"}}, {"quantization_config": {"quant_method": "hqq"}}]
)
def test_a_model_that_the_library_gets_wrong_is_never_started(install, model, fields):
    install(vllm="0.11.0", vllm_neuron="0.2", **NXDI)
    with pytest.raises(InputError, match="NEURON_LOADER_DISABLE=1"):
        launch(model=with_config(model, **fields))


def test_a_dry_run_converts_nothing(install, model, private_cache):
    install(vllm="0.11.0", vllm_neuron="0.2", **NXDI)
    Path(model, "tokenizer.json").write_text("{}")
    planned = plan_launch([], {"model": model, "tokenizer": model}, lambda event: None, dry_run=True)
    assert vllm_sees(planned)["served_model_name"] == model
    assert not list(private_cache.glob("weights/*"))


def test_llama_3_8b_on_an_inf2_xlarge(install, tmp_path):
    install(vllm="0.4.2", **TNX)
    make_checkpoint(tmp_path / "llama", SHAPES["llama-3-8b"], sparse=True)
    given = {"model": str(tmp_path / "llama"), "instance": "inf2.xlarge"}

    # A core has 16 GiB, less a 3 GiB margin and 7 GiB of weights, at 64 KiB a token.
    with pytest.raises(ResourceError, match="largest that fit: --max-num-seqs 12 --max-model-len 8192"):
        launch("--max-num-seqs=256", "--max-model-len=8192", **given)
    assert vllm_sees(launch("--max-num-seqs=256", **given))["max_model_len"] == 384
    # Three KV caches of 32K tokens would fit, but not beside the activations of so long a prompt.
    assert vllm_sees(launch("--max-model-len=32K", **given))["max_num_seqs"] == 2


def test_a_prepared_folder_supplies_its_sizes_and_its_name(install, model):
    install(vllm="0.6.6", **TNX)
    stored = {"tp": 1, "dtype": "f16", "max_num_seqs": 3, "max_model_len": 64}
    folder = str(neuron_loader.prepare(model, compile="skip", **stored).path)
    seen = vllm_sees(launch(model=folder))
    names = "tensor_parallel_size", "dtype", "max_num_seqs", "max_model_len", "served_model_name"
    assert [seen[name] for name in names] == [1, "float16", 3, 64, folder]
    with pytest.raises(MismatchError, match="tp = 1, but tp = 2"):
        launch("-tp", "2", model=folder)
    assert f"--served-model-name {folder} {model}" in launch(model=folder).changes
    shutil.rmtree(model)  # as on a host other than the one that prepared it
    assert model not in launch(model=folder).command


def test_our_options_reach_vllm_and_the_plugin(install, tmp_path):
    install(vllm="0.6.6", **TNX)
    model = str(cases.source_of("tnx/llama-vllm-0.6-s8-tp2", tmp_path / "source"))
    planned = launch(model=model, quantize="f8e4m3fn", neuron_config='{"on_device_generation": null}', max_memory="1G")
    assert vllm_sees(planned)["quantization"] == "neuron_quant"
    assert planned.environ["NEURON_QUANT_DTYPE"] == "f8e4m3fn"
    assert planned.environ["NEURON_ON_DEVICE_SAMPLING_DISABLED"] == "1"
    assert json.loads(planned.environ["NEURON_LOADER_OPTIONS"])["max_memory"] == parse_size("1G", "")


def test_a_model_that_we_cannot_convert_is_still_launched(install, model):
    install(vllm="0.10.1.1", **NXDI)
    events = []
    planned = plan_launch([], {"model": with_config(model, model_type="dbrx")}, events.append)
    assert planned.model == model
    assert "own loader" in events[0].message


def test_without_a_neuron_back_end_the_load_format_is_used(install):
    install(vllm="0.35.0")
    assert launch("--port", "1", model="org/model", tp=2).command[4:] == [
        *("serve", "org/model", "--port", "1", "--tensor-parallel-size", "2", "--load-format", "neuron_loader"),
        *LOOPBACK.split(),
    ]


@pytest.mark.parametrize(
    ("packages", "typed", "options", "error", "message"),
    [
        ({}, [], {}, ToolchainError, "vLLM is not installed"),
        ({"vllm": "0.6.6"}, [], {}, ToolchainError, "needs transformers-neuronx"),
        ({"vllm": "0.1.dev2830", **TNX}, [], {}, ToolchainError, "older than 0.4.2"),
        ({"vllm": "0.6.6", **TNX}, ["-tp", "4"], {"tp": 2}, InputError, "--tensor-parallel-size is 4"),
        ({"vllm": "0.6.6", **TNX}, ["--model=other"], {}, InputError, "--model is other"),
        ({"vllm": "0.6.6", **TNX}, ["--max-model-len", "long"], {}, InputError, "--max-model-len"),
        ({"vllm": "0.6.6", **TNX}, [], {"for_vllm": "none"}, InputError, "for-vllm"),
        ({"vllm": "0.9.0", **TNX, **NXDI}, [], {"layout": "tnx"}, InputError, "will use nxdi"),
        ({"vllm": "0.9.0", **NXDI}, ['--override-neuron-config={"fuse_qkv": true}'], {}, InputError, "no option"),
        ({"vllm": "0.35.0"}, [], {"quantize": "s8"}, InputError, "quantize would do nothing"),
    ],
)
def test_refusals(install, model, packages, typed, options, error, message):
    install(**packages)
    with pytest.raises(error, match=message):
        launch(*typed, model=model, **options)


@pytest.fixture
def start(model, tmp_path):
    """Runs the real command, with a script for vLLM's server."""

    def run(script):
        write_packages(tmp_path, {"vllm": "__version__ = '0.4.2'", "vllm.entrypoints.openai": ""})
        write_packages(tmp_path, {"transformers_neuronx": "__version__ = '0.13'"})
        (tmp_path / "vllm/entrypoints/openai/api_server.py").write_text(script)
        command = [sys.executable, "-m", "neuron_loader", "serve", model, "--", "--port=1"]
        variables = os.environ | {"PYTHONPATH": str(tmp_path)}
        return subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    return run


def test_the_exit_status_is_the_server_s(start, model):
    server = start("import sys; print(*sys.argv[1:3]); sys.exit(7)")
    stdout, stderr = server.communicate()
    assert (server.returncode, stdout) == (7, f"--model={model} --port=1\n")
    assert "--device neuron" in stderr


def test_signals_reach_the_server(start):
    with start(
        "import signal, sys, time; signal.signal(15, lambda *_: sys.exit(9)); print(flush=True); time.sleep(60)"
    ) as server:
        server.stdout.readline()
        server.send_signal(signal.SIGTERM)
    assert server.returncode == 9


def test_a_model_in_s3_is_prepared_first_and_keeps_its_name(install, model, bucket):
    install(vllm="0.6.6", **TNX)
    for file in Path(model).iterdir():
        s3.client().upload_file(str(file), bucket.removeprefix("s3://"), f"model/{file.name}")
    seen = vllm_sees(launch(model=f"{bucket}/model"))
    assert seen["served_model_name"] == f"{bucket}/model"
    neuron_loader.verify(seen["model"], model)


def test_a_prepared_folder_in_s3_is_served_from_its_mirror_under_its_url(install, model, bucket, private_cache):
    install(vllm="0.6.6", **TNX)
    url = neuron_loader.prepare(model, out=f"{bucket}/prepared", tp=2, compile="skip").path
    planned = launch(model=url)
    mirror = Path(vllm_sees(planned)["model"])
    assert mirror.parent == private_cache / "mirrors" and (mirror / "config.json").is_file()
    assert f"--served-model-name {url} {model}" in planned.changes and not list(mirror.glob("*.safetensors"))


@pytest.mark.slow
def test_the_weights_are_fetched_while_vllm_starts(install, model, bucket):
    install(vllm="0.11.0", vllm_neuron="0.2", **NXDI)
    url = neuron_loader.prepare(model, out=f"{bucket}/prepared", tp=2, compile="skip").path
    before = psutil.Process().children()
    mirror = Path(launch(model=url).model)
    [fetcher] = [child for child in psutil.Process().children() if child not in before]
    assert fetcher.wait(300) == 0 and len(list(mirror.glob("weights/*.safetensors"))) == 2


@pytest.mark.parametrize(("typed", "mode"), [("", "auto"), ("--enable-prefix-caching", "skip")])
def test_a_model_that_is_converted_first_is_compiled_meanwhile(install, model, monkeypatch, typed, mode):
    def prepare(source, compile="auto", **options):
        asked.append((compile, options.get("no_fallback")))
        return neuron_loader.prepare(source, compile="skip", **options)

    asked = []
    install(vllm="0.11.0", vllm_neuron="0.2", **NXDI)
    monkeypatch.setattr("neuron_loader.vllm.launcher.prepare", prepare)
    launch(typed, model=model, adapter="none", no_fallback=True)
    assert asked == [(mode, True if mode == "auto" else None)]


@pytest.mark.parametrize("told_by", ["us", "vllm", "the folder"])
def test_vllm_and_the_plugin_expect_the_same_draft(install, tmp_path, told_by):
    install(vllm="0.11.0", vllm_neuron="0.2", **NXDI)
    target, draft = (str(checkpoints.save(tmp_path / name)) for name in ("target", "draft"))
    theirs = {"method": "eagle", "model": draft, "num_speculative_tokens": 3}
    options = {"draft": draft, "neuron_config": {"speculation_length": 3, "mlp_kernel_enabled": True}}
    if told_by == "vllm":
        planned = launch("--speculative-config", json.dumps(theirs), model=target)
        assert (planned.model, vllm_sees(planned)["speculative_config"]) == (target, theirs)
        return
    folder = neuron_loader.prepare(target, compile="skip", **options).path
    planned = launch(model=target, **options) if told_by == "us" else launch(model=str(folder))
    assert planned.model == str(folder)
    assert vllm_sees(planned)["speculative_config"] == theirs | {"model": str(folder / "draft")}
    assert json.loads(planned.environ["NEURON_LOADER_OPTIONS"])["neuron_config"] == options["neuron_config"]
