"""A checkpoint's tensors by role, each checked against the config, with none left unaccounted for."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from neuron_loader.checkpoint.computed.expanded import Expanded
from neuron_loader.checkpoint.computed.formula import Computed
from neuron_loader.checkpoint.types import Checkpoint, SourceTensor
from neuron_loader.dtypes import FLOATS
from neuron_loader.errors import MiscomputedError
from neuron_loader.families import BUFFERS, FAMILIES
from neuron_loader.families.family import Part
from neuron_loader.families.layers import Recurrence
from neuron_loader.plans import misfits
from neuron_loader.plans.heads import HeadOrder, Heads
from neuron_loader.plans.matrix import Matrix, Quantized, Rescaled, Scales, Scheme, Split, cut_rows, fuse
from neuron_loader.plans.outputs import Output, Plan


class Stored8Bits(NamedTuple):
    """The codes and scales of a matrix that the checkpoint holds in 8 bits already."""

    codes: SourceTensor
    scales: SourceTensor
    """One row, with the scale of each row of codes."""

    def matrices(self, scheme: Scheme) -> tuple[Matrix, Matrix]:
        """Return the codes and the scales, as `Matrix.quantized` would.

        Halving a float changes its exponent alone, so that is how FP8 is kept in range.
        """
        if self.codes.dtype == "I8":
            return Matrix.of(self.codes), Matrix.whole(self.scales, *self.scales.shape).T
        divisors = Scales(self.codes, 0, Scheme(scheme.dtype, scheme.limit, halving=True))
        scales = Matrix.whole(Rescaled(self.scales, divisors), *self.scales.shape)
        return Matrix.whole(Quantized(divisors), *self.codes.shape), scales.T


def stored_in_8_bits(weight: Matrix, scheme: Scheme) -> Stored8Bits | None:
    """Return the codes and scales that a whole matrix is expanded from, if the scheme can hold them as they are."""
    (block,) = weight.blocks
    computed = block.tensor.source if block.tensor and not block.transposed else None
    if not (
        scheme.keeps_codes and isinstance(computed, Computed) and isinstance(formula := computed.formula, Expanded)
    ):
        return None
    codes, scales = formula.codes.tensor, formula.scales
    if codes.dtype != scheme.dtype or codes.shape != (weight.height, weight.width) or formula.zeros or formula.groups:
        return None
    if scales.shape == (1, 1):
        return Stored8Bits(codes, replace(scales, shape=(1, weight.height), strides=(0, 0)))
    if scales.shape == (weight.height, 1) and not scheme.per_tensor:
        return Stored8Bits(codes, replace(scales, shape=(1, weight.height), strides=(weight.height, 1)))
    return None


HEAD = "lm_head.weight"


@dataclass(slots=True)
class Module:
    """A linear layer as [out, in], or a norm as one column. `bias` and `scales` are columns, one value an output."""

    weight: Matrix
    bias: Matrix | None = None
    scales: Matrix | None = None
    quantized_dtype: str | None = None
    scale: Matrix | None = None
    """One value for the whole matrix, in place of `scales`."""

    def map_outputs(self, change: Callable[[Matrix], Matrix]) -> "Module":
        """Rearrange the rows of the weight, the bias and the scales alike."""
        bias, scales = (column and change(column) for column in (self.bias, self.scales))
        return replace(self, weight=change(self.weight), bias=bias, scales=scales)

    def map_inputs(self, change: Callable[[Matrix], Matrix]) -> "Module":
        """Rearrange the weight's columns, by a `change` that rearranges rows."""
        return replace(self, weight=change(self.weight.T).T)

    def outputs(self, rows: range) -> "Module":
        """Take a run of the outputs."""
        return self.map_outputs(lambda matrix: matrix.rows(rows))

    def pick_outputs(self, order: HeadOrder, size: int) -> "Module":
        """Put the outputs, taken in heads of `size`, in this order."""
        return self.map_outputs(lambda matrix: matrix.pick(order, size))


_ABSENT = Module(Matrix(0, 1, ()))


def cut_outputs(modules: Sequence[Module], tp: int) -> tuple[Split, Split | None, Split | None]:
    """Return the weight, bias and scales of these modules when each rank makes some of the outputs of each."""
    weights = [cut_rows(module.weight, tp) for module in modules]
    biases = [cut_rows(module.bias, tp) for module in modules if module.bias]
    scales = [cut_rows(module.scales, tp) for module in modules if module.scales]
    return fuse(weights), fuse(biases) if biases else None, fuse(scales) if scales else None


