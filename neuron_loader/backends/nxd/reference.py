"""Finds each part of the model in NxD's rank files, where one file holds a rank of every layer."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from neuron_loader.backends.nxd.weights import PER_LAYER, RECURRENT, SCALAR, heads_at, later_norms
from neuron_loader.errors import UnsupportedError
from neuron_loader.reference.attention import Attention, RankAttention
from neuron_loader.reference.linear import Linear
from neuron_loader.reference.model import DecoderLayer, Model
from neuron_loader.reference.parts import Embedding, Experts, Mixture, Mlp, Norm, NormAcrossRanks
from neuron_loader.reference.per_layer import PerLayerBranch, PerLayerEmbedding
from neuron_loader.reference.recipe import Recipe
from neuron_loader.reference.recurrence import RankRecurrence, Recurrent
from neuron_loader.reference.stored import Tensors, item
from neuron_loader.store.formats.manifest import Folder


def assemble(folder: Folder, weights: str, recipe: Recipe, transposed: Collection[str] = (), prefix: str = "") -> Model:
    """Return the CPU model that reads a folder's rank files.

    `weights` is where the rank files lie in the folder. `transposed` is as in `RankFiles`; keys have `prefix`.
    """
    settings = folder.manifest.settings
    if settings.ranks is not None and len(settings.ranks) < settings.tp:
        raise UnsupportedError(
            f"{folder.name} holds {len(settings.ranks)} of {settings.tp} ranks, and the CPU model needs them all.",
            "Check it with `neuron-prep verify`, or prepare it without --ranks.",
        )
    files = (f"{weights}/tp{rank}_sharded_checkpoint.safetensors" for rank in range(settings.tp))
    ranks = [
        _Rank(Tensors.read(folder.open(file)).under(prefix), rank, recipe, transposed)
        for rank, file in enumerate(files)
    ]
    # Only an embedding that is cut by vocabulary needs to know its rank.
    cut_by_row = ranks[0].tensors.find("embed_tokens.rank_util.rank") is not None
    tokens = Embedding([rank.tensors.get("embed_tokens.weight") for rank in ranks], recipe.hidden, cut_by_row)
    layers = [_layer(ranks, index, recipe) for index in range(recipe.layers)]
    heads = [(rank.norm("norm"), rank.linear("lm_head")) for rank in ranks]
    return Model(recipe, tokens, layers, heads, per_layer=_per_layer(ranks, recipe) if recipe.per_layer_width else None)


@dataclass(frozen=True)
class _Rank:
    """One rank's view of its file."""

    tensors: Tensors
    rank: int
    recipe: Recipe
    transposed: Collection[str]

    def norm(self, name: str) -> Norm:
        """Return the norm with this name."""
        weight, bias, recipe = self.tensors.get(f"{name}.weight"), self.tensors.find(f"{name}.bias"), self.recipe
        return Norm(weight, recipe.epsilon, bias, recipe.norm_offset, recipe.family.centres_norms)

    def linear(self, name: str, part: str = "", summed: bool = False) -> Linear:
        """Return the linear layer with this name.

        Where the ranks' results are `summed`, each has the whole bias and NxD adds it once, after the sum.
        """
        bias = None if summed and self.rank else self.tensors.find(f"{name}.bias")
        scale, transposed = self.tensors.find(f"{name}.scale"), part in self.transposed
        if scale and transposed:  # a kernel has them in every row
            scale = item(scale, scale.shape[0] - 1)
        return Linear(self.tensors.get(f"{name}.weight"), transposed, scale, bias)


def _layer(ranks: list[_Rank], index: int, recipe: Recipe) -> DecoderLayer:
    layer, family, sizes = f"layers.{index}", recipe.family, recipe.shapes[index].recurrence
    mlp_norm, *branch_norms = later_norms(bool(family.branch_norms))
    mixer = (
        Recurrent([_recurrence(rank, layer, sizes.key_size) for rank in ranks]) if sizes else _attention(ranks, index)
    )
    mlp = _mixture if recipe.experts_per_token and index not in recipe.dense_layers else _mlp
    before = "input_layernorm" if family.parallel_branches else family.mlp_norm and mlp_norm
    mlps = [(rank.norm(f"{layer}.{before}") if before else None, mlp(rank, f"{layer}.mlp")) for rank in ranks]
    after = [[rank.norm(f"{layer}.{name}") for rank in ranks] for name in branch_norms] or [[], []]
    own = [_per_layer_branch(rank, f"{layer}.{PER_LAYER}") for rank in ranks] if recipe.per_layer_width else []
    scalars = [rank.tensors.get(f"{layer}.{SCALAR}") for rank in ranks] if family.layer_scalar else []
    return DecoderLayer(mixer, mlps, recipe.scales.branches, after[0], after[1], family.parallel_branches, own, scalars)


