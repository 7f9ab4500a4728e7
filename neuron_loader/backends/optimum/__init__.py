"""Hugging Face's optimum-neuron, which has its own models on top of NxD."""