@dataclass(frozen=True)
class Layer:
    """The modules of one decoder layer, by role. A norm or an `attention_out` that it lacks has an empty weight."""

    attention_norm: Module
    qkv: Sequence[Module]
    """Those among Q, K and V that it has."""
    head_norms: Sequence[Module]
    attention_out: Module
    mlp_norm: Module
    router: Module | None
    mlp_in: Sequence[Sequence[Module]]
    """For each expert, its input matrices. A dense model has one expert."""
    mlp_out: Sequence[Module]
    branch_norms: Sequence[Module]
    norms_span_heads: bool
    gates_attention: bool

    def attention_with(self, heads: Heads, head_dim: int) -> tuple[list[Module], Module]:
        """Return Q, K and V, and the output matrix, with their heads rearranged."""
        queries, *rest = self.qkv
        qkv = [queries.pick_outputs(heads.query, 2 * head_dim if self.gates_attention else head_dim)]
        qkv += (module.pick_outputs(heads.key_value, head_dim) for module in rest)
        return qkv, self.attention_out.map_inputs(lambda matrix: matrix.pick(heads.query, head_dim))


class Reader:
    """Hands out modules and remembers the tensors they took.

    `scheme_for` says how a matrix is quantised, if it is. It gets Llama's name for it, whatever the family.
    """

    def __init__(self, checkpoint: Checkpoint, scheme_for: Callable[[str], Scheme | None]) -> None:
        self.model = checkpoint.architecture
        self.family = FAMILIES[self.model.family]
        self._checkpoint = checkpoint
        self._scheme_for = scheme_for
        self._taken: dict[str, SourceTensor] = {}
        self._superseded: set[str] = set()
        self._unused = [*BUFFERS, *self.family.unused_tensors]
        self.kept: set[Stored8Bits] = set()
        """The matrices that were handed out in the 8 bits in which they are stored."""

    def layer(self, index: int, *, normed: bool = True) -> Layer:
        """Take a decoder layer. One that is not `normed`, as an EAGLE draft's, has an empty `attention_norm`."""
        model, family, shape = self.model, self.family, self.model.shapes[index]
        at, role = family.layer.format(index), f"layers.{index}."
        mlp, width, experts = family, shape.mlp, model.experts
        if index in model.dense_layers:
            mlp, width, experts = FAMILIES["llama"], model.dense_mlp, 0

        def down(expert: int) -> Module:
            module = self.linear(at + mlp.mlp_out.format(expert), model.hidden, width, self._has_bias("mlp"))
            return self.quantized(f"{role}mlp.down_proj", module)

        out = _ABSENT
        if not shape.recurrence:
            out = self.linear(
                at + family.attention_out, model.hidden, shape.heads * shape.head_dim, self._has_bias("out")
            )
            out = self.quantized(f"{role}self_attn.o_proj", out)
        if shape.keys_from is not None:  # some checkpoints hold the matrices that such a layer would have had
            self._unused += (f"*{at}{module}.*" for module in (*family.qkv[1:], *family.head_norms[1:]))
        head_norms = zip(family.head_norms, model.head_norm_sizes(index), strict=False)
        return Layer(
            attention_norm=self.norm(at + family.attention_norm) if normed and family.attention_norm else _ABSENT,
            qkv=self._qkv(index, at, role),
            head_norms=[self.norm(at + name, size) for name, size in head_norms],
            attention_out=out,
            mlp_norm=self.norm(at + family.mlp_norm) if family.mlp_norm else _ABSENT,
            router=self.linear(at + mlp.router, experts, model.hidden) if mlp.router else None,
            mlp_in=[
                self._mlp_in([at + name.format(expert) for name in mlp.mlp_in], role, width)
                for expert in range(experts or 1)
            ],
            mlp_out=[down(expert) for expert in range(experts or 1)],
            branch_norms=[self.norm(at + name) for name in family.branch_norms],
            norms_span_heads=family.norms_span_heads,
            gates_attention=family.gates_attention,
        )

    def norm(self, name: str, size: int | None = None) -> Module:
        """Take a norm, of the hidden size unless `size` is given."""
        size = size or self.model.hidden
        bias = Matrix.of(self.tensor(f"{name}.bias", size)) if self.family.biases == "all" else None
        return Module(Matrix.of(self.tensor(f"{name}.weight", size)), bias)

    def linear(self, name: str, outputs: int, inputs: int, bias: bool = False) -> Module:
        """Take a linear layer."""
        if self.family.inputs_first:
            weight = Matrix.of(self.tensor(f"{name}.weight", inputs, outputs)).T
        else:
            weight = Matrix.of(self.tensor(f"{name}.weight", outputs, inputs))
        return Module(weight, Matrix.of(self.tensor(f"{name}.bias", outputs)) if bias else None)

    def quantized(self, role: str, module: Module) -> Module:
        """Return a linear layer in 8 bits, if the module with this `role` in a Llama is to be."""
        if not (scheme := self._scheme_for(role)):
            return module
        if stored := stored_in_8_bits(module.weight, scheme):
            self.kept.add(stored)
            self._taken[stored.codes.name] = stored.codes
        weight, scales = stored.matrices(scheme) if stored else module.weight.quantized(scheme)
        if scheme.per_tensor:
            return Module(weight, module.bias, None, scheme.dtype, scales.pick([0], 1))
        return Module(weight, module.bias, scales, scheme.dtype)

    def taps(self, name: str, sizes: Recurrence) -> SourceTensor:
        """Take the weight of a convolution that keeps its channels apart, without its middle axis of one."""
        tensor = self.tensor(f"{name}.weight", sum(sizes.widths), 1, sizes.taps)
        return replace(tensor, shape=tensor.shape[::2], strides=tensor.strides[::2])

    def embedding(self) -> SourceTensor:
        """Take the token embedding."""
        name = f"{self.family.embedding}.weight"
        # Saving a tied model keeps either one of the two names.
        stored_as_head = self.model.tied and not self._find(name) and self._find(HEAD)
        return self.tensor(HEAD if stored_as_head else name, self.model.vocab, self.model.hidden)

    def head(self) -> Module:
        """Return the output layer. If a tied model stores one too, opening it has found that to be a copy."""
        stored = self.tensor(HEAD, self.model.vocab, self.model.hidden) if self.has(HEAD) else None
        tensor = self.embedding() if self.model.tied else stored
        if tensor is None:
            raise misfits.headless(self._checkpoint, HEAD)
        if stored and stored is not tensor:
            self._superseded.add(stored.name)
        return self.quantized("lm_head", Module(Matrix.of(tensor)))

    def has(self, name: str) -> bool:
        """Return whether the checkpoint has a tensor, with or without the family's prefix."""
        return self._find(name) is not None

    def tensor(self, name: str, *shape: int) -> SourceTensor:
        """Take a tensor, refusing one that is missing, is not of floats or has another shape."""
        tensor = self._find(name)
        if tensor is None:
            raise misfits.missing(self._checkpoint, name)
        if tensor.dtype not in FLOATS:
            raise MiscomputedError(
                f"{tensor.source.name}: tensor {tensor.name} is {tensor.dtype}, so it is probably quantised already.",
                "Use the original bf16, f16 or f32 model.",
            )
        if tensor.shape != shape:
            raise misfits.misshapen(self._checkpoint, tensor, shape)
        self._taken[tensor.name] = tensor
        return tensor

    def plan(self, outputs: Iterable[Output], config: Mapping[str, Any], ignored: Sequence[str]) -> Plan:
        """Return the Plan for `outputs`, which were made from this reader's modules."""
        made = tuple(outputs)
        taken = tuple(tensor for name, tensor in self._taken.items() if name not in self._superseded)
        return Plan(made, config, tuple(self._require_all_taken(ignored)), taken)

    def _require_all_taken(self, ignored: Sequence[str]) -> list[str]:
        """Refuse a tensor that would be lost, unless the user agreed to that. Returns a warning if any is."""
        untaken = (name for name in self._checkpoint.tensors if name not in self._taken)
        left = [name for name in untaken if not _matches(name, self._unused)]
        if lost := sorted(name for name in left if not _matches(name, ignored)):
            raise misfits.left_over(self._checkpoint, lost)
        return [f"Left out, as asked: {misfits.tensors(left)}."] if left else []

    def _qkv(self, index: int, at: str, role: str) -> list[Module]:
        model, family, bias = self.model, self.family, self._has_bias("qkv")
        counts = model.heads, model.kv_heads, model.kv_heads
        roles = [f"{role}self_attn.{letter}_proj" for letter in "qkv"]
        if not family.qkv_packing:
            return [
                self.quantized(part, self.linear(at + name, width, model.hidden, bias))
                for part, name, width in zip(roles, family.qkv, model.query_key_value_widths(index), strict=False)
            ]
        packed = self.linear(at + family.qkv[0], sum(counts) * model.head_dim, model.hidden, bias)
        if family.qkv_packing == "by head":
            orders = [range(part, sum(counts), 3) for part in range(3)]
        else:
            orders = [range(start, stop) for start, stop in pairwise([0, *accumulate(counts)])]
        return [
            self.quantized(part, packed).pick_outputs(tuple(order), model.head_dim)
            for part, order in zip(roles, orders, strict=True)
        ]

    def _mlp_in(self, names: Sequence[str], role: str, width: int) -> list[Module]:
        model, bias = self.model, self._has_bias("mlp")
        roles = f"{role}mlp.gate_proj", f"{role}mlp.up_proj"
        if self.family.mlp_packed:
            packed = self.linear(names[0], 2 * width, model.hidden, bias)
            return [self.quantized(part, packed).pick_outputs((half,), width) for half, part in enumerate(roles)]
        return [
            self.quantized(part, self.linear(name, width, model.hidden, bias))
            for part, name in zip(roles[-len(names) :], names, strict=True)
        ]

    def _has_bias(self, part: Part) -> bool:
        return self.family.has_bias(part, self._checkpoint.config)

    def _find(self, name: str) -> SourceTensor | None:
        tensors = self._checkpoint.tensors
        return tensors.get(self.family.prefix + name) or tensors.get(name)


def _matches(name: str, patterns: Sequence[str]) -> bool:
    return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)
