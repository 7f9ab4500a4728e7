"""Entry points that name a platform outright; vllm-neuron's own wants to see a device first."""


def plain_torch():
    return "plain_torch.PlainTorchPlatform"


def vllm_neuron():
    return "vllm_neuron.platform.NeuronPlatform"
