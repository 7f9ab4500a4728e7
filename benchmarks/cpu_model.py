"""Time the CPU model beside transformers: a prompt, and then single decoding steps.

    python benchmarks/cpu_model.py HuggingFaceTB/SmolLM2-135M-Instruct [--tokens 512] [--layout tnx] [--bfloat16]

All run on one thread, in turns and with their weights in memory. Each figure is the least CPU time of its rounds.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")

import numpy as np
import torch
import transformers

from neuron_loader import prepare
from neuron_loader.backends import open_model

STEPS = 8


def our_sequences(folder):
    """Return a function that starts a sequence. That returns one which feeds it tokens and gives the last logits."""
    model = open_model(folder)

    def start():
        cache = model.new_cache()
        return lambda ids: model.feed(ids, cache, last_only=True)[0]

    return start


def their_sequences(name, dtype):
    """Return the same for transformers."""
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).eval()

    @torch.inference_mode()
    def feed(ids, cache):
        return model(torch.tensor([ids]), past_key_values=cache, logits_to_keep=1).logits[0, 0].float().numpy()

    def start():
        cache = transformers.DynamicCache()
        return lambda ids: feed(ids, cache)

    return start


def run_round(feed, ids):
    """Return the CPU seconds of the prompt and of the fastest step, and the last logits."""
    seconds = []
    for fed in (ids[:-STEPS], *([token] for token in ids[-STEPS:])):
        began = time.process_time()
        logits = feed(fed)
        seconds.append(time.process_time() - began)
    return seconds[0], min(seconds[1:]), logits


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tp", type=int, default=2)
    parser.add_argument("--layout", nargs="+", default=["nxdi", "tnx"])
    parser.add_argument("--bfloat16", action="store_true", help="also time transformers in bfloat16")
    arguments = parser.parse_args()
    vocabulary = transformers.AutoConfig.from_pretrained(arguments.model).vocab_size
    ids = np.random.default_rng(0).integers(vocabulary, size=arguments.tokens + STEPS).tolist()
    runners = {"transformers, float32": their_sequences(arguments.model, torch.float32)}
    if arguments.bfloat16:
        runners["transformers, bfloat16"] = their_sequences(arguments.model, torch.bfloat16)
    with tempfile.TemporaryDirectory() as scratch:
        for layout in arguments.layout:
            options = {"out": Path(scratch, layout), "layout": layout, "for_vllm": "none", "compile": "skip"}
            runners[f"ours, {layout}"] = our_sequences(prepare(arguments.model, tp=arguments.tp, **options).path)
        rounds = [[run_round(start(), ids) for start in runners.values()] for _ in range(arguments.rounds)]
    expected = rounds[0][0][2]
    print("| Model | Prompt, s | Step, ms | Logits' distance from float32 |\n|---|---|---|---|")
    for name, results in zip(runners, zip(*rounds, strict=True), strict=True):
        prompts, steps, logits = zip(*results, strict=True)
        distance = np.linalg.norm(logits[0] - expected) / np.linalg.norm(expected)
        print(f"| {name} | {min(prompts):.2f} | {1000 * min(steps):.0f} | {distance:.0e} |")


if __name__ == "__main__":
    main()
