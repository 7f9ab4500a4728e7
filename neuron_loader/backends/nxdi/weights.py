"""NxD Inference's rank files: NxD's usual ones, some of them in 8 bits."""

from collections.abc import Mapping
from typing import Any

from neuron_loader.backends.nxd.weights import RankFiles, decoder, heads, stored_name
from neuron_loader.checkpoint.types import Checkpoint
from neuron_loader.errors import InputError
from neuron_loader.families.config import Architecture
from neuron_loader.plans.matrix import Scheme
from neuron_loader.plans.modules import Reader
from neuron_loader.plans.outputs import Plan
from neuron_loader.settings import TORCH_DTYPES, Settings

WEIGHTS = "weights"
_INT8 = Scheme("I8", 127, least_scale=2**-23, by_reciprocal=True)
_TOLD_THEIR_RANK = {"mixtral": (), "qwen3_moe": ("self_attn.rank_util", "mlp.expert_mlps.spmd_rank")}


def plan(checkpoint: Checkpoint, config: Mapping[str, Any], settings: Settings, storage: Mapping[str, Any]) -> Plan:
    model, fused = Architecture.of(config), "fused_qkv" in storage
    unconverted = storage.get("modules_to_not_convert", ())

    def scheme_for(name: str) -> Scheme | None:
        left_alone = any(part in stored_name(name, fused) for part in unconverted)
        return _INT8 if settings.quantize and not left_alone else None

    reader = Reader(checkpoint, scheme_for)
    files = RankFiles.of(WEIGHTS, settings)
    outputs = [files.rank_number("rank_util")]
    outputs += decoder(
        reader,
        files,
        heads(model, settings),
        fused_qkv=fused,
        vocab_parallel="vocab_parallel" in storage,
        told_their_rank=_TOLD_THEIR_RANK.get(model.family, ("self_attn.rank_util",)),
    )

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
