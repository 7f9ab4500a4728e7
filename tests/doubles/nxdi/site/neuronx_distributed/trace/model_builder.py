import os
import shlex
import subprocess


def neuron_xla_compile(graph, flags, work_dir):
    work_dir.mkdir(parents=True)
    (work_dir / "graph.hlo").write_bytes(graph)
    target = os.environ["NEURON_PLATFORM_TARGET_OVERRIDE"]
    files = [work_dir / "graph.hlo", "--output", work_dir / "graph.neff"]
    command = ["neuronx-cc", "compile", *files, "--framework=XLA", f"--target={target}", *shlex.split(flags)]
    subprocess.run(command, check=True)
    return (work_dir / "graph.neff").read_bytes()
