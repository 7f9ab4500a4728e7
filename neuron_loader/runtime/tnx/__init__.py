"""Loads a prepared folder into transformers-neuronx: fills a weightless model with its tensors, one by one."""
