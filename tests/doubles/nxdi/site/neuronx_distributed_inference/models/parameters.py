"""The weights that one rank of the model takes, worked out from its config."""

import torch


def parameters(config):
    """Tensors on the meta device, by name."""
    options, family, hidden = config.neuron_config, config.model_type, config.hidden_size
    tp = options.tp_degree
    found = {}

    def add(name, *shape, dtype=options.torch_dtype):
        found[name] = torch.empty(shape, dtype=dtype, device="meta")

    def share(size):
        return -(-size // tp)

    def linear(name, outputs, inputs, bias=False):
        quantized = options.quantized and not any(part in name for part in options.modules_to_not_convert or ())
        add(f"{name}.weight", outputs, inputs, dtype=torch.int8 if quantized else options.torch_dtype)
        if quantized:
            add(f"{name}.scale", outputs, 1, dtype=torch.float32)
        if bias:
            add(f"{name}.bias", outputs)

    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    head_dim = getattr(config, "head_dim", hidden // heads)
    queries = share(heads) * head_dim
    keys = share(kv_heads) * head_dim if tp % kv_heads == 0 or kv_heads % tp == 0 else queries
    attention_bias, mlp_bias = (getattr(config, field, False) for field in ("attention_bias", "mlp_bias"))

    add("rank_util.rank", 1, dtype=torch.int32)
    if options.vocab_parallel and family == "llama":
        add("embed_tokens.weight", share(config.vocab_size), hidden)
        add("embed_tokens.rank_util.rank", 1, dtype=torch.int32)
    else:
        add("embed_tokens.weight", config.vocab_size, share(hidden))
    add("norm.weight", hidden)
    linear("lm_head", share(config.vocab_size), hidden)

    for layer in (f"layers.{index}" for index in range(config.num_hidden_layers)):
        add(f"{layer}.input_layernorm.weight", hidden)
        add(f"{layer}.post_attention_layernorm.weight", hidden)
        add(f"{layer}.self_attn.rank_util.rank", 1, dtype=torch.int32)
        add(f"kv_mgr.past_key_values.{layer}", options.batch_size, options.seq_len, keys)
        widths = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        for name, width in ({"Wqkv": sum(widths.values())} if options.fused_qkv else widths).items():
            linear(f"{layer}.self_attn.qkv_proj.{name}", width, hidden, attention_bias or family == "qwen2")
        linear(f"{layer}.self_attn.o_proj.o_proj", hidden, queries, attention_bias)
        if family.startswith("qwen3"):
            add(f"{layer}.self_attn.q_layernorm.weight", head_dim)
            add(f"{layer}.self_attn.k_layernorm.weight", head_dim)

        inner = share(getattr(config, "moe_intermediate_size", config.intermediate_size))
        if experts := getattr(config, "num_local_experts", 0) or getattr(config, "num_experts", 0):
            linear(f"{layer}.mlp.router.linear_router", experts, hidden)
            add(f"{layer}.mlp.expert_mlps.mlp_op.gate_up_proj.weight", experts, hidden, 2 * inner)
            add(f"{layer}.mlp.expert_mlps.mlp_op.down_proj.weight", experts, inner, hidden)
            if family == "qwen3_moe":
                add(f"{layer}.mlp.expert_mlps.spmd_rank.rank", 1, dtype=torch.int32)
        else:
            linear(f"{layer}.mlp.gate_proj", inner, hidden, mlp_bias)
            linear(f"{layer}.mlp.up_proj", inner, hidden, mlp_bias)
            linear(f"{layer}.mlp.down_proj", hidden, inner, mlp_bias)
    return found
