"""Finds each part of the model in a checkpoint's own tensors, as one rank that is neither padded nor cut."""

from dataclasses import replace

import numpy as np

from neuron_loader.checkpoint.names import HEAD, Naming
from neuron_loader.checkpoint.types import Checkpoint
from neuron_loader.families import llama
from neuron_loader.families.family import Family
from neuron_loader.families.layers import Recurrence
from neuron_loader.plans.modules import Reader
from neuron_loader.reference.attention import Attention, RankAttention
from neuron_loader.reference.linear import Linear
from neuron_loader.reference.model import DecoderLayer, Model
from neuron_loader.reference.parts import Embedding, Experts, Mixture, Mlp, Norm, NormAcrossRanks
from neuron_loader.reference.per_layer import PerLayerBranch, PerLayerEmbedding
from neuron_loader.reference.recipe import Recipe
from neuron_loader.reference.recurrence import RankRecurrence, Recurrent
from neuron_loader.reference.stored import Floats


def assemble(checkpoint: Checkpoint) -> Model:
    """Return the CPU model that reads a checkpoint. No weight is read until it is fed."""
    return _Modules(checkpoint).model()


class _Modules:
    """Makes the parts of the model by name. Of the converter, it uses only the check of each tensor's shape."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._recipe = Recipe.of_config(checkpoint.config, checkpoint.name)
        self._family, self._sizes = self._recipe.family, checkpoint.architecture
        self._reader, self._naming = Reader(checkpoint, lambda role: None), Naming(checkpoint)

    def model(self) -> Model:
        family, sizes = self._family, self._sizes
        table, positions = self._reader.embedding(), None
        if family.positions:
            rows = (sizes.max_positions or 0) + family.unused_positions
            positions = Embedding([self._reader.tensor(f"{family.positions}.weight", rows, sizes.hidden)], sizes.hidden)
        head = table if sizes.tied else self._reader.tensor(f"{HEAD}.weight", sizes.vocab, sizes.hidden)
        return Model(
            self._recipe,
            Embedding([table], sizes.hidden),
            [self._layer(index) for index in range(sizes.layers)],
            [(self._norm(family.final_norm), Linear(head))],
            positions,
            [self._norm(family.embedding_norm)] if family.embedding_norm else [],
            self._per_layer_embedding(),
        )

    def _layer(self, index: int) -> DecoderLayer:
        family, sizes, recipe = self._family, self._sizes, self._recipe
        at, shape = family.layer.format(index), sizes.shapes[index]
        mixer = self._recurrent(at, shape.recurrence) if shape.recurrence else self._attention(at, index)
        mlp: Mlp | Mixture
        if index in sizes.dense_layers:
            mlp = self._mlp(at, llama.FAMILY, sizes.dense_mlp)
        elif family.router:
            experts = [Experts([each], self._mlp(at, family, sizes.mlp, each)) for each in range(sizes.experts)]
            mlp = Mixture(self._linear(at + family.router, sizes.experts), experts, recipe.experts_per_token)
        else:
            mlp = self._mlp(at, family, shape.mlp)
        after = [[self._norm(at + name)] for name in family.branch_norms] or [[], []]
        before = family.attention_norm if family.parallel_branches else family.mlp_norm
        mlps = [(self._norm(at + before) if before else None, mlp)]
        return DecoderLayer(
            mixer,
            mlps,
            recipe.scales.branches,
            after[0],
            after[1],
            family.parallel_branches,
            self._per_layer_branches(at),
            [self._reader.tensor(at + family.layer_scalar, 1)] if family.layer_scalar else [],
        )

    def _attention(self, at: str, index: int) -> Attention:
        family, sizes, shape = self._family, self._sizes, self._sizes.shapes[index]
        widths = sizes.query_key_value_widths(index)
        outputs = [sum(widths)] if family.qkv_packing else widths
        qkv = [self._linear(at + name, width) for name, width in zip(family.qkv, outputs, strict=False)]
        out = self._linear(at + family.attention_out, sizes.hidden, shape.heads * shape.head_dim)
        sized = zip(family.head_norms, sizes.head_norm_sizes(index), strict=False)
        norms = [self._norm(at + name, size) for name, size in sized]
        across = [NormAcrossRanks([norm.weight], norm.epsilon) for norm in norms] if family.norms_span_heads else []
        before = self._norm(at + family.attention_norm) if family.attention_norm else None
        rank = RankAttention(before, qkv, out, [] if across else norms, family.qkv_packing == "by head")
        return Attention.of(self._recipe, index, [rank], across, _alibi_slopes(sizes.heads) if family.alibi else None)

    def _recurrent(self, at: str, sizes: Recurrence) -> Recurrent:
        names, values = self._family.recurrent_modules, sizes.widths[2]
        assert names
        rank = RankRecurrence(
            norm=self._norm(at + self._family.attention_norm),
            qkv=self._linear(at + names.qkv, sum(sizes.widths)),
            taps=self._reader.taps(at + names.convolution, sizes),
            rates=[self._linear(at + name, sizes.heads) for name in (names.strength, names.decay)],
            decay_bias=self._reader.tensor(at + names.decay_bias, sizes.heads),
            decay_log_rate=self._reader.tensor(at + names.decay_log_rate, sizes.heads),
            head_norm=replace(self._norm(at + names.norm, sizes.value_size), offset=0.0),
            gate=self._linear(at + names.gate, values),
            out=self._linear(at + names.out, self._sizes.hidden, values),
            key_size=sizes.key_size,
        )
        return Recurrent([rank])

    def _per_layer_embedding(self) -> PerLayerEmbedding | None:
        sizes, names = self._sizes, self._family.per_layer_inputs
        if not (names and sizes.per_layer_width):
            return None
        width = sizes.layers * sizes.per_layer_width
        table = self._reader.tensor(f"{names.embedding}.weight", sizes.config[names.rows_field], width)
        projection = self._linear(names.projection, width), self._norm(names.projection_norm, sizes.per_layer_width)
        return PerLayerEmbedding(Embedding([table], width), [projection])

    def _per_layer_branches(self, at: str) -> list[PerLayerBranch]:
        names, width = self._family.per_layer_inputs, self._sizes.per_layer_width
        if not (names and width):
            return []
        gate, out = self._linear(at + names.gate, width), self._linear(at + names.out, self._sizes.hidden, width)
        return [PerLayerBranch(gate, self._recipe.activation, out, self._norm(at + names.out_norm))]

    def _mlp(self, at: str, names: Family, width: int, expert: int = 0) -> Mlp:
        ins = [
            self._linear(at + name.format(expert), 2 * width if names.mlp_packed else width) for name in names.mlp_in
        ]
        out = self._linear(at + names.mlp_out.format(expert), self._sizes.hidden, width)
        return Mlp(ins, out, self._recipe.activation, names.gated)

    def _linear(self, name: str, outputs: int, inputs: int | None = None) -> Linear:
        shape, transposed = (outputs, inputs or self._sizes.hidden), self._family.inputs_first
        weight = self._reader.tensor(f"{name}.weight", *(shape[::-1] if transposed else shape))
        bias = self._reader.tensor(f"{name}.bias", outputs) if self._naming.has_bias(name) else None
        return Linear(weight, transposed, bias=bias)

    def _norm(self, name: str, size: int | None = None) -> Norm:
        size = size or self._sizes.hidden
        bias = self._reader.tensor(f"{name}.bias", size) if self._family.biases == "all" else None
        weight, recipe = self._reader.tensor(f"{name}.weight", size), self._recipe
        return Norm(weight, recipe.epsilon, bias, recipe.norm_offset, self._family.centres_norms)


def _alibi_slopes(heads: int) -> Floats:
    """Return the slopes of the ALiBi paper. Heads beyond a power of two take those halfway between the others'."""
    power = 2 ** int(np.log2(heads))
    steps = np.concatenate([np.arange(power) + 1, np.arange(heads - power) + 0.5])
    return np.asarray(np.exp2(-8 * steps / power), np.float32)
