"""Why a checkpoint's tensors are not those that its config calls for, when its files are whole."""

import re
import shlex
from collections.abc import Iterator, Sequence
from itertools import islice

from neuron_loader.checkpoint.types import Checkpoint, SourceTensor
from neuron_loader.errors import InputError, MiscomputedError
from neuron_loader.families import FAMILIES
from neuron_loader.io.limits import MAX_TENSORS
from neuron_loader.terminal import some

_SAME_MODEL = "Check that config.json and the weights come from the same model."
_ADAPTER_PART = re.compile(r"\.(lora_\w+|ia3_l|modules_to_save)\.")
_CLASSIFIER = re.compile(r"(score|classifier|qa_outputs)\.")


def missing(checkpoint: Checkpoint, name: str) -> InputError:
    """Return the error for tensors that the config calls for, of which `name` was the first looked for in vain."""
    model, stored = checkpoint.architecture, checkpoint.tensors
    prefix = FAMILIES[model.family].prefix
    needed = dict.fromkeys([name, *islice(_weights_of_layers(checkpoint), MAX_TENSORS)])
    absent = [prefix + each for each in needed if each not in stored and prefix + each not in stored]
    module = name.rpartition(".")[0]
    alike = [other for other in stored if f"{module}." in other and other.removeprefix(prefix) != f"{module}.weight"]
    is_eagle = "fc.weight" in stored and name.endswith("input_layernorm.weight")
    return _of_another_kind(checkpoint) or InputError(
        f"{checkpoint.name} lacks tensor {absent[0]}, which its config.json calls for "
        f"(model_type {model.family}, layer count {model.layers})"
        + (f"; it has {tensors(alike)} instead." if alike else ".")
        + (f" It also lacks {some(absent[1:], 12)}." if absent[1:] else ""),
        "It looks like an EAGLE draft. Give it as --draft, beside its model." if is_eagle else _SAME_MODEL,
    )


def headless(checkpoint: Checkpoint, head: str) -> InputError:
    """Return the error for an untied model that stores no head."""
    return _of_another_kind(checkpoint) or InputError(
        f"{checkpoint.name} has no {head}, and its config.json does not tie the head to the embedding.",
        "Use the checkpoint of the whole language model, or set tie_word_embeddings if the two really are one.",
    )


def misshapen(checkpoint: Checkpoint, tensor: SourceTensor, shape: tuple[int, ...]) -> InputError:
    """Return the error for a tensor that has not the shape that the config calls for."""
    model = checkpoint.architecture
    found = f"{tensor.source.name}: tensor {tensor.name} has the shape {list(tensor.shape)}"
    if not tensor.nbytes:
        return InputError(
            f"{found}: it is a placeholder, saved while DeepSpeed's ZeRO-3 or FSDP had the weights spread out.",
            "Gather them from the run's checkpoint with its zero_to_fp32.py, or `accelerate merge-weights`. "
            "Setting stage3_gather_16bit_weights_on_model_save avoids this.",
        )
    message = f"{found}, but config.json calls for {list(shape)}."
    is_vocabulary = tensor.name.endswith(("lm_head.weight", f"{FAMILIES[model.family].embedding}.weight"))
    if is_vocabulary and tensor.shape[1:] == shape[1:]:
        return InputError(message, f"If tokens were added in training, set its vocab_size to {tensor.shape[0]}.")
    if len(tensor.shape) < len(shape):
        return InputError(message, "FSDP flattens tensors so. Save the full state dict, with `save_pretrained`.")
    return InputError(message, _SAME_MODEL)


def left_over(checkpoint: Checkpoint, lost: Sequence[str]) -> InputError:
    """Return the error for tensors that no output would hold.

    --ignore-tensor is offered only for what lies outside the model, since a part of it changes its answers.
    """
    model, config = checkpoint.architecture, checkpoint.config
    family = FAMILIES[model.family]
    holds, in_layer = f"{checkpoint.name} holds {tensors(lost)}", family.layer.replace(".", r"\.").format(r"(\d{1,9})")
    layers = {int(match[1]) for name in lost if (match := re.search(in_layer, name))}
    if error := _of_another_kind(checkpoint):
        return error
    if layers and min(layers) >= model.layers and config.get("num_nextn_predict_layers"):
        patterns = (shlex.quote(f"*{family.layer.format(layer)}*") for layer in sorted(layers))
        return InputError(
            f"{holds}, for multi-token prediction (num_nextn_predict_layers), which no Neuron library runs.",
            f"The model's own answers do not use them: add {' '.join(f'--ignore-tensor {each}' for each in patterns)}.",
        )
    if layers and max(layers) >= model.layers:
        return InputError(f"{holds}, but the layer count in its config.json is {model.layers}.", _SAME_MODEL)
    message = f"{holds}, which a {model.family} model has no place for."
    if layers and all(name.endswith(".bias") for name in lost):
        field = "mlp_bias" if ".mlp." in lost[0] else "attention_bias"
        if family.biases == "as configured":
            return InputError(message, f"If the model was trained with these biases, set {field} in its config.json.")
        return MiscomputedError(message, f"No Neuron library runs a {model.family} model that has {field}.")
    if layers or any(name.startswith((family.prefix, "lm_head.")) for name in lost):
        return MiscomputedError(
            message, "Without them it would answer differently. Check that model_type in its config.json is its own."
        )
    pattern = shlex.quote("".join(char if char.isprintable() else "?" for char in _pattern_for(lost)))
    return InputError(message, f"If the model does not need it, add --ignore-tensor {pattern}; a * matches many.")


def tensors(names: Sequence[str], most: int = 3) -> str:
    """List the first few of these names, for a message."""
    return f"{'tensors' if names[1:] else 'tensor'} {some(names, most)}"


def _of_another_kind(checkpoint: Checkpoint) -> InputError | None:
    """Return the refusal for a checkpoint that is not a plain text generator, whichever tensor gave it away."""
    if parts := [name for name in checkpoint.tensors if _ADAPTER_PART.search(name)]:
        return MiscomputedError(
            f"{checkpoint.name} is a PEFT model saved whole, with its adapter not merged: it holds {tensors(parts)}.",
            "Save the adapter alone, with the PeftModel's own save_pretrained, and give that folder. We merge it.",
        )
    if parts := [name for name in checkpoint.tensors if _CLASSIFIER.match(name)]:
        return MiscomputedError(
            f"{checkpoint.name} is a classifier or a reward model: it holds {tensors(parts)}.",
            "We prepare only models that generate text.",
        )
    return None


def _weights_of_layers(checkpoint: Checkpoint) -> Iterator[str]:
    model = checkpoint.architecture
    family = FAMILIES[model.family]
    for index, shape in enumerate(model.shapes):
        layer, count = family.layer.format(index), len(shape.projections)
        shared = [family.attention_norm, *family.qkv[:count], *family.head_norms[:count]]
        shared += [family.attention_out if count else "", family.mlp_norm, *family.branch_norms]
        yield from (f"{layer}{module}.weight" for module in (*shared, family.router) if module)
        for expert in range(model.experts or 1):
            yield from (f"{layer}{module.format(expert)}.weight" for module in (*family.mlp_in, family.mlp_out))
    yield f"{family.final_norm}.weight"


def _pattern_for(names: Sequence[str]) -> str:
    """One that covers them all if they share a module, so that following the advice meets no second refusal."""
    module = names[0].partition(".")[0]
    return f"{module}.*" if names[1:] and all(name.startswith(f"{module}.") for name in names) else names[0]
