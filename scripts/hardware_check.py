#!/usr/bin/env python3
"""Take a model through prepare, compile, load and vLLM on a Neuron instance, and write a report for a bug tracker.

That is done for each installed Neuron library and each small model that it runs. The first model also goes through with
an adapter, and with --s3 from a bucket. Each stage runs in a watched process of its own. The device's tokens are held
to the CPU model's: those of `load` to `generate`, and those of vLLM by `compare --server`.
The exit status is 0 only if every stage that could run passed.
"""

import argparse
import json
import os
import platform
import re
import socket
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import neuron_loader
from neuron_loader.backends import BACKENDS
from neuron_loader.checkpoint.opening import open_as_stored
from neuron_loader.compiling.supervisor import Job, run_watched
from neuron_loader.host.instances import device_files, find_instance
from neuron_loader.host.memory import memory_limit, peak_rss
from neuron_loader.host.packages import installed_version
from neuron_loader.host.sdk import PACKAGES
from neuron_loader.host.vllm_eras import installed_vllm
from neuron_loader.reference.text import open_tokenizer
from neuron_loader.units import format_duration, format_size

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OTHERS = {
    "Qwen/Qwen2.5-0.5B-Instruct": "qwen2",
    "Qwen/Qwen3-0.6B": "qwen3",
    "ibm-granite/granite-4.0-350m": "granitemoehybrid",
    "Qwen/Qwen3.5-0.8B": "qwen3_5_text",
    "google/gemma-4-E2B-it": "gemma4_text",
}
"""More models and their families: with biases on Q, K and V, with norms on heads, and three for our own decoder."""
# Each is a dtype, a length, the tokens to generate, and the longest prompt for the server, which is just past a bucket.
# bf16 may rightly part from the f32 reference after a few tokens, and the CPU reads the whole model for each.
SMALL, LARGE = ("f32", 256, 8, 257), ("bf16", 2048, 2, 257)
OWN_SHAPES = {"google/gemma-4-E2B-it": ("bf16", 1024, 2, 520)}  # past its window
LARGE_MODEL = "meta-llama/Meta-Llama-3-8B"
PROMPT = "The capital of France is"
RANK = 8
SECRET_NAME = re.compile("TOKEN|SECRET|PASSWORD|CREDENTIAL|_KEY", re.IGNORECASE)
SECRET_SHAPE = re.compile(r"hf_[A-Za-z0-9]{20,}|A[KS]IA[A-Z0-9]{16}|(?<=://)[^/\s@]+(?=@)|(?<=\?)\S+=\S+")


# Each stage takes what is known so far about one model, and returns what it adds.


def adapter(known):
    """A random LoRA on the matrices of the first layer."""
    from safetensors.numpy import save_file

    draw, factors = np.random.default_rng(0), {}
    for name, tensor in open_as_stored(known["model"]).tensors.items():
        if ".0." in name and len(tensor.shape) == 2:
            module, (rows, columns) = name.removesuffix(".weight"), tensor.shape
            factors[module] = draw.normal(0, 0.05, (RANK, columns)), draw.normal(0, 0.05, (rows, RANK))
    folder = Path(known["adapter"])
    folder.mkdir()
    tensors = {
        f"base_model.model.{module}.lora_{half}.weight": values.astype(np.float32)
        for module, pair in factors.items()
        for half, values in zip("AB", pair, strict=True)
    }
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": list(factors)}
    (folder / "adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": known["model"]}))
    return {"model": str(folder), "detail": f"rank {RANK} on {len(factors)} matrices"}


def prepare(known):
    options = {name: known.get(name) for name in ("out", "layout", "tp", "dtype", "max_model_len")}
    prepared = neuron_loader.prepare(known["model"], compile="skip", for_vllm="none", **options)
    return {"folder": known.get("out") or str(prepared.path), "detail": "already there" if prepared.cached else ""}


def reference(known):
    """Hold the folder to its source, and find the tokens that the device should give."""
    compared = neuron_loader.compare(known["folder"], tokens=64)
    if not compared.ok:
        return {"outcome": "FAILED", "broken": True, "detail": compared.verdict}
    generated = neuron_loader.generate(known["folder"], PROMPT, max_new_tokens=known["new_tokens"])
    prompt = open_tokenizer(Path(known["folder"])).encode(PROMPT).ids
    detail = f"{generated.text!r}; KL divergence from the source {compared.kl:.2g}"
    return {"prompt": prompt, "tokens": generated.token_ids, "detail": detail}


def compile_graphs(known):
    graphs = neuron_loader.compile(known["folder"], **shapes(known)).graphs
    peaks = (f"{graph.name}: {'cached' if graph.cached else format_size(graph.peak_memory)}" for graph in graphs)
    return {"detail": ", ".join(peaks), "compiler_peak": max(graph.peak_memory for graph in graphs)}


