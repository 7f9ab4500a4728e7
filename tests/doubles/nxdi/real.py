"""Drives the real NxD Inference without a device: its sharder, its CPU mode, and its compile and load.

The placeholders that it needs spoil a process for anything else, so tests reach these functions through `start`.
"""

import importlib
import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

from tests.doubles.nxdi.hardware import replace_device_packages

PACKAGE = "neuronx_distributed_inference"
CLASSES = {"qwen3_moe": "Qwen3Moe"}
ABSENT = "the real NxD Inference is not importable" if importlib.util.find_spec(PACKAGE) is None else None


def start(function, jobs, file, **environment):
    """Call `function` once for each dict of keywords in a new process. Returns a function that awaits the results."""
    file.write_text(json.dumps(jobs, default=str))
    with file.with_suffix(".log").open("w") as log:
        command = [sys.executable, "-m", __name__, function.__name__, str(file)]
        root = Path(__file__).parents[3]
        process = subprocess.Popen(command, cwd=root, env=os.environ | environment, stdout=log, stderr=log)

    def results():
        try:
            assert process.wait(timeout=600) == 0, file.with_suffix(".log").read_text()[-3000:]
        finally:
            process.kill()
        return json.loads(file.read_text())

    return results


def application(model, **keywords):
    """NxDI's model for the config in the folder `model`, built the way its own guide builds one."""
    from neuronx_distributed_inference.utils.hf_adapter import load_pretrained_config

    family = json.loads((Path(model) / "config.json").read_text())["model_type"]
    if importlib.util.find_spec(f"{PACKAGE}.models.{family}") is None:  # 0.8 has no Mistral.
        family = "llama"
    module = importlib.import_module(f"{PACKAGE}.models.{family}.modeling_{family}")
    cls = getattr(module, f"Neuron{CLASSES.get(family, family.title())}ForCausalLM")
    neuron_config = cls.get_neuron_config_cls()(**keywords)
    return cls(str(model), cls.get_config_cls()(neuron_config, load_config=load_pretrained_config(str(model))))


def shard(checkpoint, out, **keywords):
    """Write `out/weights` with NxDI's own sharder."""
    if keywords.get("quantized"):
        keywords["quantized_checkpoints_path"] = f"{out}.quantized.pt"
    model = application(checkpoint, save_sharded_checkpoint=True, **keywords)
    if keywords.get("quantized"):
        model.save_quantized_state_dict(str(checkpoint), model.config)
    model.shard_weights(str(out))


def try_shard(**job):
    """None, or why NxDI refused."""
    import torch
    from neuronx_distributed.parallel_layers import parallel_state

    try:
        return shard(**job)
    except Exception as error:
        parallel_state.destroy_model_parallel()
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()
        return repr(error)


def generate(folder, tp, prompt_ids, count, rank_file):
    """Greedy tokens from NxDI's CPU mode, as the rank that the environment names, with weights from `rank_file`."""
    import torch
    from neuronx_distributed_inference.models import application_base
    from safetensors.torch import load_file

    os.environ["NXD_CPU_MODE"] = "1"
    model = application(folder, tp_degree=tp, torch_dtype="float32", on_cpu=True, seq_len=len(prompt_ids) + count)
    weights = load_file(rank_file)
    # CPU mode would shard the source checkpoint itself. Hand it our file as if it had.
    model.checkpoint_loader_fn = lambda: weights
    application_base.get_sharded_checkpoint = lambda *arguments: None
    if not hasattr(model, "_get_captured_tensors_offset"):  # 0.8 calls it without defining it.
        model._get_captured_tensors_offset = lambda: 0
    model.to_cpu()
    wanted = {name for name in model.models[0].model.state_dict() if not name.startswith("kv_mgr.")}
    assert wanted == set(weights), wanted ^ set(weights)

    ids, fed = list(prompt_ids), 0
    while len(ids) < len(prompt_ids) + count:
        with torch.no_grad():
            output = model(
                torch.tensor([ids[fed:]]),
                attention_mask=torch.ones(1, fed or len(ids), dtype=torch.long),
                position_ids=torch.arange(fed, len(ids))[None],
                seq_ids=torch.tensor([0]),
            )
        fed = len(ids)
        ids.append(int(output.logits[0, -1].argmax()))
    return ids[len(prompt_ids) :]


def describe(*arguments):
    """Takes the place of the function of this name in `graphs.nxdi.child`."""
    from neuron_loader.backends.nxdi import child

    replace_device_packages()
    return child.describe(*arguments)


def compile_model(*arguments):
    """Likewise, with a tracer that gives a module with no graphs, which only keeps the weights that it is given."""
    from neuron_loader.backends.nxdi import child

    replace_device_packages()
    import torch
    from neuronx_distributed.trace.model_builder import ModelBuilder

    class Device(torch.nn.Module):
        weights: list[dict[str, torch.Tensor]]

        def __init__(self):
            super().__init__()
            self.weights = []

        @torch.jit.export
        def initialize(self, weights: list[dict[str, torch.Tensor]], start_rank: torch.Tensor):
            self.weights = weights

    traced = torch.nn.Module()
    traced.nxd_model = Device()
    ModelBuilder.trace = lambda self, **_: torch.jit.script(traced)
    return child.compile_model(*arguments)


def load(path, graphs):
    """The class that `load_model` returns, and the number of tensors that each rank of the device was given."""
    from neuron_loader.backends.nxdi.load import load_model
    from neuron_loader.store.manifest import open_folder

    folder = open_folder(path)
    model = load_model(folder, folder.manifest.settings, Path(graphs))
    return type(model).__name__, [len(rank) for rank in model.traced_model.nxd_model.weights]


if __name__ == "__main__":
    replace_device_packages()
    function, jobs = globals()[sys.argv[1]], Path(sys.argv[2])
    jobs.write_text(json.dumps([function(**job) for job in json.loads(jobs.read_text())]))
