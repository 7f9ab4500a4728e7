import gzip
import io
import json
import random
import shlex
import tracemalloc

import pytest

from neuron_loader.doctor.logs import diagnose_log
from neuron_loader.doctor.rules import RULES

START = (
    "INFO 06-03 10:00:01 llm_engine.py:100] Initializing an LLM engine (v0.4.2) with config: "
    "model='meta-llama/Meta-Llama-3-8B', speculative_model='org/draft', tensor_parallel_size=2, "
    "draft_tensor_parallel_size=1, served_model_name=other\n"
)
HALFWAY = "Loading checkpoint shards:   0%|    | 0/4 [00:00<?]\rLoading checkpoint shards:  50%|██  | 2/4 [00:41<00:41]"
LOADED = "\rLoading checkpoint shards: 100%|████| 4/4 [01:22<00:00]\n"
SERVING = "INFO:     Uvicorn running on http://0.0.0.0:8000 (Press CTRL+C to quit)\n"
PREPARE = "neuron-prep meta-llama/Meta-Llama-3-8B --tp 2"
ENTRY = "/mnt/cache/neuronxcc-2.14.227.0/MODULE_0a1b+39f12043"

SAMPLES = {
    "killed-loading-shards": f"{HALFWAY}Killed",
    "killed-tracing": "INFO:Neuron:generating HLO: context_encoding_model\nKilled\n",
    "killed": "run.sh: line 3:  4021 Killed                  python serve.py",
    "disk-full": "OSError: [Errno 28] No space left on device",
    "device-hidden": "ERROR  TDRV:tdrv_get_dev_info      No neuron device available",
    "device-memory": "ERROR  TDRV:dmem_alloc_internal    Failed to alloc DEVICE memory: 1073741824",
    "tp-unsupported": "NRT:nrt_load_collectives  Unsupported topology. Supported number of Neuron Cores is 1, 2, 8",
    "placeholder-package": "ImportError: WRONG PACKAGE. Please install the package from Neuron Repository",
    "compiler-needs-libxml2": "walrus_driver: libxml2.so.2: cannot open shared object file",
    "compiler-killed": "2024-06-03T10:11:12Z [F137] neuronx-cc was forcibly killed",
    "compiler-hbm": "[XCG815] Estimated peak HBM usage exceeds 16GB",
    "compiler-too-many-instructions": "Too many instructions after unroll for function sg0000 !",
    "compiler-crashed": "[F134] neuronx-cc terminated abnormally",
    "sdk-cache-failure": f"ERROR ||NEURON_CC_WRAPPER||: Got a cached failed neff at {ENTRY}/model.neff.",
    "sdk-cache-lock": f"Another process must be compiling {ENTRY}/model.hlo_module.pb, been waiting for: 9.0 minutes",
    "triton-too-old": "ImportError: cannot import name 'default_dump_dir' from 'triton.runtime.cache'",
    "torch-infer-schema": "TypeError: infer_schema() takes 1 positional argument but 2 were given",
    "torch-impl-abstract": "ImportError: cannot import name 'impl_abstract' from 'torch.library'",
    "vllm-model-import": "ValueError: Model architectures ['LlamaForCausalLM'] failed to be inspected.",
    "vllm-rpc-timeout": "RuntimeError: Engine loop has died",
    "vllm-swap-space": "ValueError: Too large swap space. 16.00 GiB out of the 15.30 GiB total CPU memory",
    "vllm-swap-warning": "WARNING config.py:405] Possibly too large swap space. 8.00 GiB out of the 15.30 GiB",
    "vllm-no-backend": "RuntimeError: Failed to infer device type",
    "vllm-needs-ray": "ValueError: Unable to load Ray which is required for multi-node inference",
    "vllm-cache-operations": "AssertionError: Cache operations are not supported for Neuron backend.",
    "vllm-framework-variable": "AssertionError: Specified framework transformers-neuronx is not installed",
    "vllm-block-size": "    assert len(block_table) == 1\nAssertionError",
    "vllm-needs-max-model-len": "TypeError: unsupported operand type(s) for //: 'int' and 'NoneType'",
    "vllm-prefix-caching": "AssertionError: When prefix caching is enabled, block_size must be set",
    "plugin-broken": "ERROR __init__.py:52] Failed to load plugin neuron_loader",
}


def diagnose(log):
    return diagnose_log(io.BufferedReader(io.BytesIO(log.encode() if isinstance(log, str) else log)))


def ids(log):
    return [finding.id for finding in diagnose(log)]


FORMS = {
    "plain": lambda text: text,
    "coloured": lambda text: "".join(f"\x1b[1;31m{word}\x1b[0m " for word in text.split(" ")),
    "prefixed": lambda text: "".join(f"web-1  | (Engine pid=7) {line}\n" for line in text.split("\n")),
    "docker-json": lambda text: "".join(json.dumps({"log": f"\x1b[36m{it}\n"}) + "\n" for it in text.split("\n")),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "gzipped": lambda text: gzip.compress(text.encode()),
    "binary-noise": lambda text: b"\x00\xff\xfe\x80\n" + text.encode(),
}


def test_every_rule_with_a_text_has_a_sample():
    assert {rule.id for rule in RULES.values() if rule.texts} <= set(SAMPLES)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("rule", SAMPLES)
def test_each_rule_in_each_form_of_log(rule, form):
    assert ids(FORMS[form](SAMPLES[rule])) == [rule]


