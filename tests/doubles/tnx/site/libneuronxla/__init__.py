"""A double of the SDK's compile wrapper, which only the stock path of transformers-neuronx uses."""

__version__ = "2.0.965"


def neuron_xla_compile(graph, flags, **_):
    return b"not a NEFF\n" + graph
