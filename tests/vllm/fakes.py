"""Made-up packages and vLLM-shaped calls, for the tests that need no real vLLM."""

import runpy
from types import SimpleNamespace

from tests.doubles.tnx import LIBRARY

# Run as a file, since importing the package would make the library seem installed for the rest of the run.
tnx = SimpleNamespace(**runpy.run_path(str(LIBRARY / "transformers_neuronx" / "config.py")))


def write_packages(root, files):
    """Write each dotted module with its source, and the packages above it."""
    for name, source in files.items():
        folder = root
        for part in name.split("."):
            folder /= part
            folder.mkdir(parents=True, exist_ok=True)
            (folder / "__init__.py").touch()
        (folder / "__init__.py").write_text(source)
    return root


def tnx_call(sequences=4, length=32, tp=2, amp="bf16", **overrides):
    """What vLLM 0.6.2 passes to `load_weights`."""
    config = {
        "continuous_batching": tnx.ContinuousBatchingConfig(sequences),
        "attention_layout": "BSH",
        "collectives_layout": "BSH",
        "fuse_qkv": True,
    }
    return {
        "tp_degree": tp,
        "amp": amp,
        "neuron_config": tnx.NeuronConfig(**config | overrides),
        "context_length_estimate": [length],
        "n_positions": [length],
        "batch_size": sequences,
    }


def nxdi_call(**overrides):
    """What vLLM 0.10.1 passes to `load_weights`."""
    config = {
        "tp_degree": 2,
        "ctx_batch_size": 1,
        "batch_size": 4,
        "max_context_length": 32,
        "seq_len": 32,
        "enable_bucketing": True,
        "is_continuous_batching": True,
        "quantized": False,
        "torch_dtype": "bfloat16",
        "padding_side": "right",
        "on_device_sampling_config": {"dynamic": True, "deterministic": False},
        "sequence_parallel_enabled": True,
        "lora_serving_config": None,
    }
    return {"neuron_config": config | overrides, "override_neuron_config": overrides}