@pytest.mark.parametrize(
    "ending",
    [
        "Killed\n",
        "\nzsh: killed     python -m vllm.entrypoints.openai.api_server\n",
        "\nTraceback (most recent call last):\nCalledProcessError: Command '['x']' died with <Signals.SIGKILL: 9>.",
        "\nvllm-1 exited with code 137\n",
        "\n    Reason:       OOMKilled\n",
        "\nERROR failed (exitcode: -9) local_rank: 0\n",
        "\nvllm.service: Main process exited, code=killed, status=9/KILL\n",
        f"{LOADED}Killed\n",
        "",
        f"\n{START}{HALFWAY}",
    ],
)
@pytest.mark.parametrize("form", FORMS)
def test_a_kill_while_loading_shards_gives_the_command(ending, form):
    [finding] = diagnose(FORMS[form](START + HALFWAY + ending))
    assert (finding.id, finding.fix) == ("killed-loading-shards", PREPARE)


@pytest.mark.parametrize(
    ("arguments", "fix"),
    [
        ("Command '['python', '--model=org/m', '--tensor-parallel-size=8']'", "org/m --tp 8"),
        ("Command '['python', '--model', 'org/m', '--tensor-parallel-size', '8']'", "org/m --tp 8"),
        ("$ vllm serve org/m -tp 8 --served-model-name x --max-model-len 4", "org/m --tp 8"),
        ("non-default args: {'model': '/data/my model', 'tensor_parallel_size': 8}", "'/data/my model' --tp 8"),
        ("args: Namespace(model='m; echo $HOME', tensor_parallel_size=1)", "'m; echo $HOME' --tp 1"),
        ("neuronx-cc --model-type=transformer", "MODEL --tp N"),
    ],
)
def test_model_and_tp_are_read_wherever_they_stand(arguments, fix):
    for log in (f"{arguments}\n{HALFWAY}Killed\n", f"{HALFWAY}Killed\n{arguments}\n"):
        assert diagnose(log)[0].fix == f"neuron-prep {fix}"


def test_the_model_is_that_of_the_run_that_was_killed():
    other = START.replace("meta-llama/Meta-Llama-3-8B", "org/small") + HALFWAY + LOADED + SERVING
    [finding] = diagnose(f"{other}{START}{HALFWAY}Killed\n{other}")
    assert (finding.fix, finding.line) == (PREPARE, 5)


def test_a_healthy_log_yields_nothing():
    harmless = (
        "FutureWarning: `torch.library.impl_abstract` was renamed to `torch.library.register_fake`.\n"
        "WARNING Failed to import Ray with ModuleNotFoundError\n"
        f"Another process must be compiling {ENTRY}/model.hlo_module.pb\nUsing a cached neff at {ENTRY}\n"
        '"OOMKilled": false,\n'
    )
    request = "INFO Received request cmpl-1: prompt: 'Why does it say Engine loop has died and Killed\\n'\n"
    assert ids(START + HALFWAY + LOADED + harmless + SERVING + request) == []
    assert ids(START + HALFWAY + LOADED) == []
    assert ids("") == []


def test_other_ends_are_not_blamed_on_the_load():
    assert ids(f"{START}{HALFWAY}{LOADED}{SERVING}Killed\n") == ["killed"]
    assert ids(f"{START}{HALFWAY}\nTraceback (most recent call last):\nKeyboardInterrupt\n") == []


def test_root_causes_come_before_symptoms_and_warnings():
    written = ["vllm-swap-warning", "vllm-model-import", "vllm-no-backend", "torch-infer-schema"]
    assert ids("\n".join(SAMPLES[rule] for rule in written)) == [
        "torch-infer-schema",
        "vllm-model-import",
        "vllm-no-backend",
        "vllm-swap-warning",
    ]


def test_a_paste_that_wrapped_and_got_curly_quotes():
    assert ids("ImportError: cannot import\nname \u2018default_dump_dir\u2019 from") == ["triton-too-old"]


def test_the_fix_names_the_cache_that_the_log_names():
    assert shlex.split(diagnose(SAMPLES["sdk-cache-lock"])[0].fix)[:2] == ["find", "/mnt/cache"]


def test_evidence_holds_no_secret_or_control_code():
    token = "hf_" + "a" * 34
    [finding] = diagnose(f"\x07['--api-key', 'opensesame', '{token}']' died with <Signals.SIGKILL: 9>.")
    assert finding.evidence == "\\x07['--api-key', '***', '***']' died with <Signals.SIGKILL: 9>."


def test_a_large_log_is_read_in_bounded_memory():
    filler = "INFO 06-03 10:00:02 metrics.py:334] nothing of note happened in this step\n" * 200_000
    log = (START + filler + "x" * 8_000_000 + f"\n{HALFWAY}Killed\n").encode()
    tracemalloc.start()
    [finding] = diagnose(log)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (finding.fix, finding.line) == (PREPARE, 200_003)
    assert peak < len(log) * 0.7


def test_mangled_logs_give_only_printable_findings():
    whole, rng = (START + "\n".join(SAMPLES.values())).encode(), random.Random(0)
    for _ in range(100):
        log = bytearray(whole[rng.randrange(200) : -rng.randrange(1, 500)])
        for _ in range(40):
            log[rng.randrange(2, len(log))] = rng.randrange(256)
        findings = diagnose(bytes(log))
        assert findings and all((finding.evidence + finding.fix).isprintable() for finding in findings)
