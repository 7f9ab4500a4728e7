"""A vLLM platform for tests: vLLM's own model classes on a CPU, in plain torch, with no KV cache.

vLLM's CPU back end needs kernels that take long to build. Here each step runs the whole sequence again and picks
the likeliest token, which is enough to show what was loaded.
"""

import torch
from vllm.platforms.interface import Platform, PlatformEnum


class PlainTorchPlatform(Platform):
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dist_backend = "gloo"

    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.parallel_config.worker_cls = "plain_torch_worker.Worker"
        vllm_config.scheduler_config.async_scheduling = False
        vllm_config.cache_config.enable_prefix_caching = False
        vllm_config.compilation_config.custom_ops = ["none"]

    @classmethod
    def get_attn_backend_cls(cls, *_, **__):
        return "vllm.v1.attention.backends.cpu_attn.CPUAttentionBackend"

    @classmethod
    def is_pin_memory_available(cls):
        return False

    @classmethod
    def set_device(cls, device):
        torch.cpu.set_device(device)
