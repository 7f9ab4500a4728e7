"""The compiler's own operations, as custom calls. `torch_neuronx.execute` says what each means."""

import torch

from torch_neuronx.xla_impl.base import xla_hlo_call

__all__ = ["Argmax", "ConcatenateOp", "RmsNorm", "Softmax", "TopK", "nki_jit", "xla_hlo_call"]


def custom_call(target, configuration, result, *tensors):
    """`result` gives the call's type from its first operand."""

    def operation(*operands):
        fields = {"custom_call_target": target, "backend_config": str(configuration).encode()}
        return result(operands[0]).CustomCall(*operands, **fields)

    return xla_hlo_call(operation)(*tensors)


class RmsNorm:
    @staticmethod
    def apply(hidden, weight, epsilon, dim):
        epsilon = torch.full((), epsilon, device=hidden.device)
        return custom_call("AwsNeuronRmsNorm", dim % hidden.ndim, lambda like: like, hidden, weight, epsilon)


class Softmax:
    @staticmethod
    def apply(tensor, dim):
        return custom_call("AwsNeuronSoftmax", dim % tensor.ndim, lambda like: like, tensor)


class Argmax:
    @staticmethod
    def apply(tensor, dim, keepdim):
        sizes = [size for axis, size in enumerate(tensor.shape) if axis != dim % tensor.ndim]
        indices = custom_call("AwsNeuronArgMax", dim % tensor.ndim, lambda like: like.scribe.s32[sizes], tensor)
        return indices.unsqueeze(dim) if keepdim else indices


class TopK:
    @staticmethod
    def apply(tensor, k, dim):
        def result(like):
            sizes = (*like.sizes[:-1], k)
            return like.scribe.tuple(like.dtype[sizes], like.scribe.s32[sizes])

        found = custom_call("AwsNeuronTopK", k, result, tensor.transpose(dim, -1))
        return tuple(part.transpose(dim, -1) for part in found)


class ConcatenateOp:
    @staticmethod
    def apply(*tensors, dim):
        return torch.cat(tensors, dim)


def nki_jit(**_):
    return lambda kernel: kernel
