"""Our own decoder, built from NxD Inference's blocks, for models that the library has no right class for.

A family's traits drive it, so no family is named in its arithmetic. Only tracing needs it: the library's Llama class
loads the saved graphs. Every module here but `options`, `sizes` and `weights` imports torch.
"""
