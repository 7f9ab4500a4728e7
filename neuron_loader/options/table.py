"""Defines every option once: its flag, its Python keyword, its key in the plugin's variable, its help and its parser.

To add an option, add a row to `Options` or `WorkOptions`. One that decides weights or graphs also gets a field in
`Settings`, which `resolve` fills from the row of the same name.
"""

import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, TypedDict, get_type_hints

from neuron_loader.errors import InputError
from neuron_loader.options import parsing, settings
from neuron_loader.units import type_name

Group = Literal["source", "weights", "graphs", "output", "host", "compiler"]


@dataclass(frozen=True)
class Option:
    """One row of the table."""

    group: Group
    help: str
    parse: parsing.Parser
    metavar: str | None = None
    """None for a switch."""
    default: str | None = None
    """In words, for --help. Whoever uses the option supplies the value."""
    flags: tuple[str, ...] = ()
    """The first is the one that we print. With none given here, it follows the option's name."""
    in_vllm: bool = False
    """vLLM has a setting for it, so the plugin takes it from there."""

    @property
    def flag(self) -> str:
        """The flag that messages and printed commands use."""
        return self.flags[0]

    @property
    def described(self) -> str:
        """The help, with the choices and the default."""
        choices = f" One of {self.metavar.replace('|', ', ')}." if "|" in (self.metavar or "") and self.metavar else ""
        return f"{self.help}{choices}" + (f" Default: {self.default}." if self.default else "")


def _choice(group: Group, help: str, choices: tuple[str, ...], also: Mapping[str, str] = {}, **rest: Any) -> Option:
    shown = tuple(map(type_name, choices))
    spellings = {**also, **dict(zip(shown, choices, strict=True))}
    return Option(group, help, parsing.one_of(choices, spellings, shown), "|".join(shown), **rest)


_DTYPE_SPELLINGS = {long: short for short, long in settings.TORCH_DTYPES.items()} | {"fp16": "f16", "fp32": "f32"}
_LENGTH, _BUCKETS = parsing.count(1 << 24), parsing.numbers(1, "128,512,2048")


class Options(TypedDict, total=False):
    """What is asked of a model: where it comes from, and what decides its weights and graphs. None is not given."""

    revision: Annotated[
        str | None, Option("source", "Branch, tag or commit of a hub model.", parsing.text, "REV", "main", in_vllm=True)
    ]
    adapter: Annotated[
        str | os.PathLike[str] | None,
        Option("source", "Merge this LoRA adapter; none ignores one.", parsing.path, "ADAPTER"),
    ]
    tokenizer: Annotated[
        str | os.PathLike[str] | None,
        Option("source", "Take the tokenizer and chat template from this other model.", parsing.path, "MODEL"),
    ]
    draft: Annotated[
        str | os.PathLike[str] | None,
        Option("source", "A small model, or an EAGLE head, for speculative decoding. For nxdi.", parsing.path, "MODEL"),
    ]
    hf_overrides: Annotated[
        Mapping[str, Any] | str | None,
        Option("source", "Replace config.json's RoPE fields, as vLLM does.", parsing.rope_overrides, "JSON"),
    ]
    tp: Annotated[
        int | None,
        Option(
            "weights",
            "NeuronCores that share the model.",
            parsing.count(1024),
            "N",
            str(settings.DEFAULT_TP),
            flags=("--tp", "--tensor-parallel-size"),
            in_vllm=True,
        ),
    ]
    sdk: Annotated[
        str | None,
        Option("graphs", "Neuron SDK of the serving host, such as 2.28.", parsing.release, "VERSION"),
    ]
    layout: Annotated[
        str | None,
        _choice(
            "weights",
            "The Neuron library to write files for.",
            ("auto", *settings.LAYOUTS),
            default="the SDK's, or else the installed one that can run the model",
            in_vllm=True,
        ),
    ]
    dtype: Annotated[
        str | None,
        _choice(
            "weights",
            "Type of the stored weights.",
            ("auto", *settings.DTYPES),
            _DTYPE_SPELLINGS,
            default="the checkpoint's, with f32 as bf16 except for GPT-2",
            in_vllm=True,
        ),
    ]
    quantize: Annotated[
        str | None,
        _choice("weights", "Store matrices in 8 bits.", settings.QUANTIZATIONS),
    ]
    ranks: Annotated[
        Sequence[int] | str | None,
        Option("weights", "Write only these ranks' files, such as 0-31.", parsing.numbers(0, "0-31"), "LIST"),
    ]
    ignore_tensors: Annotated[
        Sequence[str] | None,
        Option(
            "weights",
            "Agree to lose source tensors that the layout has no place for. Takes * and may be repeated.",
            parsing.texts,
            "PATTERN",
            flags=("--ignore-tensor",),
        ),
    ]
    for_library: Annotated[
        str | None,
        Option(
            "weights",
            "The release of the library to prepare for, where the weights depend on it.",
            parsing.release,
            "VERSION",
            "the SDK's, else the installed one, else the newest that runs on Inf2",
        ),
    ]
    neuron_config: Annotated[
        Mapping[str, Any] | str | None,
        Option("graphs", "Keywords for the library's own NeuronConfig.", parsing.json_object, "JSON"),
    ]
    for_vllm: Annotated[
        str | None,
        Option(
            "graphs",
            "Take the options that this vLLM will ask for.",
            parsing.text,
            "VERSION|none",
            "the SDK's, else the installed one, else none",
        ),
    ]
    max_model_len: Annotated[
        int | None,
        Option(
            "graphs",
            "Longest sequence, such as 8192 or 32K.",
            parsing.length,
            "N",
            f"{settings.DEFAULT_MAX_MODEL_LEN}, or the model's limit if lower",
            in_vllm=True,
        ),
    ]
    max_num_seqs: Annotated[
        int | None,
        Option(
            "graphs",
            "Sequences at once.",
            _LENGTH,
            "N",
            f"{settings.DEFAULT_MAX_NUM_SEQS}, or {settings.DEFAULT_VLLM_MAX_NUM_SEQS} for vLLM",
            flags=("--max-num-seqs", "--batch-size"),
            in_vllm=True,
        ),
    ]
    sampling: Annotated[
        str | None,
        _choice(
            "graphs",
            "Where vLLM chooses tokens. The device takes only temperature and top_k.",
            ("host", "device"),
            default="host, or as a prepared folder was compiled",
        ),
    ]
    prompt_buckets: Annotated[
        Sequence[int] | str | None, Option("graphs", "Prompt lengths to compile a graph for.", _BUCKETS, "N,N")
    ]
    token_buckets: Annotated[
        Sequence[int] | str | None,
        Option("graphs", "Sequence lengths to compile a next-token graph for.", _BUCKETS, "N,N"),
    ]
    unroll: Annotated[
        int | None,
        Option("graphs", "Layers in a token graph; fewer are lighter to compile. For tnx.", _LENGTH, "N", "all"),
    ]
    context_unroll: Annotated[int | None, Option("graphs", "Layers in a prompt graph. For tnx.", _LENGTH, "N")]
    target: Annotated[
        str | None, _choice("graphs", "Chip to compile for.", settings.TARGETS, default="the instance's, else trn1")
    ]
    compiler_flags: Annotated[str | None, Option("graphs", "More flags for neuronx-cc.", parsing.text, "FLAGS")]


