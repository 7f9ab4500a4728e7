def maybe_quantize_weights(*_, **__):
    raise NotImplementedError("the small double does not quantise")