def _attention(ranks: list[_Rank], index: int) -> Attention:
    recipe, layer = ranks[0].recipe, f"layers.{index}"
    shape, across = recipe.shapes[index], []
    if recipe.family.norms_span_heads:
        for letter, order in zip("qk", heads_at(shape, len(ranks)), strict=True):
            pieces = [rank.tensors.get(f"{layer}.self_attn.{letter}_layernorm.weight") for rank in ranks]
            across.append(NormAcrossRanks(pieces, recipe.epsilon, order.count(None)))
    return Attention.of(recipe, index, [_heads(rank, layer, shape.projections) for rank in ranks], across)


def _heads(rank: _Rank, layer: str, letters: str) -> RankAttention:
    prefix, family = f"{layer}.self_attn", rank.recipe.family
    names = ["Wqkv"] if rank.tensors.find(f"{prefix}.qkv_proj.Wqkv.weight") else [f"{it}_proj" for it in letters]
    qkv = [rank.linear(f"{prefix}.qkv_proj.{name}", "qkv") for name in names]
    out = rank.linear(f"{prefix}.o_proj.o_proj", "out", summed=True)
    normed = letters[:2] if family.head_norms and not family.norms_span_heads else ""
    head_norms = [rank.norm(f"{prefix}.{letter}_layernorm") for letter in normed]
    return RankAttention(rank.norm(f"{layer}.input_layernorm") if family.attention_norm else None, qkv, out, head_norms)


def _recurrence(rank: _Rank, layer: str, key_size: int) -> RankRecurrence:
    prefix = f"{layer}.{RECURRENT}"
    return RankRecurrence(
        norm=rank.norm(f"{layer}.input_layernorm"),
        qkv=rank.linear(f"{prefix}.in_proj_qkv"),
        taps=rank.tensors.get(f"{prefix}.convolution.weight"),
        rates=[rank.linear(f"{prefix}.rates")],
        decay_bias=rank.tensors.get(f"{prefix}.decay.bias"),
        decay_log_rate=rank.tensors.get(f"{prefix}.decay.log_rate"),
        head_norm=replace(rank.norm(f"{prefix}.norm"), offset=0.0),
        gate=rank.linear(f"{prefix}.in_proj_z"),
        out=rank.linear(f"{prefix}.out_proj", summed=True),
        key_size=key_size,
    )


def _per_layer(ranks: list[_Rank], recipe: Recipe) -> PerLayerEmbedding:
    shards = [rank.tensors.get(f"{PER_LAYER}.embedding.weight") for rank in ranks]
    projections = [(rank.linear(f"{PER_LAYER}.projection"), rank.norm(f"{PER_LAYER}.norm")) for rank in ranks]
    return PerLayerEmbedding(Embedding(shards, recipe.layers * recipe.per_layer_width), projections)


def _per_layer_branch(rank: _Rank, prefix: str) -> PerLayerBranch:
    gate, out = rank.linear(f"{prefix}.gate"), rank.linear(f"{prefix}.out")
    return PerLayerBranch(gate, rank.recipe.activation, out, rank.norm(f"{prefix}.norm"))


def _mlp(rank: _Rank, prefix: str) -> Mlp:
    gated = rank.recipe.family.gated
    ins = [rank.linear(f"{prefix}.{name}", "mlp") for name in (("gate_proj", "up_proj") if gated else ("up_proj",))]
    return Mlp(ins, rank.linear(f"{prefix}.down_proj", "mlp", summed=True), rank.recipe.activation, gated)


def _mixture(rank: _Rank, prefix: str) -> Mixture:
    gate_up = rank.tensors.get(f"{prefix}.expert_mlps.mlp_op.gate_up_proj.weight")
    down = rank.tensors.get(f"{prefix}.expert_mlps.mlp_op.down_proj.weight")

    def expert(index: int) -> Experts:
        ins, out = Linear(item(gate_up, index), transposed=True), Linear(item(down, index), transposed=True)
        return Experts([index], Mlp([ins], out, rank.recipe.activation))

    experts = [expert(index) for index in range(down.shape[0])]
    return Mixture(rank.linear(f"{prefix}.router.linear_router"), experts, rank.recipe.experts_per_token)
