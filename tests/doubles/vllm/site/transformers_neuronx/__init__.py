"""A stand-in for transformers-neuronx: the names that vLLM imports, and our CPU reference model for a device.

It has no model classes, so a stock load fails. Our own load needs the real library's tracer, so it is replaced too.
"""

import wrapt

__version__ = "0.13.0"


@wrapt.when_imported("neuron_loader.api.load")
def _load_onto_the_cpu(module):
    from transformers_neuronx.device import ReferenceDevice

    module.load_folder = lambda folder, settings, **_: ReferenceDevice(folder, settings)


@wrapt.when_imported("vllm.plugins")
def _import_inductor(_):
    # vLLM 0.6 counts on the real library having imported this.
    import torch._inductor.config  # noqa: F401
