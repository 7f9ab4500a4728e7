"""What each release of vLLM asks of the Neuron libraries, so that a model prepared ahead of time is a hit."""

from collections.abc import Mapping
from typing import Any

from packaging.version import InvalidVersion, Version

from neuron_loader.errors import InputError, UnsupportedError
from neuron_loader.settings import Settings

OLDEST = (0, 4, 2)
FUSED_QKV = (0, 6, 0)
"""Also the first release with quantisation and bucket lists."""
DEVICE_SAMPLING = (0, 6, 3)
IN_TREE_NXDI = (0, 9, 0)
OUT_OF_TREE = (0, 10, 2)
"""From here on Neuron support is the separate package vllm-neuron, which drives only NxD Inference."""

NO_DEVICE_SAMPLING = "NEURON_ON_DEVICE_SAMPLING_DISABLED"
_TOP_K = 256


def release_of(version: str) -> tuple[int, int, int]:
    """`0.6.6.post1+neuron215` as (0, 6, 6)."""
    try:
        parsed = Version(version)
    except InvalidVersion:
        raise InputError(f"--for-vllm: {version!r} is not a version.", "Give one such as 0.6.6, or none.") from None
    release = parsed.major, parsed.minor, parsed.micro
    if release < OLDEST:
        raise UnsupportedError(
            f"vLLM {version} is older than 0.4.2, the first that we know.",
            "Upgrade vLLM. If this is a build from a branch, name the release that it follows with --for-vllm.",
        )
    return release


def layout_for(version: str, installed_layout: str | None) -> str:
    """The library that this vLLM drives. Only 0.9 to 0.10.1 can use either, and they take the installed one."""
    release = release_of(version)
    if release >= OUT_OF_TREE:
        return "nxdi"
    return (installed_layout or "tnx") if release >= IN_TREE_NXDI else "tnx"


def neuron_config_for(version: str, settings: Settings, environ: Mapping[str, str]) -> dict[str, Any]:
    """The NeuronConfig keywords that this vLLM passes, less those that `settings` has a field for."""
    release = release_of(version)
    if layout_for(version, settings.layout) != settings.layout:
        raise InputError(
            f"vLLM {version} cannot load the {settings.layout} layout.",
            f"Use --layout {layout_for(version, None)}, or --for-vllm none to prepare for use without vLLM.",
        )
    return _tnx_config(release, settings, environ) if settings.layout == "tnx" else _nxdi_config(release, settings)


def buckets_for(
    version: str, settings: Settings, environ: Mapping[str, str]
) -> tuple[tuple[int, ...] | None, tuple[int, ...] | None]:
    """The prompt buckets and token buckets that this vLLM passes. It leaves NxD Inference to choose its own."""
    if settings.layout != "tnx":
        return None, None

    def buckets(variable: str) -> tuple[int, ...]:
        if variable not in environ or release_of(version) < FUSED_QKV:
            return (settings.max_model_len,)
        try:
            return tuple(int(size) for size in environ[variable].split(",") if size.strip())
        except ValueError:
            raise InputError(f"{variable} is {environ[variable]!r}.", "Set it to a list such as 128,2048.") from None

    return buckets("NEURON_CONTEXT_LENGTH_BUCKETS"), buckets("NEURON_TOKEN_GEN_BUCKETS")


def _tnx_config(release: tuple[int, ...], settings: Settings, environ: Mapping[str, str]) -> dict[str, Any]:
    sequences = settings.max_num_seqs
    config: dict[str, Any] = {"continuous_batching": {"batch_size_for_shared_caches": sequences}}
    if release >= FUSED_QKV:
        config |= {
            "attention_layout": "BSH",
            "collectives_layout": "BSH",
            "fuse_qkv": True,
            "weight_tiling": settings.quantize is not None,
        }
    if release >= DEVICE_SAMPLING:
        sampling = {
            "max_length": settings.max_model_len,
            "do_sample": True,
            "per_batch_line": True,
            "dynamic": True,
            "global_top_k": _TOP_K,
            "top_k": [_TOP_K] * sequences,
            "top_p": [1.0] * sequences,
            "temperature": [1.0] * sequences,
        }
        config["on_device_generation"] = sampling if environ.get(NO_DEVICE_SAMPLING, "0") == "0" else None
    return config


def _nxdi_config(release: tuple[int, ...], settings: Settings) -> dict[str, Any]:
    config = {
        "batch_size": settings.max_num_seqs,
        "ctx_batch_size": 1,
        "seq_len": settings.max_model_len,
        "max_context_length": settings.max_model_len,
        "enable_bucketing": True,
        "padding_side": "right",
        "on_device_sampling_config": {"dynamic": True, "deterministic": False},
    }
    if release < OUT_OF_TREE:
        return config | {"is_continuous_batching": True, "sequence_parallel_enabled": True}
    # With prefix caching off, vllm-neuron gives each sequence one block of its full length.
    return config | {
        "is_continuous_batching": settings.max_num_seqs > 1,
        "is_block_kv_layout": False,
        "is_prefix_caching": False,
        "pa_block_size": settings.max_model_len,
        "pa_num_blocks": settings.max_num_seqs,
    }
