"""Gemma 2: every other layer sees a window, and attention scores and logits are softly capped."""

from dataclasses import replace

from neuron_loader.families import gemma3_text
from neuron_loader.families.family import local_but_every

FAMILY = replace(
    gemma3_text.FAMILY,
    model_class="Gemma2ForCausalLM",
    defaults={
        "hidden_activation": "gelu_pytorch_tanh",
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e4,
        "query_pre_attn_scalar": 256.0,
        "tie_word_embeddings": True,
        "max_position_embeddings": 8192,
        "sliding_window": 4096,
        "head_dim": 256,
    },
    if_absent={**gemma3_text.FAMILY.if_absent, "attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0},
    switches={
        "hidden_activation": ("gelu_pytorch_tanh",),
        "partial_rotary_factor": (1,),
        **dict.fromkeys(("attention_bias", "use_bidirectional_attention"), (False,)),
    },
    local_theta_field="rope_theta",
    score_cap_field="attn_logit_softcapping",
    logit_cap_field="final_logit_softcapping",
    head_norms=(),
    local_layers=local_but_every(2),
)