def load(known):
    import torch

    model = neuron_loader.load(known["folder"], cached_only=True, **shapes(known))
    prompt = torch.tensor([known["prompt"]])
    length = prompt.shape[1] + len(known["tokens"])
    plain = {"repetition_penalty": 1.0}  # Qwen's generation_config.json has one
    if hasattr(model, "sample"):
        output = model.sample(prompt, length, top_k=1, **plain)
    else:
        mask = torch.ones_like(prompt)
        output = model.generate(prompt, attention_mask=mask, max_length=length, do_sample=False, **plain)
    return same_tokens(output[0, prompt.shape[1] :].tolist(), known["tokens"])


def vllm(known):
    if not (found := installed_vllm()):
        return {"outcome": "skipped", "detail": "vLLM is not installed"}
    if known["layout"] not in found.era.layouts:
        return {"outcome": "skipped", "detail": f"{found} does not use this library"}
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "neuron_loader", "serve", known.get("out") or known["model"], "--tp", known["tp"]]
    command += ["--layout", known["layout"], "--dtype", known["dtype"], "--max-model-len", known["max_model_len"], "--"]
    command += ["--host", "127.0.0.1", "--port", port, "--served-model-name", "checked"]
    server = subprocess.Popen(list(map(str, command)))  # the supervisor ends it with this stage
    while not is_listening(port):
        if server.poll() is not None:
            sys.exit(server.returncode or 1)
        time.sleep(1)
    compared = neuron_loader.compare(known["folder"], server=f"http://127.0.0.1:{port}", tokens=known["longest"])
    if compared.ok:
        figures = f"{compared.tokens} tokens of {compared.requests - compared.refused} requests"
        return {"detail": f"{figures} within rounding of the CPU reference, at most {compared.largest_gap:.2f} of it"}
    return {"outcome": "FAILED", "detail": " ".join([compared.verdict, *(f"{each}." for each in compared.wrong[:3])])}


STAGES = {
    "adapter": adapter,
    "prepare": prepare,
    "reference": reference,
    "compile": compile_graphs,
    "load": load,
    "vllm": vllm,
}
PLAIN = ("prepare", "reference", "compile", "load", "vllm")
# With the tokens of the local run, so that nothing is fetched before the start that is being timed.
FROM_S3 = ("prepare", "compile", "load", "vllm")


def shapes(known):
    return {"max_model_len": known["max_model_len"], "max_num_seqs": 1, "for_vllm": "none"}


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def same_tokens(found, expected):
    if found == expected:
        return {"detail": "same as the CPU reference"}
    return {"outcome": "FAILED", "detail": f"gave {found!r}, and the CPU reference {expected!r}"}


@dataclass(frozen=True)
class Row:
    stage: str
    outcome: str
    detail: str
    seconds: float | None = None
    peak: int | None = None
    compiler_peak: int = 0


def check_model(known, stages=PLAIN):
    """A row for each stage, adding to `known`. One that breaks down ends the run, but wrong tokens do not."""
    broken = False
    for stage in stages:
        if broken:
            yield Row(stage, "skipped", "an earlier stage failed")
            continue
        print(f"{known['model']}, {known['layout']}: {stage}", file=sys.stderr)
        with tempfile.TemporaryDirectory() as scratch:
            exchange = Path(scratch, "known.json")
            exchange.write_text(json.dumps(known))
            command = [sys.executable, str(Path(__file__).resolve()), "--stage", stage, str(exchange)]
            began = time.monotonic()
            try:
                # The stage's own compilers are watched more closely, so that it is they who explain a lack of memory.
                usage = run_watched(command, Job(f"The {stage} stage", Path(scratch), memory_limit()))
            except neuron_loader.NeuronLoaderError as error:
                broken = True
                yield Row(stage, "FAILED", error.message, time.monotonic() - began)
                continue
            added = json.loads(exchange.read_text())
        broken = added.pop("broken", False)
        peak = max(usage.peak_memory, added.pop("peak"))
        outcome, detail = added.pop("outcome", "passed"), added.pop("detail")
        yield Row(stage, outcome, detail, usage.seconds, peak, added.pop("compiler_peak", 0))
        known |= added


