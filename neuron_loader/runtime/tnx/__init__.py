"""Loads a prepared folder into transformers-neuronx: plans the model with no weights, then uploads them one by one."""
