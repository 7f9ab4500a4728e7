"""Replay the start-up that was killed on an inf2.xlarge: stock vLLM 0.4.2, then the same arguments through us.

    scripts/install-vllm 0.4.2 ENV
    scripts/on-loopback ENV/bin/python -m benchmarks.replay_sigkill CHECKPOINT --tokenizer TOKENIZER --scratch FOLDER

`--plot docs/memory.png` draws the README's picture, and needs matplotlib.

Real transformers-neuronx must be on PYTHONPATH. The device is the double that reads every byte and keeps none, and
the compiler is its double too, so neither the Neuron runtime's memory nor neuronx-cc's is counted.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from neuron_loader.host.memory import available_memory
from neuron_loader.units import GiB, format_size
from tests.doubles import tnx
from tests.vllm.server import KILLED_ARGUMENTS, QUIET, only_loopback

USABLE_MEMORY = int(15.3 * GiB)
READY = "Uvicorn running on"


class Start(NamedTuple):
    name: str
    outcome: str
    timeline: list[tuple[float, int]]
    """Seconds, and anonymous bytes."""


def measure(root: psutil.Process) -> tuple[int, int]:
    """A tree's resident bytes, and the part of them that is not file pages, which the kernel could not reclaim."""
    resident = anonymous = 0
    with suppress(psutil.NoSuchProcess):
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                memory = process.memory_info()
                resident, anonymous = resident + memory.rss, anonymous + memory.rss - memory.shared
    return resident, anonymous


def watch(name: str, command: list[str], variables: dict[str, str], scratch: Path) -> Start:
    """Run a server until it is ready, ends, or holds more than the instance has; then kill its tree and report."""
    log, started = scratch / "log", time.monotonic()
    with log.open("w") as file:
        server = psutil.Popen(command, env=variables, stdout=file, stderr=subprocess.STDOUT, start_new_session=True)
    peak = peak_anonymous = 0
    outcome, timeline = None, []
    try:
        while outcome is None:
            time.sleep(0.02)
            resident, anonymous = measure(server)
            peak, peak_anonymous = max(peak, resident), max(peak_anonymous, anonymous)
            timeline.append((time.monotonic() - started, anonymous))
            if anonymous > USABLE_MEMORY:
                outcome = "killed"
            elif available_memory() < GiB:
                outcome = "stopped early, because this machine ran short of memory"
            elif READY in log.read_text():
                outcome = "serving"
            elif server.poll() is not None:
                outcome = f"exit status {server.returncode}"
    finally:
        with suppress(psutil.NoSuchProcess):
            for process in [*server.children(recursive=True), server]:
                process.send_signal(signal.SIGKILL)
        server.wait()
    seconds = time.monotonic() - started
    print(f"| {name} | {outcome} | {format_size(peak)} | {format_size(peak_anonymous)} | {seconds:.0f} |", flush=True)
    if outcome != "serving":
        print("Its log ends:", *log.read_text().splitlines()[-3:], sep="\n  ", file=sys.stderr)
    return Start(name, outcome, timeline)


def draw(starts: list[Start], path: Path) -> None:
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(8.5, 3.6), layout="constrained")
    limit = USABLE_MEMORY / GiB
    axes.axhline(limit, color="grey", linestyle="--", linewidth=1)
    axes.text(0.01, limit + 0.3, "all that an inf2.xlarge has", transform=axes.get_yaxis_transform())
    for start, colour in zip(starts, ("tab:red", "tab:blue"), strict=True):
        times, sizes = zip(*((seconds, size / GiB) for seconds, size in start.timeline), strict=True)
        marker = "o" if start.outcome == "serving" else "X"
        axes.plot(times, sizes, color=colour, linewidth=2.5, marker=marker, markersize=10, markevery=[-1])
        label = f"{start.name}: {start.outcome}\npeak {format_size(max(size for _, size in start.timeline))}"
        place = {"xytext": (0, 12), "ha": "right"} if start.outcome == "serving" else {"xytext": (10, -8), "va": "top"}
        axes.annotate(label, (times[-1], sizes[-1]), textcoords="offset points", color=colour, weight="bold", **place)
    axes.set(title="Starting vLLM on Llama-3-8B's shapes", xlabel="seconds", ylabel="anonymous memory, GiB")
    axes.set(xlim=(0, None), ylim=(0, 17))
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", type=Path, help="a folder from benchmarks/make_checkpoint.py")
    parser.add_argument("--tokenizer", required=True, help="any tokenizer on this machine; the checkpoint has none")
    parser.add_argument("--scratch", type=Path, required=True, help="a folder with room for the checkpoint again")
    parser.add_argument("--plot", type=Path, help="where to draw the first two starts")
    given = parser.parse_args()
    if not only_loopback():
        parser.error("vLLM listens on every interface, so run this through scripts/on-loopback")

    with tempfile.TemporaryDirectory(dir=given.scratch) as name:
        scratch = Path(name).absolute()
        # Through a link, so that the `-split` folder that stock vLLM writes beside its model lands in the scratch.
        (model := scratch / "model").symlink_to(given.checkpoint.absolute())
        arguments = [f"--model={model}", *KILLED_ARGUMENTS["0.4.2"], f"--tokenizer={given.tokenizer}"]
        variables = os.environ | QUIET | tnx.environment("drop") | {"NEURON_LOADER_CACHE": str(scratch / "cache")}
        stock = [sys.executable, "-m", "vllm.entrypoints.openai.api_server", *arguments]
        ours = [sys.executable, "-m", "neuron_loader", "serve", "--instance", "inf2.xlarge", "--", *arguments]

        print("| start | outcome | peak RSS | peak anonymous | seconds |\n|---|---|---|---|---|")
        commands = {
            "stock vLLM": stock,
            "neuron-prep serve, first start": ours,
            "neuron-prep serve, second start": ours,
        }
        starts = [watch(name, command, variables, scratch) for name, command in commands.items()]
    if given.plot:
        draw(starts[:2], given.plot)


if __name__ == "__main__":
    main()
