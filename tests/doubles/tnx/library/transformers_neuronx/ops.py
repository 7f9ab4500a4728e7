import torch
import torch_neuronx  # noqa: F401 (it registers the operators)


def init():
    torch.ops.neuron._init_neuron()


def parallel_to_nc(tensors):
    return torch.ops.neuron._parallel_to_neuron(tensors)
