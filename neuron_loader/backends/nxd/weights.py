"""Where each module of a decoder goes in the rank files that NxD loads."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from neuron_loader.families.config import Architecture
from neuron_loader.families.layers import LayerShape
from neuron_loader.options.settings import Settings
from neuron_loader.plans import heads as arrange
from neuron_loader.plans.heads import HeadCounts, Heads
from neuron_loader.plans.matrix import Matrix, Split, copied, cut_columns, cut_rows, fuse, fuse_transposed
from neuron_loader.plans.modules import Layer, Module, Reader, cut_outputs
from neuron_loader.plans.outputs import Output
from neuron_loader.units import round_up

RANK_FILE = "tp{rank}_sharded_checkpoint.safetensors"
RECURRENT, PER_LAYER, SCALAR = "linear_attn", "per_layer", "layer_scalar"
"""The names of the parts that only our own decoder has."""
_PARTITIONS = 128  # of a NeuronCore's memory


@dataclass(frozen=True)
class RankFiles:
    """Makes outputs that have the same key and shape in every rank's file."""

    name: str
    tp: int
    ranks: Sequence[int]
    dtype: str
    transposed: Collection[str] = ()
    """The matrices that a kernel takes as [in, out], of "qkv", "out" and "mlp"."""
    small_dtype: str | None = None
    """Of norms and routers, if it is not `dtype`."""

    @classmethod
    def of(cls, folder: str, settings: Settings) -> "RankFiles":
        """Describe the rank files that `settings` call for in `folder`."""
        return cls(f"{folder}/{RANK_FILE}", settings.tp, settings.ranks or range(settings.tp), settings.dtype.upper())

    def tensor(self, key: str, dtype: str, split: Split, *shape: int) -> Output:
        """Make the output that holds `split` in this shape."""
        return Output(self.name, key, dtype, shape, split, self.ranks)

    def matrix(self, key: str, dtype: str, split: Split) -> Output:
        """Make the output that holds `split` as a matrix."""
        return self.tensor(key, dtype, split, split.height, split.width)

    def rank_number(self, name: str) -> Output:
        """Make the output that tells a module which rank it is on."""
        return self.tensor(f"{name}.rank", "I32", cut_rows(Matrix.column(range(self.tp)), self.tp), 1)

    def norm(self, name: str, norm: Module) -> Iterator[Output]:
        """Yield a norm's weight, of which every rank has a copy, and any bias. A norm that a layer lacks has none."""
        for key, column in ((f"{name}.weight", norm.weight), (f"{name}.bias", norm.bias)):
            if column and column.height:
                yield self.tensor(key, self.small_dtype or self.dtype, copied(column).T, column.height)

    def by_outputs(self, name: str, modules: Sequence[Module], part: str = "") -> Iterator[Output]:
        """Yield a column-parallel layer, in which each rank makes some of the outputs of each module."""
        return self._linear(name, modules[0], part, *cut_outputs(modules, self.tp))

    def by_inputs(self, name: str, module: Module, part: str = "") -> Iterator[Output]:
        """Yield a row-parallel layer, in which each rank takes some of the inputs."""
        bias, scales = (copied(column) if column else None for column in (module.bias, module.scales))
        return self._linear(name, module, part, cut_columns(module.weight, self.tp), bias, scales)

    def _linear(
        self, name: str, module: Module, part: str, weight: Split, bias: Split | None, scales: Split | None
    ) -> Iterator[Output]:
        weight = weight.T if part in self.transposed else weight
        yield self.matrix(f"{name}.weight", module.quantized_dtype or self.dtype, weight)
        if module.scale:
            yield self.tensor(f"{name}.scale", "F32", copied(module.scale), 1)
        if scales:
            yield self.tensor(f"{name}.scale", "F32", scales.T, scales.height, 1)
        if bias:
            yield self.tensor(f"{name}.bias", self.dtype, bias.T, bias.height)


def heads(model: Architecture, settings: Settings) -> Heads:
    """Return how attention heads are padded and repeated."""
    return heads_at(model, settings.tp)


def heads_at(model: HeadCounts, tp: int) -> Heads:
    """Return how attention heads are padded and repeated at a TP degree."""
    if tp % model.kv_heads == 0:
        return arrange.one_kv_head_a_rank(model, tp)
    if model.kv_heads % tp == 0:
        return Heads(arrange.as_stored(model.heads), arrange.as_stored(model.kv_heads))
    # The models expect this, although the libraries' own sharders fail on it unless the heads are ungrouped.
    return arrange.one_kv_head_each(model, tp)


def decoder(
    reader: Reader,
    files: RankFiles,
    *,
    fused_qkv: bool,
    vocab_parallel: bool = False,
    told_their_rank: Sequence[str] = (),
) -> Iterator[Output]:
    """Yield every weight of the model.

    `told_their_rank` names the modules, in each layer that has attention, that hold the rank's number.
    """
    for index, shape in enumerate(reader.model.shapes):
        yield from decoder_layer(files, index, reader.layer(index), shape, fused_qkv)
        if not shape.recurrence:
            yield from (files.rank_number(f"layers.{index}.{module}") for module in told_their_rank)
    yield from files.norm("norm", reader.norm(reader.family.final_norm))
    yield from files.by_outputs("lm_head", [reader.head()])
    yield from embedding(files, Matrix.of(reader.embedding()), vocab_parallel)


