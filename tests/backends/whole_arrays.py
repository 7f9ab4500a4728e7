"""Both layouts of a Llama, the plain way: whole NumPy arrays, and none of the product's code."""

import ml_dtypes
import numpy as np

DTYPES = {"bf16": ml_dtypes.bfloat16, "f16": np.float16, "f32": np.float32}


def pad(array, axis, multiple):
    widths = [(0, -size % multiple if index == axis else 0) for index, size in enumerate(array.shape)]
    return np.pad(array, widths)


def cut(array, axis, tp):
    return np.split(pad(array, axis, tp), tp, axis)


def tile(matrix):
    k, n = matrix.shape
    return matrix.reshape(k // 128, 128, n // 128, 128).transpose(1, 2, 0, 3)


def arrange(matrix, head_dim, repeat, groups, multiple):
    """Repeat each head of [heads * head_dim, n], then pad each of `groups` so that the heads are a `multiple`."""
    heads = matrix.reshape(-1, head_dim, matrix.shape[1]).repeat(repeat, 0)
    grouped = heads.reshape(groups, -1, *heads.shape[1:])
    zeros = -len(heads) % multiple // groups
    return np.pad(grouped, [(0, 0), (0, zeros), (0, 0), (0, 0)]).reshape(-1, matrix.shape[1])


def head_rules(layout, h, kv, tp):
    """The arguments of `arrange` for Q and for K and V."""
    g, plain = h // kv, (1, 1, tp)
    if layout == "nxdi":
        if tp % kv == 0:
            return (1, kv, tp), (tp // kv, 1, 1)
        return plain, plain if kv % tp == 0 else (g, 1, tp)
    if h == kv or kv % tp == 0:
        return plain, plain
    if tp % kv == 0:
        return (1, kv, tp), (g, kv, tp) if h < tp else (tp // kv, 1, 1)
    return plain, plain if -(-h // tp) == g else (g, 1, tp)


def tnx(config, source, tp, dtype, quantize, options):
    amp, d = DTYPES[dtype], config["hidden_size"] // config["num_attention_heads"]
    q_rule, kv_rule = head_rules("tnx", config["num_attention_heads"], config["num_key_value_heads"], tp)
    tiled = options.get("weight_tiling")

    def weight(name):
        return source[name + ".weight"].astype(np.float32).astype(amp).astype(np.float32)

    def finish(matrix):
        """[out, in] in its stored type, and its scales."""
        if not quantize:
            return matrix.astype(amp), None
        scales = np.abs(matrix).max(1) / np.float32(127 if quantize == "s8" else 240)
        scaled = matrix / np.where(scales == 0, np.float32(1), scales)[:, None]
        return np.rint(scaled).astype(np.int8) if quantize == "s8" else scaled.astype(ml_dtypes.float8_e4m3fn), scales

    def by_outputs(*matrices):
        done = [finish(pad(matrix, 0, tp)) for matrix in matrices]
        shares = [np.concatenate([cut(values, 0, tp)[rank] for values, _ in done]).T for rank in range(tp)]
        if not quantize:
            return shares, None
        return shares, [np.concatenate([cut(scales, 0, tp)[rank] for _, scales in done]) for rank in range(tp)]

    def by_inputs(matrix, transposed):
        values, scales = finish(pad(matrix, 1, tp))
        return [share.T if transposed else share for share in cut(values, 1, tp)], quantize and [scales] * tp

    def norm(name):
        return [source[name + ".weight"].astype(np.float32)] * tp

    files = {}
    for index in range(config["num_hidden_layers"]):
        at = f"model.layers.{index}."
        out = files[f"decoder_layer_{index}.safetensors"] = {}
        out["pre_attn_ln_weight"] = norm(at + "input_layernorm")
        out["pre_mlp_ln_weight"] = norm(at + "post_attention_layernorm")
        qkv = {x: arrange(weight(f"{at}self_attn.{x}_proj"), d, *(q_rule if x == "q" else kv_rule)) for x in "qkv"}
        for x, matrices in ({"q": qkv.values()} if options.get("fuse_qkv") else {x: [qkv[x]] for x in qkv}).items():
            out[f"attn_{x}_weight"], out[f"attn_{x}_scales"] = by_outputs(*matrices)
        o = arrange(weight(at + "self_attn.o_proj").T, d, *q_rule).T
        out["attn_out_weight"], out["attn_out_scales"] = by_inputs(o, options.get("attn_output_transposed"))
        multiple = 128 * tp if tiled else 1
        mlp = [by_outputs(pad(weight(f"{at}mlp.{name}_proj"), 0, multiple)) for name in ("gate", "up")]
        down = pad(weight(at + "mlp.down_proj"), 1, multiple)
        mlp.append(by_inputs(down, tiled or options.get("mlp_out_weight_transpose")))
        for slot, (shares, scales) in enumerate(mlp):
            out[f"extra_parameter{2 * slot}"] = [tile(share) if tiled else share for share in shares]
            out[f"extra_parameter{2 * slot + 1}"] = scales or [np.zeros(0, np.float32)]
    embedding = source["model.embed_tokens.weight"]
    head = weight("lm_head" if "lm_head.weight" in source else "model.embed_tokens")
    last = files["DecoderLMHead.safetensors"] = {"ln_f_weight": norm("model.norm")}
    last["lm_head_weight"] = [share.astype(amp) for share in cut(head.T, 1, tp)]
    if options.get("on_device_embedding"):
        last["pre_layer_parameter0"] = cut(embedding.astype(np.float32), 1, tp)
    result = {
        file: {f"{key}*{rank}": array for key, arrays in tensors.items() for rank, array in enumerate(arrays or ())}
        for file, tensors in files.items()
    }
    if not options.get("on_device_embedding"):
        result["host_embedding.safetensors"] = {"model.embed_tokens.weight": embedding}
    return result


def nxdi(config, source, tp, dtype, quantize, options):
    amp, d = DTYPES[dtype], config["hidden_size"] // config["num_attention_heads"]
    q_rule, kv_rule = head_rules("nxdi", config["num_attention_heads"], config["num_key_value_heads"], tp)
    source = {name.removeprefix("model."): array.astype(np.float32) for name, array in source.items()}
    tied, out = "lm_head.weight" not in source, {}
    source.setdefault("lm_head.weight", source["embed_tokens.weight"])

    def linear(key, axis, *parts):
        """Each part is a source name and a function that rearranges its heads."""
        weights, scales = [], []
        for name, rearrange in parts:
            matrix, scale = source[name + ".weight"], None
            if quantize and not (tied and name == "lm_head"):
                scale = np.maximum(np.abs(matrix).max(1, keepdims=True) / np.float32(127), np.float32(2**-23))
                matrix = np.rint(matrix * (np.float32(1) / scale))
                scales.append([scale] * tp if axis else cut(rearrange(scale), 0, tp))
            shares = cut(rearrange(matrix.T).T if axis else rearrange(matrix), axis, tp)
            weights.append([share.astype(amp if scale is None else np.int8) for share in shares])
        for suffix, shares in (("weight", weights), ("scale", scales)):
            if shares:
                out[f"{key}.{suffix}"] = [np.concatenate(of_rank) for of_rank in zip(*shares, strict=True)]

    def heads(rule):
        return lambda matrix: arrange(matrix, d, *rule)

    ranks = [np.array([rank], np.int32) for rank in range(tp)]
    for index in range(config["num_hidden_layers"]):
        at = f"layers.{index}."
        qkv = {f"{x}_proj": (f"{at}self_attn.{x}_proj", heads(q_rule if x == "q" else kv_rule)) for x in "qkv"}
        for name, parts in ({"Wqkv": qkv.values()} if options.get("fused_qkv") else {n: [qkv[n]] for n in qkv}).items():
            linear(f"{at}self_attn.qkv_proj.{name}", 0, *parts)
        linear(f"{at}self_attn.o_proj.o_proj", 1, (f"{at}self_attn.o_proj", heads(q_rule)))
        for name, axis in (("gate", 0), ("up", 0), ("down", 1)):
            linear(f"{at}mlp.{name}_proj", axis, (f"{at}mlp.{name}_proj", np.asarray))
        out[f"{at}self_attn.rank_util.rank"] = ranks
    linear("lm_head", 0, ("lm_head", np.asarray))
    out |= {name: [array.astype(amp)] * tp for name, array in source.items() if array.ndim == 1}
    axis = 0 if options.get("vocab_parallel") else 1
    out["embed_tokens.weight"] = [share.astype(amp) for share in cut(source["embed_tokens.weight"], axis, tp)]
    out["rank_util.rank"] = ranks
    if options.get("vocab_parallel"):
        out["embed_tokens.rank_util.rank"] = ranks
    return {
        f"weights/tp{rank}_sharded_checkpoint.safetensors": {key: shares[rank] for key, shares in out.items()}
        for rank in range(tp)
    }
