import os
import shlex
import subprocess
import threading

_running = threading.Lock()


def neuron_xla_compile(graph, flags, work_dir):
    work_dir.mkdir(parents=True)
    (work_dir / "graph.hlo").write_bytes(graph)
    target = os.environ["NEURON_PLATFORM_TARGET_OVERRIDE"]
    files = [work_dir / "graph.hlo", "--output", work_dir / "graph.neff"]
    command = ["neuronx-cc", "compile", *files, "--framework=XLA", f"--target={target}", *shlex.split(flags)]
    assert _running.acquire(blocking=False), "two compilers were started at once"
    try:
        subprocess.run(command, check=True)
    finally:
        _running.release()
    return (work_dir / "graph.neff").read_bytes()
