"""A small double of transformers-neuronx: Llama in floats, with the seams that our load goes through.

It asks for the tensors that the real library asks for, and computes in plain torch from what was uploaded. It reads no
checkpoint, so a stock load fails. `tests/backends/tnx/test_small_double.py` holds it to the real library.
"""

import wrapt

from transformers_neuronx import config, decoder, ops, quantize, utils
from transformers_neuronx.config import NeuronConfig
from transformers_neuronx.llama import LlamaForSampling

__all__ = ["LlamaForSampling", "NeuronConfig", "config", "decoder", "ops", "quantize", "utils"]
__version__ = "0.13.0"


@wrapt.when_imported("vllm.plugins")
def _import_inductor(_):
    # vLLM 0.6 counts on the real library having imported this.
    import torch._inductor.config  # noqa: F401
