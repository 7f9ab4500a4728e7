#!/usr/bin/env python3
"""Take a model through prepare, compile, load and vLLM on a Neuron instance, and write a report for a bug tracker.

Each stage runs in a watched process of its own. Tokens from the device are compared with the CPU reference's.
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
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import neuron_loader
from neuron_loader.compiling.supervisor import Job, run_watched
from neuron_loader.host.instances import device_files, find_instance
from neuron_loader.host.memory import memory_limit, peak_rss
from neuron_loader.host.packages import installed_version
from neuron_loader.host.sdk import PACKAGES
from neuron_loader.reference.text import open_tokenizer
from neuron_loader.units import format_duration, format_size

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LARGE_MODEL = "meta-llama/Meta-Llama-3-8B"
PROMPT = "The capital of France is"
SECRET_NAME = re.compile("TOKEN|SECRET|PASSWORD|CREDENTIAL|_KEY", re.IGNORECASE)
SECRET_SHAPE = re.compile(r"hf_[A-Za-z0-9]{20,}|A[KS]IA[A-Z0-9]{16}|(?<=://)[^/\s@]+(?=@)|(?<=\?)\S+=\S+")


# Each stage takes what is known so far about one model, and returns what it adds.


def prepare(known):
    options = {name: known[name] for name in ("layout", "tp", "dtype", "max_model_len")}
    prepared = neuron_loader.prepare(known["model"], compile="skip", for_vllm="none", **options)
    detail = f"{prepared.settings.layout} layout{', already in the cache' * prepared.cached}"
    return {"folder": str(prepared.path), "layout": prepared.settings.layout, "detail": detail}


def reference(known):
    generated = neuron_loader.generate(known["folder"], PROMPT, max_new_tokens=known["new_tokens"])
    return {"tokens": generated.token_ids, "text": generated.text, "detail": repr(generated.text)}


def compile_graphs(known):
    graphs = neuron_loader.compile(known["folder"], **shapes(known)).graphs
    peaks = (f"{graph.name}: {'cached' if graph.cached else format_size(graph.peak_memory)}" for graph in graphs)
    return {"detail": ", ".join(peaks)}


def load(known):
    import torch

    model = neuron_loader.load(known["folder"], cached_only=True, **shapes(known))
    prompt = torch.tensor([open_tokenizer(Path(known["folder"])).encode(PROMPT).ids])
    length = prompt.shape[1] + len(known["tokens"])
    if known["layout"] == "tnx":
        output = model.sample(prompt, length, top_k=1)
    else:
        from neuronx_distributed_inference.utils.hf_adapter import HuggingFaceGenerationAdapter

        adapter = HuggingFaceGenerationAdapter(model)
        output = adapter.generate(prompt, attention_mask=torch.ones_like(prompt), max_length=length, do_sample=False)
    return compare(output[0, prompt.shape[1] :].tolist(), known["tokens"])


def vllm(known):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "neuron_loader", "serve", known["model"], "--tp", known["tp"]]
    command += ["--layout", known["layout"], "--dtype", known["dtype"], "--max-model-len", known["max_model_len"], "--"]
    command += ["--host", "127.0.0.1", "--port", port, "--served-model-name", "checked"]
    server = subprocess.Popen(list(map(str, command)))  # the supervisor ends it with this stage
    while not is_listening(port):
        if server.poll() is not None:
            sys.exit(server.returncode or 1)
        time.sleep(1)
    body = {"model": "checked", "prompt": PROMPT, "max_tokens": len(known["tokens"]), "temperature": 0}
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=600) as response:
        return compare(json.load(response)["choices"][0]["text"], known["text"])


STAGES = {"prepare": prepare, "reference": reference, "compile": compile_graphs, "load": load, "vllm": vllm}


def shapes(known):
    return {"max_model_len": known["max_model_len"], "max_num_seqs": 1, "for_vllm": "none"}


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def compare(found, expected):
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


def check_model(known):
    """A row for each stage. One that breaks down ends the check, but wrong tokens do not."""
    broken = False
    for stage in STAGES:
        if broken or (stage == "vllm" and not installed_version("vllm")):
            yield Row(stage, "skipped", "an earlier stage failed" if broken else "vLLM is not installed")
            continue
        print(f"{known['model']}: {stage}", file=sys.stderr)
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
        yield Row(stage, added.pop("outcome", "passed"), added.pop("detail"), usage.seconds, peak)
        known = known | added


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
    versions = {name: installed_version(name) for name in (*PACKAGES, "torch", "transformers", "vllm")}
    lines = [
        f"# neuron-loader {neuron_loader.__version__} hardware check",
        "",
        f"- Instance: {instance.name if instance else 'unknown'}, {format_size(memory_limit())} of memory",
        f"- Neuron devices: {devices or 'none, so this is not a result from hardware'}",
        f"- Python {platform.python_version()}, {', '.join(f'{n} {v}' for n, v in versions.items() if v)}",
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
    parser.add_argument("--model", default=SMALL_MODEL, help="a small model, run in f32 (default: %(default)s)")
    parser.add_argument("--large", nargs="?", const=LARGE_MODEL, metavar="MODEL", help=f"also {LARGE_MODEL}, in bf16")
    parser.add_argument("--layout", default="auto", help="as for neuron-prep (default: %(default)s)")
    parser.add_argument("--tp", type=int, default=2)
    parser.add_argument("--report", type=Path, default=Path("hardware-report.md"), help="default: %(default)s")
    parser.add_argument("--stage", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.stage:
        return run_stage(arguments.stage[0], Path(arguments.stage[1]))
    if arguments.report.exists() and not arguments.report.read_bytes().startswith(b"# neuron-loader "):
        parser.error(f"{arguments.report} exists and is not an earlier report; choose another --report")

    # bf16 may rightly part from the f32 reference after a few tokens, and the CPU reads the whole model for each.
    runs = [(arguments.model, "f32", 128, 8), (arguments.large, "bf16", 2048, 2)]
    results = {}
    for model, dtype, length, new_tokens in runs[: 2 if arguments.large else 1]:
        source = os.path.abspath(model) if os.path.isdir(model) else model
        known = {"model": source, "layout": arguments.layout, "tp": arguments.tp, "dtype": dtype}
        known |= {"max_model_len": length, "new_tokens": new_tokens}
        results[f"{model}, {dtype}, tp {arguments.tp}"] = list(check_model(known))
    arguments.report.write_text(text := report(results))
    print(text, f"Written to {arguments.report}.", sep="\n")
    return int(any(row.outcome == "FAILED" for rows in results.values() for row in rows))


if __name__ == "__main__":
    sys.exit(main())