def check_layout(layout, arguments, scratch):
    """Yield each run's title and rows."""
    runs = [(None, model, *OWN_SHAPES.get(model, SMALL)) for model in arguments.model]
    runs[0] = ("small", *runs[0][1:])
    if arguments.large:
        runs.append(("large", arguments.large, *LARGE))
    for size, model, dtype, length, new_tokens, longest in runs:
        source = os.path.abspath(model) if os.path.isdir(model) else model
        asked = {"model": source, "layout": layout, "tp": arguments.tp, "dtype": dtype}
        asked |= {"max_model_len": length, "new_tokens": new_tokens, "longest": longest}
        title, known = f"{model}, {layout}, {dtype}, tp {arguments.tp}", dict(asked)
        if model in OTHERS and OTHERS[model] not in BACKENDS[layout].families:
            yield title, [Row("prepare", "skipped", f"{BACKENDS[layout].library} does not run this family")]
            continue
        yield title, list(check_model(known))
        if "tokens" not in known:
            continue
        if size == "small":
            tuned = asked | {"adapter": str(scratch / layout)}
            yield f"{title}, with an adapter", list(check_model(tuned, ("adapter", *PLAIN)))
        if size and arguments.s3:
            remote = known | {"out": f"{arguments.s3.rstrip('/')}/{size}-{layout}"}
            yield f"{title}, from S3", list(check_model(remote, FROM_S3))


def run_stage(stage, exchange):
    try:
        added = STAGES[stage](json.loads(exchange.read_text()))
    except neuron_loader.NeuronLoaderError as error:
        added = {"outcome": "FAILED", "broken": True, "detail": str(error)}
    exchange.write_text(json.dumps({**added, "peak": peak_rss()}))


def scrub(text):
    """`text` without credentials, or the names of the user and the machine."""
    for name, value in os.environ.items():
        if SECRET_NAME.search(name) and len(value) >= 8:
            text = text.replace(value, "[removed]")
    text = SECRET_SHAPE.sub("[removed]", text)
    for private, public in ((str(Path.home()), "~"), (socket.gethostname(), "[host]")):
        if len(private) > 4:
            text = text.replace(private, public)
    return text


def report(results):
    instance, devices = find_instance(), len(device_files())
    peaks = {title: max(row.compiler_peak for row in rows) for title, rows in results.items()}
    compiled = "; ".join(f"{format_size(peak)} for {title}" for title, peak in peaks.items() if peak)
    versions = {name: installed_version(name) for name in (*PACKAGES, "torch", "transformers", "vllm")}
    lines = [
        f"# neuron-loader {neuron_loader.__version__} hardware check",
        "",
        f"- Instance: {instance.name if instance else 'unknown'}, {format_size(memory_limit())} of memory",
        f"- Neuron devices: {devices or 'none, so this is not a result from hardware'}",
        f"- Python {platform.python_version()}, {', '.join(f'{n} {v}' for n, v in versions.items() if v)}",
        f"- The compiler's peak memory: {compiled or 'not measured; set NEURON_LOADER_CACHE to an empty folder'}",
    ]
    for title, rows in results.items():
        lines += ["", f"## {title}", "", "| stage | outcome | time | peak memory | detail |", "|---|---|---|---|---|"]
        for row in rows:
            figures = format_duration(row.seconds) if row.seconds else "", format_size(row.peak) if row.peak else ""
            detail = " ".join(row.detail.replace("|", "\\|").split())
            lines.append(f"| {' | '.join((row.stage, row.outcome, *figures, detail))} |")
    return scrub("\n".join(lines) + "\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    small = [SMALL_MODEL, *OTHERS]
    parser.add_argument("--model", nargs="+", default=small, help="small models (default: %(default)s)")
    parser.add_argument("--large", nargs="?", const=LARGE_MODEL, metavar="MODEL", help=f"also {LARGE_MODEL}, in bf16")
    parser.add_argument("--layout", nargs="+", choices=BACKENDS, help="default: those of the installed libraries")
    parser.add_argument("--s3", metavar="URL", help="also prepare under this prefix, and start from there; it is kept")
    parser.add_argument("--tp", type=int, default=2)
    parser.add_argument("--report", type=Path, default=Path("hardware-report.md"), help="default: %(default)s")
    parser.add_argument("--stage", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.stage:
        return run_stage(arguments.stage[0], Path(arguments.stage[1]))
    if arguments.report.exists() and not arguments.report.read_bytes().startswith(b"# neuron-loader "):
        parser.error(f"{arguments.report} exists and is not an earlier report; choose another --report")
    layouts = arguments.layout or [name for name, each in BACKENDS.items() if installed_version(each.distribution)]
    if not layouts:
        parser.error("no Neuron library is installed; `neuron-prep doctor` says what to install")

    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        for layout in layouts:
            results.update(check_layout(layout, arguments, Path(scratch)))
    arguments.report.write_text(text := report(results))
    print(text, f"Written to {arguments.report}.", sep="\n")
    return int(any(row.outcome == "FAILED" for rows in results.values() for row in rows))


if __name__ == "__main__":
    sys.exit(main())
