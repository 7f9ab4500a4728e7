import torch


def pad_tensor(tensor, shape, pad_value=0):
    """The tensor grown to `shape`, and the range that it fills along each axis."""
    padded = torch.full(tuple(shape), pad_value, dtype=tensor.dtype)
    padded[tuple(map(slice, tensor.shape))] = tensor
    return padded, [[0, size] for size in tensor.shape]
