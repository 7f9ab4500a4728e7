"""Messages of the Neuron runtime."""
