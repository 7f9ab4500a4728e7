import shlex
import subprocess


class ModelBuilder:
    def add(self, key, model_instance):
        model_instance.load_module()


def neuron_xla_compile(graph, flags, platform_target, work_dir):
    work_dir.mkdir(parents=True)
    (work_dir / "graph.hlo").write_bytes(graph)
    files = [work_dir / "graph.hlo", "--output", work_dir / "graph.neff"]
    command = ["neuronx-cc", "compile", *files, "--framework=XLA", f"--target={platform_target}", *shlex.split(flags)]
    subprocess.run(command, check=True)
    return (work_dir / "graph.neff").read_bytes()
