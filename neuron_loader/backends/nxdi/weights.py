"""Where each module goes in NxD Inference's rank files."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from neuron_loader.backends.nxdi import options
from neuron_loader.checkpoint.types import Checkpoint
from neuron_loader.errors import InputError
from neuron_loader.families.config import Architecture
from neuron_loader.plans.heads import Heads
from neuron_loader.plans.matrix import Matrix, Scheme, Split, copied, cut_columns, cut_rows, fuse
from neuron_loader.plans.modules import Layer, Module, Reader, cut_outputs
from neuron_loader.plans.outputs import Output, Plan
from neuron_loader.settings import TORCH_DTYPES, Settings

RANK_FILE = "weights/tp{rank}_sharded_checkpoint.safetensors"
_INT8 = Scheme("I8", 127, least_scale=2**-23, by_reciprocal=True)


def plan(checkpoint: Checkpoint, config: Mapping[str, Any], settings: Settings, storage: Mapping[str, Any]) -> Plan:
    model, fused = Architecture.of(config), "fused_qkv" in storage
    unconverted = storage.get("modules_to_not_convert", ())

    def scheme_for(name: str) -> Scheme | None:
        left_alone = any(part in _stored_name(name, fused) for part in unconverted)
        return _INT8 if settings.quantize and not left_alone else None

    reader = Reader(checkpoint, scheme_for)
    files = _Files(settings.tp, settings.ranks or range(settings.tp), settings.dtype.upper())
    heads = options.heads(model, settings)
    outputs = [files.rank_number("rank_util")]
    for index in range(model.layers):
        at, layer = f"layers.{index}.", reader.layer(index)
        outputs += files.norm(f"{at}input_layernorm", layer.attention_norm)
        outputs += _attention(files, at, layer, heads, model.head_dim, fused)
        outputs += files.norm(f"{at}post_attention_layernorm", layer.mlp_norm)
        outputs += _experts(files, at, layer.router, layer) if layer.router else _mlp(files, at, layer)
        if model.family != "mixtral":
            outputs.append(files.rank_number(f"{at}self_attn.rank_util"))
        if model.family == "qwen3_moe":
            outputs.append(files.rank_number(f"{at}mlp.expert_mlps.spmd_rank"))
    outputs += files.norm("norm", reader.norm(reader.family.final_norm))
    outputs += files.by_outputs("lm_head", [reader.head(stored_beats_tied=False)])
    cut = cut_rows if "vocab_parallel" in storage else cut_columns
    outputs.append(files.matrix("embed_tokens.weight", files.dtype, cut(Matrix.of(reader.embedding()), files.tp)))
    if "vocab_parallel" in storage:
        outputs.append(files.rank_number("embed_tokens.rank_util"))

    for part in unconverted:
        if not any(part in output.key for output in outputs):
            raise InputError(
                f"--neuron-config: modules_to_not_convert has {part}, which is in no module's name.",
                "Use a part of NxD Inference's own names, such as lm_head or layers.0.mlp.",
            )
    config = {**config, "torch_dtype": TORCH_DTYPES[settings.dtype]}
    if model.family == "qwen3_moe":  # whose class has no default for it
        config["head_dim"] = model.head_dim
    return reader.plan(outputs, config, settings.ignore_tensors)


@dataclass(frozen=True)
class _Files:
    """Makes outputs that have the same key and shape in every rank's file."""

    tp: int
    ranks: Sequence[int]
    dtype: str

    def tensor(self, key: str, dtype: str, split: Split, *shape: int) -> Output:
        return Output(RANK_FILE, key, dtype, shape, split, self.ranks)

    def matrix(self, key: str, dtype: str, split: Split) -> Output:
        return self.tensor(key, dtype, split, split.height, split.width)

    def rank_number(self, name: str) -> Output:
        return self.tensor(f"{name}.rank", "I32", cut_rows(Matrix.column(range(self.tp)), self.tp), 1)

    def norm(self, name: str, norm: Module) -> Iterator[Output]:
        yield self.tensor(f"{name}.weight", self.dtype, copied(norm.weight).T, norm.weight.height)

    def by_outputs(self, name: str, modules: Sequence[Module]) -> Iterator[Output]:
        return self._linear(name, modules[0], *cut_outputs(modules, self.tp))

    def by_inputs(self, name: str, module: Module) -> Iterator[Output]:
        bias, scales = (copied(column) if column else None for column in (module.bias, module.scales))
        return self._linear(name, module, cut_columns(module.weight, self.tp), bias, scales)

    def _linear(
        self, name: str, module: Module, weight: Split, bias: Split | None, scales: Split | None
    ) -> Iterator[Output]:
        yield self.matrix(f"{name}.weight", module.quantized_dtype or self.dtype, weight)
        if scales:
            yield self.tensor(f"{name}.scale", "F32", scales.T, scales.height, 1)
        if bias:
            yield self.tensor(f"{name}.bias", self.dtype, bias.T, bias.height)


def _stored_name(source_name: str, fused: bool) -> str:
    parent, _, module = source_name.rpartition(".")
    if module in ("q_proj", "k_proj", "v_proj"):
        return f"{parent}.qkv_proj.{'Wqkv' if fused else module}"
    return f"{source_name}.o_proj" if module == "o_proj" else source_name


def _attention(files: _Files, at: str, layer: Layer, heads: Heads, head_dim: int, fused: bool) -> Iterator[Output]:
    qkv, out = layer.attention_with(heads, head_dim)
    for letter, modules in zip("qkv", [qkv] if fused else [[module] for module in qkv], strict=False):
        yield from files.by_outputs(_stored_name(f"{at}self_attn.{letter}_proj", fused), modules)
    yield from files.by_inputs(_stored_name(f"{at}self_attn.o_proj", fused), out)
    for letter, norm in zip("qk", layer.head_norms, strict=False):
        yield from files.norm(f"{at}self_attn.{letter}_layernorm", norm)


def _mlp(files: _Files, at: str, layer: Layer) -> Iterator[Output]:
    ((gate, up),), (down,) = layer.mlp_in, layer.mlp_out
    yield from files.by_outputs(f"{at}mlp.gate_proj", [gate])
    yield from files.by_outputs(f"{at}mlp.up_proj", [up])
    yield from files.by_inputs(f"{at}mlp.down_proj", down)


def _experts(files: _Files, at: str, router: Module, layer: Layer) -> Iterator[Output]:
    """Every rank holds a share of every expert, transposed, one expert after another."""
    yield files.matrix(f"{at}mlp.router.linear_router.weight", files.dtype, copied(router.weight))
    for name, experts in (
        ("gate_up_proj", [cut_outputs(modules, files.tp)[0].T for modules in layer.mlp_in]),
        ("down_proj", [cut_columns(module.weight, files.tp).T for module in layer.mlp_out]),
    ):
        shape = len(experts), experts[0].height, experts[0].width
        yield files.tensor(f"{at}mlp.expert_mlps.mlp_op.{name}.weight", files.dtype, fuse(experts), *shape)
