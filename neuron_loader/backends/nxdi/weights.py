"""NxD Inference's rank files: NxD's usual ones, as its kernels take them, some in 8 bits, and with any draft's."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from neuron_loader.backends.nxd.weights import RankFiles, decoder, decoder_layer, embedding
from neuron_loader.backends.nxdi import eight_bits, kernels, speculation
from neuron_loader.backends.nxdi.decoder import weights as own_decoder
from neuron_loader.backends.refusals import Case
from neuron_loader.checkpoint.computed.formula import rounded_to
from neuron_loader.checkpoint.draft import DRAFT
from neuron_loader.checkpoint.types import Checkpoint
from neuron_loader.errors import InputError
from neuron_loader.families.config import Architecture
from neuron_loader.options.settings import TORCH_DTYPES, Settings
from neuron_loader.plans.matrix import Matrix, copied, cut_rows
from neuron_loader.plans.modules import HEAD, Reader
from neuron_loader.plans.outputs import Plan

WEIGHTS = "weights"
PLAIN_DRAFT = f"{WEIGHTS}/{DRAFT}"
"""Where the rank files of a draft that is not fused lie."""

_TOLD_THEIR_RANK = {"mixtral": (), "qwen3_moe": ("self_attn.rank_util", "mlp.expert_mlps.spmd_rank")}


def plan(checkpoint: Checkpoint, config: Mapping[str, Any], settings: Settings, storage: Mapping[str, Any]) -> Plan:
    """Plan NxD Inference's rank files for a model and any draft."""
    target = _one_model(checkpoint, config, settings, storage)
    if not settings.draft_config:
        return target
    if not checkpoint.draft:
        raise InputError(f"These settings need a draft model beside {checkpoint.name}.", "Name it with --draft.")
    source, own = rounded_to(checkpoint.draft, settings.dtype.upper()), speculation.of_the_draft(settings)
    if speculation.is_eagle(settings):
        draft = _eagle(source, checkpoint, settings, storage[DRAFT])
    else:
        draft = _one_model(source, settings.draft_config, own, storage[DRAFT])
    if speculation.is_fused(settings):
        outputs = [replace(output, key=speculation.TARGET_PREFIX + output.key) for output in target.outputs]
        outputs += (replace(output, key=speculation.DRAFT_PREFIX + output.key) for output in draft.outputs)
    else:
        file = RankFiles.of(PLAIN_DRAFT, settings).name
        outputs = [*target.outputs, *(replace(output, file=file) for output in draft.outputs)]
    return Plan(tuple(outputs), target.config, target.warnings + draft.warnings, target.taken + draft.taken)


def served_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the config that the library is given. Qwen3-MoE's class has no default for head_dim."""
    model = Architecture.of(config)
    return {**config, "head_dim": model.head_dim} if model.family == "qwen3_moe" else dict(config)


def _files(settings: Settings, storage: Mapping[str, Any]) -> RankFiles:
    transposed = kernels.stored_transposed(storage)
    small_dtype = "F32" if "cast_type" in storage else None
    return replace(RankFiles.of(WEIGHTS, settings), transposed=transposed, small_dtype=small_dtype)


def _one_model(
    checkpoint: Checkpoint, config: Mapping[str, Any], settings: Settings, storage: Mapping[str, Any]
) -> Plan:
    model, files = Architecture.of(config), _files(settings, storage)
    reader = Reader(checkpoint, partial(eight_bits.scheme_for, storage))
    outputs = [files.rank_number("rank_util")]
    outputs += decoder(
        reader,
        files,
        fused_qkv="fused_qkv" in storage,
        vocab_parallel="vocab_parallel" in storage,
        told_their_rank=_TOLD_THEIR_RANK.get(model.family, ("self_attn.rank_util",)),
    )
    outputs += own_decoder.outputs(reader, files)

    for part in storage.get("modules_to_not_convert", ()):
        if not any(part in output.key for output in outputs):
            raise InputError(
                f"--neuron-config: modules_to_not_convert has {part}, which is in no module's name.",
                "Use a part of NxD Inference's own names, such as lm_head or layers.0.mlp.",
            )
    served = served_config(config) | {"torch_dtype": TORCH_DTYPES[settings.dtype]}
    made = reader.plan(outputs, served, settings.ignore_tensors)
    case = Case(config, model, settings)
    return replace(made, warnings=(*made.warnings, *eight_bits.warnings(case, reader.kept)))


def _eagle(draft: Checkpoint, target: Checkpoint, settings: Settings, storage: Mapping[str, Any]) -> Plan:
    """Llama's layers with no last norm, and often no first. It was trained with the target's embedding and head."""
    own, lender = Reader(draft, lambda _: None), Reader(target, lambda _: None)
    model, files, normed = own.model, _files(settings, storage), settings.neuron_config.get(speculation.INPUT_NORM)
    head = (own if own.has(HEAD) else lender).head()
    table = (own if own.has("embed_tokens.weight") else lender).embedding()
    outputs = [files.rank_number("rank_util"), *files.by_outputs("lm_head", [head])]
    outputs += embedding(files, Matrix.of(table), "vocab_parallel" in storage)

    joining = Matrix.of(own.tensor("fc.weight", model.hidden, 2 * model.hidden))
    outputs.append(files.matrix("fc.weight", files.small_dtype or files.dtype, cut_rows(joining, files.tp)))
    if own.has("fc.bias"):
        bias = copied(Matrix.of(own.tensor("fc.bias", model.hidden))).T
        outputs.append(files.tensor("fc.bias", files.small_dtype or files.dtype, bias, model.hidden))
    for index, shape in enumerate(model.shapes):
        outputs += decoder_layer(files, index, own.layer(index, normed=bool(normed)), shape, "fused_qkv" in storage)
        outputs.append(files.rank_number(f"layers.{index}.self_attn.rank_util"))
    return own.plan(outputs, draft.config, settings.ignore_tensors)
