"""transformers-neuronx: a file for each layer, holding every rank's tensors."""
