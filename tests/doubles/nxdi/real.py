"""Drives the real NxD Inference without a device: its sharder, and its graphs on `tests.doubles.nxd`.

What stands in for the device packages spoils a process for anything else. So tests reach the sharder through `start`,
and the graphs through that double's `worker`.
"""

import importlib
import importlib.util
import json
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path
from unittest import mock

import neuron_loader
from neuron_loader.store.cache.entries import Usage
from neuron_loader.store.formats.manifest import open_folder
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


def shard_apart(**job):
    """As `try_shard`, in a fork: with kernels, NxDI gives a process's second model the first one's matrices."""
    application(job["checkpoint"])  # so that each fork finds its imports done
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(try_shard, **job).result()


def as_prepared(folder):
    """Return the option that keeps `compile` from following whichever vLLM is installed."""
    return {"for_vllm": open_folder(folder).manifest.settings.vllm or "none"}


def compile_here(folder, **options):
    """`compile`, with its jobs in this process, which spares two children their imports."""

    def call_here(function, arguments, job):
        with mock.patch.dict(os.environ, job.environment):
            return function(*arguments), Usage()

    with (
        mock.patch("neuron_loader.backends.nxd.compile.call_watched", call_here),
        mock.patch("neuron_loader.compiling.parallel.call_watched", call_here),
    ):
        return neuron_loader.compile(folder, **as_prepared(folder) | options)


def reaches_tracing(folder):
    """Whether `compile` finds the rank files to match the real model's parameters. It raises if they do not."""
    with mock.patch("neuron_loader.backends.nxdi.compile.compile_model", side_effect=EOFError) as trace:
        with suppress(EOFError):
            compile_here(folder)
        return trace.called


def run_graphs(folder, token_ids, prompt_length, **options):
    """Load a prepared folder, feed it a prompt and then the other tokens one by one, and return each step's answer."""
    import torch

    model = neuron_loader.load(folder, **options)
    sequence = torch.tensor([model.neuron_config.max_batch_size - 1])
    greedy = torch.tensor([[1.0, 1.0, 1.0]])
    answers = {"class": type(model).__name__, "logits": [], "tokens": []}
    for end in range(prompt_length, len(token_ids) + 1):
        start = 0 if end == prompt_length else end - 1
        output = model(
            torch.tensor([token_ids[start:end]]),
            attention_mask=torch.ones(1, start or end, dtype=torch.long),
            position_ids=torch.arange(start, end)[None],
            seq_ids=sequence,
            sampling_params=greedy,
        )
        if output.logits is not None:
            answers["logits"].append(output.logits[0, -1].tolist())
        answers["tokens"].append(int(output.tokens[0] if model.on_device_sampling else output.logits[0, -1].argmax()))
    return answers


def run_plain_draft(folder, token_ids, prompt_length):
    """The target's logits for the tokens after a prompt, from one pass, and the draft's for the prompt."""
    import torch

    model, tokens = neuron_loader.load(folder), torch.tensor([token_ids])
    positions, seen = torch.arange(len(token_ids))[None], torch.ones(1, prompt_length, dtype=torch.long)
    prompt = {"attention_mask": seen, "position_ids": positions[:, :prompt_length]}
    _, draft = (each(tokens[:, :prompt_length], **prompt) for each in (model, model.draft))
    target = model(tokens[:, prompt_length:], attention_mask=seen, position_ids=positions[:, prompt_length:])
    return target.logits[0].tolist(), draft.logits[0, -1].tolist()


def sample_counting(folder, prompts, length):
    """As `sample`, and how many passes that took."""
    import torch

    model, passes = neuron_loader.load(folder), []
    model.register_forward_hook(lambda *_: passes.append(1))
    return model.sample(torch.tensor(prompts), length, top_k=1).tolist(), len(passes)


def sample(folder, prompts, length):
    import torch

    return neuron_loader.load(folder).sample(torch.tensor(prompts), length, top_k=1).tolist()


def sample_often(folder, prompt, length, times, settings):
    """Return each row's new tokens from `times` calls of `sample` on a full batch, and the number of passes."""
    import torch

    model, passes = neuron_loader.load(folder), []
    model.register_forward_hook(lambda *_: passes.append(1))
    prompts = torch.tensor([prompt] * model.neuron_config.batch_size)
    rows = [row for _ in range(times) for row in model.sample(prompts, length, **settings).tolist()]
    return [row[len(prompt) :] for row in rows], len(passes)


if __name__ == "__main__":
    replace_device_packages()
    function, jobs = globals()[sys.argv[1]], Path(sys.argv[2])
    jobs.write_text(json.dumps([function(**job) for job in json.loads(jobs.read_text())]))