def decoder_layer(files: RankFiles, index: int, layer: Layer, shape: LayerShape, fused_qkv: bool) -> Iterator[Output]:
    """Yield the weights of one decoder layer."""
    at = f"layers.{index}."
    yield from files.norm(f"{at}input_layernorm", layer.attention_norm)
    if not shape.recurrence:
        yield from _attention(files, at, layer, heads_at(shape, files.tp), shape.head_dim, fused_qkv)
    mlp_norm, *branch_norms = later_norms(bool(layer.branch_norms))
    for name, norm in ((mlp_norm, layer.mlp_norm), *zip(branch_norms, layer.branch_norms, strict=True)):
        yield from files.norm(at + name, norm)
    yield from _experts(files, at, layer.router, layer) if layer.router else _mlp(files, at, layer)


def later_norms(has_branch_norms: bool) -> tuple[str, ...]:
    """Return the names of the norm before a layer's MLP, and of any after its attention and its MLP."""
    usual = "post_attention_layernorm"
    return ("pre_feedforward_layernorm", usual, "post_feedforward_layernorm") if has_branch_norms else (usual,)


def embedding(files: RankFiles, table: Matrix, vocab_parallel: bool) -> Iterator[Output]:
    """Yield the token embedding, cut by vocabulary or by width."""
    cut = cut_rows if vocab_parallel else cut_columns
    yield files.matrix("embed_tokens.weight", files.dtype, cut(table, files.tp))
    if vocab_parallel:
        yield files.rank_number("embed_tokens.rank_util")


def stored_name(source_name: str, fused: bool) -> str:
    """Return NxD's name for a module of transformers'."""
    parent, _, module = source_name.rpartition(".")
    if module in ("q_proj", "k_proj", "v_proj"):
        return f"{parent}.qkv_proj.{'Wqkv' if fused else module}"
    return f"{source_name}.o_proj" if module == "o_proj" else source_name


def _attention(files: RankFiles, at: str, layer: Layer, heads: Heads, head_dim: int, fused: bool) -> Iterator[Output]:
    qkv, out = layer.attention_with(heads, head_dim)
    groups = {"q": qkv} if fused else {letter: [module] for letter, module in zip("qkv", qkv, strict=False)}
    for letter, modules in groups.items():
        yield from files.by_outputs(stored_name(f"{at}self_attn.{letter}_proj", fused), modules, "qkv")
    yield from files.by_inputs(stored_name(f"{at}self_attn.o_proj", fused), out, "out")
    for letter, norm, order in zip("qk", layer.head_norms, heads, strict=False):
        name = f"{at}self_attn.{letter}_layernorm"
        if layer.norms_span_heads:
            share = cut_rows(norm.weight.pick(order, head_dim), files.tp)
            yield files.tensor(f"{name}.weight", files.dtype, share.T, share.height)
        else:
            yield from files.norm(name, norm)


def _mlp(files: RankFiles, at: str, layer: Layer) -> Iterator[Output]:
    ((*gates, up),), (down,) = layer.mlp_in, layer.mlp_out
    if down.scales and "mlp" in files.transposed:
        yield from _mlp_for_fp8_kernel(files, at, gates[0], up, down)
        return
    if gates:
        yield from files.by_outputs(f"{at}mlp.gate_proj", gates, "mlp")
    yield from files.by_outputs(f"{at}mlp.up_proj", [up], "mlp")
    yield from files.by_inputs(f"{at}mlp.down_proj", down, "mlp")


def _mlp_for_fp8_kernel(files: RankFiles, at: str, gate: Module, up: Module, down: Module) -> Iterator[Output]:
    """Each rank's width is padded to fill whole partitions, and each partition has a copy of the scales."""

    def share(matrix: Matrix) -> Split:
        split = cut_rows(matrix, files.tp)
        return split.padded(round_up(split.height, _PARTITIONS))

    assert gate.scales and up.scales and down.scales
    for name, weight, scales in (
        ("gate_proj", share(gate.weight).T, share(gate.scales)),
        ("up_proj", share(up.weight).T, share(up.scales)),
        ("down_proj", share(down.weight.T), copied(down.scales)),
    ):
        yield files.matrix(f"{at}mlp.{name}.weight", "F8_E4M3", weight)
        yield files.matrix(f"{at}mlp.{name}.scale", "F32", fuse([scales.T] * _PARTITIONS))


def _experts(files: RankFiles, at: str, router: Module, layer: Layer) -> Iterator[Output]:
    """Yield the router and the experts. Every rank holds a share of each expert, transposed, one after another."""
    yield files.matrix(f"{at}mlp.router.linear_router.weight", files.small_dtype or files.dtype, copied(router.weight))
    for name, experts in (
        ("gate_up_proj", [[cut_rows(module.weight, files.tp) for module in modules] for modules in layer.mlp_in]),
        ("down_proj", [[cut_columns(module.weight, files.tp)] for module in layer.mlp_out]),
    ):
        split = fuse_transposed(experts)
        shape = len(experts), split.height // len(experts), split.width
        yield files.tensor(f"{at}mlp.expert_mlps.mlp_op.{name}.weight", files.dtype, split, *shape)
