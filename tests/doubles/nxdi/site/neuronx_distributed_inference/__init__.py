"""A double of NxD Inference: as much of it as neuron-loader and vLLM call."""

__version__ = "0.8.0"
