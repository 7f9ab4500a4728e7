"""NxD Inference: a file for each rank, holding every layer's tensors."""
