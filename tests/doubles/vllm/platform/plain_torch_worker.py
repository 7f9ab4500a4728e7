"""The worker of the test platform in `plain_torch`."""

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import ensure_model_parallel_initialized, init_distributed_environment
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.model_loader import DefaultModelLoader, get_model
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase


def attend(layer, query, key, value):
    heads = [x.unflatten(-1, (-1, layer.head_size)).transpose(0, 1) for x in (query, key, value)]
    mixed = torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
    return mixed.transpose(0, 1).flatten(1)


def refuse_stock_load(*_):
    raise AssertionError("The stock load ran.")


Attention.forward = attend
DefaultModelLoader._get_weights_iterator = refuse_stock_load
torch.accelerator.empty_cache = torch.accelerator.empty_host_cache = lambda: None


class Worker(WorkerBase):
    def init_device(self):
        self.sequences = {}
        with set_current_vllm_config(self.vllm_config):
            init_distributed_environment(1, 0, self.distributed_init_method, 0, "gloo")
            ensure_model_parallel_initialized(1, 1)

    def load_model(self, **_):
        with set_current_vllm_config(self.vllm_config):
            self.model = get_model(vllm_config=self.vllm_config)

    def get_kv_cache_layer_configs(self):
        return {}

    def initialize_from_config(self, _):
        pass

    def compile_or_warm_up_model(self):
        return CompilationTimes(0, 0)

    def get_supported_tasks(self):
        return ("generate",)

    @torch.inference_mode()
    def execute_model(self, scheduled):
        self.sequences |= {new.req_id: list(new.prompt_token_ids) for new in scheduled.scheduled_new_reqs}
        requests = list(scheduled.num_scheduled_tokens)
        return ModelRunnerOutput(requests, [[self._extend(self.sequences[request])] for request in requests])

    def _extend(self, tokens):
        with set_forward_context(None, self.vllm_config):
            hidden = self.model(torch.tensor(tokens), torch.arange(len(tokens)))
        tokens.append(int(self.model.compute_logits(hidden[-1:]).argmax()))
        return tokens[-1]
