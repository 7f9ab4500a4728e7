"""The kernels that transformers-neuronx names."""
