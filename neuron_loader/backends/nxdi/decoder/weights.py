"""The rank files' tensors that only our decoder takes: recurrent layers, per-layer embeddings and layers' scalars."""

from collections.abc import Iterator
from itertools import accumulate, pairwise

from neuron_loader.backends.nxd.weights import PER_LAYER, RECURRENT, SCALAR, RankFiles, heads_at
from neuron_loader.families.layers import Recurrence
from neuron_loader.plans.matrix import Matrix, copied, cut_columns, cut_rows
from neuron_loader.plans.modules import Module, Reader
from neuron_loader.plans.outputs import Output


def outputs(reader: Reader, files: RankFiles) -> Iterator[Output]:
    """Yield those of these tensors that the model has."""
    model, family = reader.model, reader.family
    for index, shape in enumerate(model.shapes):
        at = family.layer.format(index)
        if shape.recurrence:
            yield from _recurrence(reader, files, at, f"layers.{index}.{RECURRENT}", shape.recurrence)
        if family.layer_scalar:
            scalar = copied(Matrix.of(reader.tensor(at + family.layer_scalar, 1)))
            yield files.tensor(f"layers.{index}.{SCALAR}", files.dtype, scalar, 1)
    if model.per_layer_width:
        yield from _per_layer_inputs(reader, files)


def _per_layer_inputs(reader: Reader, files: RankFiles) -> Iterator[Output]:
    """The table is half of a small model, so it is cut like the usual one. Every rank has a copy of the narrow rest."""
    model, names = reader.model, reader.family.per_layer_inputs
    assert names
    hidden, width = model.hidden, model.per_layer_width

    def whole(key: str, name: str, height: int, width: int) -> Output:
        return files.matrix(f"{key}.weight", files.dtype, copied(reader.linear(name, height, width).weight))

    for index in range(model.layers):
        at, own = reader.family.layer.format(index), f"layers.{index}.{PER_LAYER}"
        yield whole(f"{own}.gate", at + names.gate, width, hidden)
        yield whole(f"{own}.out", at + names.out, hidden, width)
        yield from files.norm(f"{own}.norm", reader.norm(at + names.out_norm))
    yield whole(f"{PER_LAYER}.projection", names.projection, model.layers * width, hidden)
    yield from files.norm(f"{PER_LAYER}.norm", reader.norm(names.projection_norm, width))
    table = reader.tensor(f"{names.embedding}.weight", model.config[names.rows_field], model.layers * width)
    yield files.matrix(f"{PER_LAYER}.embedding.weight", files.dtype, cut_columns(Matrix.of(table), files.tp))


def _recurrence(reader: Reader, files: RankFiles, at: str, key: str, sizes: Recurrence) -> Iterator[Output]:
    """Each rank has some of the heads. Only the three large matrices may be quantised."""
    names, hidden, values = reader.family.recurrent_modules, reader.model.hidden, sizes.widths[2]
    assert names
    value_order, key_order = heads_at(sizes, files.tp)

    def by_head(packed: Module) -> list[Module]:
        """Return the queries', keys' and values' rows, with their heads rearranged."""
        parts = (packed.outputs(range(*ends)) for ends in pairwise(accumulate(sizes.widths, initial=0)))
        orders, widths = (key_order, key_order, value_order), (sizes.key_size, sizes.key_size, sizes.value_size)
        return [part.pick_outputs(order, size) for part, order, size in zip(parts, orders, widths, strict=True)]

    qkv = reader.quantized(f"{key}.in_proj_qkv", reader.linear(at + names.qkv, sum(sizes.widths), hidden))
    yield from files.by_outputs(f"{key}.in_proj_qkv", by_head(qkv))
    taps = Module(Matrix.of(reader.taps(at + names.convolution, sizes)))
    yield from files.by_outputs(f"{key}.convolution", by_head(taps))

    rates = (reader.linear(at + name, sizes.heads, hidden) for name in (names.strength, names.decay))
    yield from files.by_outputs(f"{key}.rates", [module.pick_outputs(value_order, 1) for module in rates])
    for part, name in (("bias", names.decay_bias), ("log_rate", names.decay_log_rate)):
        share = cut_rows(Matrix.of(reader.tensor(at + name, sizes.heads)).pick(value_order, 1), files.tp)
        yield files.tensor(f"{key}.decay.{part}", "F32", share.T, share.height)

    yield from files.norm(f"{key}.norm", reader.norm(at + names.norm, sizes.value_size))
    gate = reader.quantized(f"{key}.in_proj_z", reader.linear(at + names.gate, values, hidden))
    yield from files.by_outputs(f"{key}.in_proj_z", [gate.pick_outputs(value_order, sizes.value_size)])
    out = reader.quantized(f"{key}.out_proj", reader.linear(at + names.out, hidden, values))
    yield from files.by_inputs(f"{key}.out_proj", out.map_inputs(lambda it: it.pick(value_order, sizes.value_size)))
