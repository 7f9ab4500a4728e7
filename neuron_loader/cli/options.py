"""The flags that several commands share. Each reaches the library as the keyword of the same name, None if absent."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from neuron_loader import settings

Command = TypeVar("Command", bound=Callable[..., Any])


def _group(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def add(command: Command) -> Command:
        for option in reversed(options):
            option(command)
        return command

    return add


revision_option = click.option("--revision", help="Branch, tag or commit of a hub model.  [default: main]")

instance_option = click.option(
    "--instance", metavar="NAME", help="Check that the model fits this instance type.  [default: this machine's]"
)

memory_option = click.option(
    "--max-memory",
    metavar="SIZE",
    default=settings.DEFAULT_MAX_MEMORY,
    show_default=True,
    help="Cap on the peak resident memory of converting.",
)

weight_options = _group(
    click.option("--tp", type=int, metavar="N", help=f"Tensor-parallel degree.  [default: {settings.DEFAULT_TP}]"),
    click.option(
        "--layout",
        type=click.Choice(["auto", *settings.LAYOUTS]),
        help="transformers-neuronx or NxD Inference.  [default: the installed one, else tnx]",
    ),
    click.option(
        "--dtype",
        type=click.Choice(["auto", *settings.DTYPES]),
        help="Type of the stored weights.  [default: the checkpoint's, with f32 as bf16]",
    ),
    click.option("--quantize", type=click.Choice(settings.QUANTIZATIONS), help="Store matrices in 8 bits."),
    click.option("--ranks", metavar="LIST", help="Write only these ranks' files, such as 0-31 (nxdi)."),
    click.option(
        "--ignore-tensor",
        "ignore_tensors",
        metavar="PATTERN",
        multiple=True,
        help="Agree to lose source tensors that the layout has no place for. Takes * and may be repeated.",
    ),
)

shape_options = _group(
    click.option("--neuron-config", metavar="JSON", help="Keywords for the library's own NeuronConfig."),
    click.option(
        "--for-vllm",
        metavar="VERSION|none",
        help="Take the options that this vLLM will ask for.  [default: the installed one, else none]",
    ),
    click.option(
        "--max-model-len",
        type=int,
        metavar="N",
        help=f"Longest sequence.  [default: {settings.DEFAULT_MAX_MODEL_LEN}, or the model's limit if lower]",
    ),
    click.option(
        "--max-num-seqs",
        type=int,
        metavar="N",
        help=f"Sequences at once.  [default: {settings.DEFAULT_MAX_NUM_SEQS}, "
        f"or {settings.DEFAULT_VLLM_MAX_NUM_SEQS} for vLLM]",
    ),
    click.option("--prompt-buckets", metavar="N,N", help="Prompt lengths to compile a graph for."),
    click.option("--token-buckets", metavar="N,N", help="Sequence lengths to compile a next-token graph for."),
    click.option("--target", type=click.Choice(settings.TARGETS), help="Chip to compile for.  [default: trn1/inf2]"),
    click.option("--compiler-flags", metavar="FLAGS", help="More flags for neuronx-cc."),
)

compiler_options = _group(
    click.option(
        "--compile-memory",
        metavar="SIZE",
        help="Stop compilers that pass this much memory.  [default: what is available, less a margin]",
    ),
    click.option("--cached-only", is_flag=True, help="Fail rather than compile a graph that is not in the cache."),
)
