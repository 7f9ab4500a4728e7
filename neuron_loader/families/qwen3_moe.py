"""Qwen3-MoE: a Qwen3 whose MLP is a mixture of experts."""

from dataclasses import replace

from neuron_loader.families import qwen2, qwen3

FAMILY = replace(
    qwen3.FAMILY,
    model_class="Qwen3MoeForCausalLM",
    defaults={**qwen2.FAMILY.defaults, "num_experts": 128, "num_experts_per_tok": 8, "norm_topk_prob": False},
    switches={
        **qwen3.FAMILY.switches,
        "norm_topk_prob": (True,),
        "mlp_only_layers": ([],),
        "decoder_sparse_step": (1,),
    },
    synonyms={"num_local_experts": "num_experts"},
    mlp_field="moe_intermediate_size",
    experts_field="num_experts",
    router="mlp.gate",
    mlp_in=("mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj"),
    mlp_out="mlp.experts.{}.down_proj",
)
