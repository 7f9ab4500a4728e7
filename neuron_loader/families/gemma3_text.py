"""Gemma 3's text model. Most layers are local: they see a window, and rotate faster than the global ones."""

from dataclasses import replace

from neuron_loader.families import llama
from neuron_loader.families.family import Multipliers, local_but_every

FAMILY = replace(
    llama.FAMILY,
    model_class="Gemma3ForCausalLM",
    # Published configs leave out every field that has its default, sizes too.
    defaults={
        "hidden_activation": "gelu_pytorch_tanh",
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e6,
        "rope_local_base_freq": 1e4,
        "query_pre_attn_scalar": 256.0,
        "tie_word_embeddings": True,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
        "hidden_size": 2304,
        "head_dim": 256,
        "vocab_size": 262208,
    },
    if_absent={"bos_token_id": 2, "eos_token_id": 1, "num_attention_heads": 8, "num_key_value_heads": 4},
    switches={
        "hidden_activation": ("gelu_pytorch_tanh",),
        "partial_rotary_factor": (1,),
        **dict.fromkeys(("attention_bias", "use_bidirectional_attention"), (False,)),
        **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping"), (None,)),
    },
    activation_field="hidden_activation",
    local_theta_field="rope_local_base_freq",
    head_norms=("self_attn.q_norm", "self_attn.k_norm"),
    mlp_norm="pre_feedforward_layernorm",
    branch_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
    biases="none",
    norm_offset=1.0,
    overflows_float16=True,
    scales=lambda config: Multipliers(config["hidden_size"] ** 0.5, config["query_pre_attn_scalar"] ** -0.5),
    local_layers=local_but_every(6, "sliding_window_pattern"),
)
