"""Against the real NxD Inference's sharder."""

import random

import pytest

from neuron_loader import UnsupportedError, prepare
from neuron_loader.backends import BACKENDS
from neuron_loader.backends.nxdi.application import keywords_for
from neuron_loader.checkpoint.safetensors_file import read_safetensors
from neuron_loader.io.local import LocalFile
from neuron_loader.options.settings import TORCH_DTYPES
from neuron_loader.store.formats.manifest import open_folder
from tests.backends.nxdi.test_recipes import RECIPES, REFUSED
from tests.doubles.nxdi import real
from tests.reference.models import random_checkpoint

pytestmark = [pytest.mark.real_library, pytest.mark.skipif(real.ABSENT is not None, reason=str(real.ABSENT))]

SEEDS = 60
RANK_FILE = "weights/tp{}_sharded_checkpoint.safetensors"
INT8 = {"quantized": True, "quantization_type": "per_channel_symmetric"}
OURS = {"layout": "nxdi", "compile": "skip", "for_vllm": "none"}
LEFT_OUT = """tp_degree torch_dtype enable_fused_speculation enable_eagle_speculation attention_dp_degree cp_degree
    moe_tp_degree moe_ep_degree strided_context_parallel_kernel_enabled""".split()  # noqa: SIM905
release = BACKENDS["nxdi"].installed_release


def tensors_in(path):
    file = LocalFile(path)
    return {name: (at.dtype, at.shape, file.read(at.offset, at.nbytes)) for name, at in read_safetensors(file).items()}


def random_request(choose):
    """A family, its config's fields, tp and NeuronConfig keywords."""
    family = choose(["llama", "llama", "llama", "mistral", "qwen2", "qwen3", "mixtral", "qwen3_moe"])
    sparse, tp, kv_heads = family in ("mixtral", "qwen3_moe"), choose([1, 2, 3, 4, 6, 8]), choose([1, 2, 3, 4])
    # NxDI's sharder fails on grouped heads unless one of tp and the KV heads divides the other.
    heads = kv_heads * (1 if tp % kv_heads and kv_heads % tp else choose([1, 2, 3, 5]))
    fields = {
        "hidden_size": heads * (24 if sparse else 8),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": 72 if sparse else choose([50, 71, 72]),
        "intermediate_size": 48 if sparse else choose([37, 48]),
        "tie_word_embeddings": not sparse and choose([False, True]),
    }
    # On 0.8 the Llama class stands in for Mistral's, and would obey what that one ignores.
    keywords = {"vocab_parallel": choose([False, True]) and family != "mistral"}
    if family in ("llama", "qwen2"):
        keywords["fused_qkv"] = choose([False, True])
    if family == "llama":
        fields |= choose([{}, {}, {"head_dim": 12}, {"attention_bias": True}, {"mlp_bias": True}])
        keywords["fused_qkv"] &= "attention_bias" not in fields  # The sharder forgets to fuse Llama's biases.
    if family in ("llama", "mistral", "qwen3") and choose([False, True]):
        unconverted = choose([[], ["layers.1.mlp"], ["layers.0.self_attn"], ["down_proj"]])
        if fields["tie_word_embeddings"] or choose([False, True]):  # NxDI would make a tied head all zeros.
            unconverted = [*unconverted, "lm_head"]
        if "attention_bias" not in fields:  # The sharder cannot quantise these. test_real_graphs runs ours.
            keywords |= {**INT8, "modules_to_not_convert": unconverted}
    return family, fields, tp, keywords


def test_rank_files_equal_the_sharders(tmp_path):
    jobs, requests = [], []
    for seed in range(SEEDS):
        choose, folder = random.Random(seed).choice, tmp_path / str(seed)
        family, fields, tp, keywords = request = random_request(choose)
        random_checkpoint(folder / "source", family, choose(list(TORCH_DTYPES.values())), **fields)
        dtype = choose(list(TORCH_DTYPES))
        try:
            prepare(folder / "source", out=folder / "ours", tp=tp, dtype=dtype, neuron_config=keywords, **OURS)
        except UnsupportedError:
            continue
        paths = {"checkpoint": folder / "source", "out": folder / "theirs"}
        jobs.append({**paths, "tp_degree": tp, "torch_dtype": TORCH_DTYPES[dtype], **keywords})
        requests.append((folder, tp, f"seed {seed}: {dtype} {request}"))
    assert len(jobs) > 0.8 * SEEDS
    compare(real.start(real.try_shard, jobs, tmp_path / "jobs.json")(), requests)


def test_the_recipes_keywords_change_no_bytes_that_we_do_not_know_of(tmp_path):
    """Each recipe whole, on a small model, without any draft or what is refused."""
    jobs, requests = [], []
    for name, recipe in RECIPES.items():
        family = recipe["family"]
        keywords = {key: value for key, value in recipe["settings"].items() if key not in LEFT_OUT}
        if family == "qwen3_moe":
            keywords.pop("qkv_cte_nki_kernel_fuse_rope", None)  # refused, since it would rotate before the norm
        if "blockwise_matmul_config" in keywords:
            keywords["blockwise_matmul_config"] = RECIPES["llama4-scout-tuned"]["settings"]["blockwise_matmul_config"]
        if (name in REFUSED and family != "qwen3_moe") or family == "gemma3":  # which is not run by its class
            continue
        source, folder = tmp_path / family, tmp_path / name
        if not source.exists():
            random_checkpoint(source, family, "bfloat16")
        prepared = open_folder(prepare(source, out=folder / "ours", neuron_config=keywords, **OURS).path)
        told = keywords_for(prepared.config, prepared.manifest.storage, prepared.manifest.settings)
        del told["save_sharded_checkpoint"], told["skip_sharding"]
        jobs.append({"checkpoint": source, "out": folder / "theirs", **told})
        requests.append((folder, 2, name))
    assert len(jobs) >= 32
    compare(real.start(real.shard_apart, jobs, tmp_path / "jobs.json")(), requests)


def compare(refusals, requests):
    faults = []
    for (folder, tp, label), refusal in zip(requests, refusals, strict=True):
        if refusal:
            faults.append(f"{label}: {refusal}")
            continue
        for rank in range(tp):
            ours, theirs = (tensors_in(folder / side / RANK_FILE.format(rank)) for side in ("ours", "theirs"))
            if differing := sorted(name for name in {*ours, *theirs} if ours.get(name) != theirs.get(name)):
                faults.append(f"{label}: rank {rank} differs in {differing[:4]}")
                break
    assert not faults, "\n".join(faults)
