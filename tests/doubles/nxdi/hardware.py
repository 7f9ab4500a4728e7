"""Lets the real NxD Inference import where there is no torch-xla, which is enough for its configs and its sharder."""

from tests.doubles.nxd.site import placeholders

DEVICE_PACKAGES = ("torch_neuronx", "torch_xla", "neuronxcc", "libneuronxla", "nki", "nkilib")


def replace_device_packages():
    """Call this once, before importing NxDI, in a process that does nothing else."""
    # These two look for torch_xla as they load, and must not find the placeholder.
    import accelerate  # noqa: F401
    import torch
    import transformers.modeling_utils  # noqa: F401

    for package in DEVICE_PACKAGES:
        placeholders.serve(package, __version__="2.9.0", get_platform_target=lambda *_: "trn1")
    torch.classes.neuron = placeholders.placeholder("neuron")