class WorkOptions(TypedDict, total=False):
    """How the work is to be done. None of these changes the model, and each call names the ones that it takes."""

    out: Annotated[
        str | os.PathLike[str],
        Option(
            "output",
            "A folder, or s3://bucket/prefix.",
            parsing.path,
            "DIR",
            "in the cache",
        ),
    ]
    keep_download: Annotated[
        bool, Option("output", "Download into the hub's cache, rather than stream.", parsing.switch)
    ]
    force: Annotated[bool, Option("output", "Convert even if the folder is there already.", parsing.switch)]
    compile: Annotated[
        str,
        _choice(
            "output", "Whether to compile the graphs; auto does if it can.", ("auto", "require", "skip"), default="auto"
        ),
    ]
    max_memory: Annotated[
        str | int,
        Option("host", "Peak memory of converting.", parsing.size, "SIZE", settings.DEFAULT_MAX_MEMORY),
    ]
    instance: Annotated[
        str, Option("host", "Check that the model fits this instance type.", parsing.text, "NAME", "this machine's")
    ]
    compile_memory: Annotated[
        str | int,
        Option(
            "compiler",
            "Stop compilers that pass this much memory.",
            parsing.size,
            "SIZE",
            "what is available, less a margin",
        ),
    ]
    cached_only: Annotated[
        bool, Option("compiler", "Fail rather than compile a graph that is not in the cache.", parsing.switch)
    ]
    no_fallback: Annotated[
        bool,
        Option("compiler", "Fail rather than make slower graphs when the compiler runs out of memory.", parsing.switch),
    ]
    ray: Annotated[
        str,
        Option("compiler", "Run the compilers on this Ray cluster, such as ray://HEAD:10001.", parsing.ray, "ADDRESS"),
    ]


def _rows(table: type) -> dict[str, Option]:
    rows = {name: hint.__metadata__[0] for name, hint in get_type_hints(table, include_extras=True).items()}
    return {name: replace(row, flags=row.flags or (f"--{name.replace('_', '-')}",)) for name, row in rows.items()}


MODEL_OPTIONS = _rows(Options)
TABLE = MODEL_OPTIONS | _rows(WorkOptions)
PLUGIN_OPTIONS = tuple(sorted(name for name, row in TABLE.items() if row.group != "output" and not row.in_vllm))
"""Those that reach the vLLM plugin through its own variable."""


def checked(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options that were given, parsed. None and "auto" count as not given."""
    given = {}
    for name, value in options.items():
        if name not in TABLE:
            raise InputError(f"{name} is not an option.", f"The options are {', '.join(MODEL_OPTIONS)}.")
        if value is not None and (not isinstance(value, tuple) or value):
            given[name] = TABLE[name].parse(value, TABLE[name].flag)
    return {name: value for name, value in given.items() if value != "auto" or TABLE[name].group == "source"}


def in_groups(options: Mapping[str, Any], *groups: Group) -> dict[str, Any]:
    """Return the options that belong to any of these groups."""
    return {name: value for name, value in options.items() if TABLE[name].group in groups}


def to_flags(options: Mapping[str, Any]) -> list[str]:
    """Return the words of a command line that asks for the same."""
    words = []
    for name, value in checked(options).items():
        row = TABLE[name]
        if row.parse is parsing.switch:
            words += [row.flag] if value else []
        elif value:
            values = value if row.parse is parsing.texts else [_as_text(value)]
            for each in values:
                words += [f"{row.flag}={each}"] if each.startswith("-") else [row.flag, each]
    return words


def _as_text(value: object) -> str:
    if isinstance(value, tuple):
        is_run = len(value) > 2 and value[-1] - value[0] == len(value) - 1 and value[-1] < 10_000
        return f"{value[0]}-{value[-1]}" if is_run else ",".join(map(str, value))
    return json.dumps(value) if isinstance(value, dict) else type_name(str(value))
