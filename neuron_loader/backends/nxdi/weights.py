"""NxD Inference's rank files: NxD's usual ones, some of them in 8 bits."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from neuron_loader.backends.nxd.weights import RankFiles, decoder, heads
from neuron_loader.backends.nxdi import eight_bits, kernels
from neuron_loader.backends.refusals import Case
from neuron_loader.checkpoint.types import Checkpoint
from neuron_loader.errors import InputError
from neuron_loader.families.config import Architecture
from neuron_loader.plans.modules import Reader
from neuron_loader.plans.outputs import Plan
from neuron_loader.settings import TORCH_DTYPES, Settings

WEIGHTS = "weights"
_TOLD_THEIR_RANK = {"mixtral": (), "qwen3_moe": ("self_attn.rank_util", "mlp.expert_mlps.spmd_rank")}


def plan(checkpoint: Checkpoint, config: Mapping[str, Any], settings: Settings, storage: Mapping[str, Any]) -> Plan:
    model, fused = Architecture.of(config), "fused_qkv" in storage
    reader = Reader(checkpoint, partial(eight_bits.scheme_for, storage))
    files = replace(
        RankFiles.of(WEIGHTS, settings),
        transposed=kernels.stored_transposed(storage),
        small_dtype="F32" if "cast_type" in storage else None,
    )
    outputs = [files.rank_number("rank_util")]
    outputs += decoder(
        reader,
        files,
        heads(model, settings),
        fused_qkv=fused,
        vocab_parallel="vocab_parallel" in storage,
        told_their_rank=_TOLD_THEIR_RANK.get(model.family, ("self_attn.rank_util",)),
    )

    for part in storage.get("modules_to_not_convert", ()):
        if not any(part in output.key for output in outputs):
            raise InputError(
                f"--neuron-config: modules_to_not_convert has {part}, which is in no module's name.",
                "Use a part of NxD Inference's own names, such as lm_head or layers.0.mlp.",
            )
    config = {**config, "torch_dtype": TORCH_DTYPES[settings.dtype]}
    if model.family == "qwen3_moe":  # whose class has no default for it
        config["head_dim"] = model.head_dim
    made = reader.plan(outputs, config, settings.ignore_tensors)
    return replace(made, warnings=(*made.warnings, *eight_bits.warnings(Case(config, model, settings), reader.kept)))
