"""A double of NeuronX Distributed: the few names that neuron-loader uses beside NxD Inference."""

__version__ = "0.17.0"
