"""How far s8 and fp8 move a model's logits, and how often its top token stays the same.

Each quantised folder and the unquantised one are fed the same text through the CPU reference model, so the figures
show the rounding of the weights and nothing else.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from neuron_loader import prepare
from neuron_loader.backends import open_model
from neuron_loader.reference.text import open_tokenizer

VARIANTS = (("tnx", "s8"), ("tnx", "f8e4m3fn"), ("nxdi", "s8"))


def run(arguments: argparse.Namespace, layout: str, quantize: str | None) -> tuple[list[int], np.ndarray]:
    """The text's tokens, and the logits after each."""
    with tempfile.TemporaryDirectory() as scratch:
        options = {"layout": layout, "quantize": quantize, "for_vllm": "none", "compile": "skip"}
        folder = prepare(arguments.model, out=Path(scratch, "model"), tp=2, **options).path
        text = " ".join(arguments.text.read_text().split())
        ids = open_tokenizer(folder).encode(text).ids[: arguments.tokens]
        model = open_model(folder)
        return ids, model.feed(ids, model.new_cache())


def log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def row(label: str, ids: list[int], logits: np.ndarray, baseline: np.ndarray) -> str:
    change = np.abs(logits - baseline)
    agreement = np.mean(logits.argmax(axis=1) == baseline.argmax(axis=1))
    before, after = log_softmax(baseline), log_softmax(logits)
    divergence = (np.exp(before) * (before - after)).sum(axis=1).mean()
    perplexity = np.exp(-after[np.arange(len(ids) - 1), ids[1:]].mean())
    figures = f"{change.mean():.3f} | {change.max():.2f} | {agreement:.1%} | {divergence:.4f} | {perplexity:.2f}"
    return f"| {label} | {figures} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, default=Path(__file__).parents[1] / "LICENSE")
    parser.add_argument("--tokens", type=int, default=1024)
    arguments = parser.parse_args()
    ids, baseline = run(arguments, "tnx", None)
    print(f"{len(ids)} tokens; the logits' standard deviation is {baseline.std(axis=1).mean():.2f}\n")
    print("| weights | mean logit change | largest | same top token | KL divergence (nats) | perplexity |")
    print("|---|---|---|---|---|---|")
    print(row("unquantised", ids, baseline, baseline))
    for layout, quantize in VARIANTS:
        print(row(f"{layout}, {quantize}", *run(arguments, layout, quantize), baseline), flush=True)


if __name__ == "__main__":
    main()
