"""Imported by transformers-neuronx, and used only inside kernels, which the double never traces."""
