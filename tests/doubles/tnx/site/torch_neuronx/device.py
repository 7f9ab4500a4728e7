"""The device: tensors with one shard for each rank, and the operators that move and run them."""

import os
import zlib

import torch

MARKER = b"not a NEFF\n"
calls = []  # the name of every operator called, for tests of what touches the device and when


def mode():
    return os.environ.get("NEURON_DOUBLE_DEVICE", "run")


class DeviceTensor(torch.Tensor):
    """Has one rank's shape and no data of its own, so that using it as a host tensor fails."""

    __torch_function__ = torch._C._disabled_torch_function_impl
    device = torch.device("xla")

    @classmethod
    def holding(cls, shards):
        tensor = cls._make_subclass(cls, torch.empty_like(shards[0], device="meta"))
        tensor.shards = shards
        return tensor


def receive(tensors):
    for tensor in tensors:
        assert tensor.device.type == "cpu" and tensor.is_contiguous()
        assert (tensor.shape, tensor.dtype) == (tensors[0].shape, tensors[0].dtype)
    if mode() != "drop":
        return [tensor.detach().clone() for tensor in tensors]
    for tensor in tensors:
        zlib.crc32(tensor.detach().reshape(-1).view(torch.uint8).numpy())
    return [torch.empty_like(tensor, device="meta") for tensor in tensors]


def init_neuron():
    """There is nothing to open, but the call is recorded like any other."""


def parallel_to_neuron(tensors):
    return DeviceTensor.holding(receive(tensors))


def parallel_from_neuron(tensor):
    return [torch.zeros_like(shard, device="cpu") if shard.is_meta else shard.clone() for shard in tensor.shards]


def parallel_write_neuron(tensor, tensors):
    for shard, new in zip(tensor.shards, receive(tensors), strict=True):
        assert shard.dtype == new.dtype
        shard.copy_(new.reshape(shard.shape))


def parallel_slice_neuron(tensor, dim, start, end, step):
    index = (slice(None),) * dim + (slice(start, end, step),)
    return DeviceTensor.holding([shard[index] for shard in tensor.shards])


def parallel_run_neuron(model, inputs, outputs):
    if mode() != "run":
        return
    results = model.run([tensor.shards for tensor in inputs.in_order()])
    for tensor, shards in zip(outputs.in_order(), results, strict=True):
        parallel_write_neuron(tensor, shards)


def parallel_executor_run(executor, tensors, return_ranks):
    for buffer, tensor in zip(executor.fed, tensors, strict=False):
        parallel_write_neuron(buffer, [tensor.contiguous()] * executor.model.ranks)
    parallel_run_neuron(executor.model, executor.inputs, executor.outputs)
    ranks = slice(None if return_ranks < 0 else return_ranks)
    returned = executor.returned if return_ranks else []
    return [parallel_from_neuron(tensor)[ranks] for tensor in returned]


class ParallelModel:
    def __init__(self, neff, ranks, first_device, devices):
        self.neff, self.ranks = neff, ranks
        self.executable = None

    def load(self):
        from torch_neuronx.pyhlo.messages import HloModuleProto  # only real graphs need protobuf

        if not self.neff.startswith(MARKER):
            raise RuntimeError("the double's compiler did not make this NEFF")
        self.graph = HloModuleProto.FromString(self.neff.removeprefix(MARKER))

    def run(self, inputs):
        from torch_neuronx import execute  # only running needs jax

        self.executable = self.executable or execute.build(self.graph, self.ranks)
        return execute.run(self.executable, inputs)


class ParallelTensorSet:
    def __init__(self, names, ranks):
        self.size = len(names)

    def init(self):
        self.tensors = {}

    def add(self, index, tensor):
        assert isinstance(tensor, DeviceTensor), f"tensor {index} is not on the device"
        self.tensors[index] = tensor

    def in_order(self):
        return [self.tensors[index] for index in range(self.size)]


class ParallelExecutor:
    def __init__(self, model, inputs, outputs, fed, returned):
        self.model, self.inputs, self.outputs = model, inputs, outputs
        self.fed, self.returned = fed, returned


def recorded(operator):
    def call(*arguments):
        calls.append(operator.__name__)
        return operator(*arguments)

    return call


def register():
    for operator in (
        init_neuron,
        parallel_to_neuron,
        parallel_from_neuron,
        parallel_write_neuron,
        parallel_slice_neuron,
        parallel_run_neuron,
        parallel_executor_run,
    ):
        setattr(torch.ops.neuron, f"_{operator.__name__}", recorded(operator))
    for kind in (ParallelModel, ParallelTensorSet, ParallelExecutor):
        setattr(torch.classes.neuron, kind.__name__, kind)
