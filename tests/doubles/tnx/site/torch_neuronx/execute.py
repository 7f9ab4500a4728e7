"""Runs a graph on the CPU through jaxlib, one replica for each rank, collectives included."""

import functools
import os

os.environ["JAX_PLATFORMS"] = "cpu"
# The usual scheduler widens every bf16 weight before it uses any, in new memory at each run.
os.environ["XLA_FLAGS"] = (
    "--xla_force_host_platform_device_count=8 --xla_cpu_enable_concurrency_optimized_scheduler=false "
    + os.environ.get("XLA_FLAGS", "")
)

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax._src import compiler, xla_bridge
from jax._src.interpreters import mlir
from jax._src.lib import xla_client
from jax._src.lib.mlir import ir
from jax._src.lib.mlir.dialects import func, hlo

from torch_neuronx import bounds
from torch_neuronx.pyhlo.messages import HloModuleProto, PrimitiveType

jax.config.update("jax_enable_x64", True)

DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", "S32": "int32", "U32": "uint32", "S64": "int64"}


def rms_norm(axis, hidden, weight, epsilon):
    axis = int(axis)
    others = [other for other in range(hidden.ndim) if other != axis]
    scale = jax.lax.rsqrt(jnp.mean(hidden * hidden, axis, keepdims=True) + epsilon)
    return hidden * scale * jnp.expand_dims(weight, others)


def native_kernel(name, tensor, *_):
    if "cumsum" not in name:
        raise NotImplementedError(f"the double cannot run the kernel {name}")
    return jnp.cumsum(tensor, -1)


# What the compiler's own operations mean. The first argument is the call's configuration text.
CUSTOM_CALLS = {
    "AwsNeuronRmsNorm": rms_norm,
    "AwsNeuronSoftmax": lambda axis, tensor: jax.nn.softmax(tensor, int(axis)),
    "AwsNeuronArgMax": lambda axis, tensor: jnp.argmax(tensor, int(axis)),
    "AwsNeuronTopK": lambda k, tensor: jax.lax.top_k(tensor, int(k)),
    "AwsNeuronGelu": lambda _, tensor: jax.nn.gelu(tensor, approximate=False),
    "AwsNeuronGeluApprxTanh": lambda _, tensor: jax.nn.gelu(tensor),
    "AwsNeuronCustomNativeKernel": native_kernel,
    "AwsNeuronModuleMarkerStartForward": lambda _, *tensors: tensors,
    "AwsNeuronModuleMarkerEndForward": lambda _, *tensors: tensors,
}


def array_type(shape):
    return jax.ShapeDtypeStruct(shape.dimensions, DTYPES[PrimitiveType.Name(shape.element_type)])


@functools.cache
def lower_custom_call(target, configuration, operands, results):
    def function(*arguments):
        values = jax.tree.leaves(CUSTOM_CALLS[target](configuration, *arguments))
        return [value.astype(result.dtype) for value, result in zip(values, results, strict=True)]

    return jax.jit(function, keep_unused=True).lower(*operands).as_text()


def simplify(graph):
    """Drop what only the Neuron compiler knows. Returns the code for each custom call left."""
    graph.ClearField("input_output_alias")
    functions = {}
    for computation in graph.computations:
        shapes = {step.id: step.shape for step in computation.instructions}
        for step in computation.instructions:
            if step.literal.shape.layout.memory_space:
                step.literal.shape.layout.ClearField("memory_space")
            if step.custom_call_target == "AwsNeuronTransferWithStaticRing":
                step.opcode, step.custom_call_target = "reshape", ""
            elif step.custom_call_target:
                code = lower_custom_call(
                    step.custom_call_target,
                    step.backend_config.decode(),
                    tuple(array_type(shapes[operand]) for operand in step.operand_ids),
                    tuple(map(array_type, step.shape.tuple_shapes or [step.shape])),
                )
                step.custom_call_target = functions.setdefault(code, f"custom{len(functions)}")
                step.backend_config = b""
    return {name: code for code, name in functions.items()}


def call_instead(step):
    """Replace a custom call with a call of the function that has its name."""
    name, types = step.attributes["call_target_name"].value, [result.type for result in step.results]
    is_tuple = str(types[0]).startswith("tuple")
    if is_tuple:
        members = ir.TupleType(types[0])
        types = [members.get_type(index) for index in range(members.num_types)]
    with ir.InsertionPoint(step):
        results = func.CallOp(types, name, list(step.operands)).results
        if is_tuple:
            results = hlo.TupleOp(list(results)).results
    for old, new in zip(step.results, results, strict=True):
        old.replace_all_uses_with(new)
    step.operation.erase()


def to_mlir(original):
    graph = HloModuleProto.FromString(original.SerializeToString())
    limits = bounds.expose_indices(graph)
    functions = simplify(graph)
    computation = xla_client.XlaComputation(graph.SerializeToString())
    module = ir.Module.parse(xla_client._xla.mlir.xla_computation_to_mlir_module(computation))
    steps = [step for function in module.body for step in function.body.blocks[0]]
    for name, code in functions.items():
        mlir.merge_mlir_modules(module, name, ir.Module.parse(code))
    for step in steps:
        if step.operation.name.endswith(".custom_call"):
            call_instead(step)
    return module, limits


def build(graph, ranks):
    backend, devices = xla_bridge.get_backend(), jax.devices()[:ranks]
    options = compiler.get_compile_options(num_replicas=ranks, num_partitions=1)
    with mlir.make_ir_context(), ir.Location.unknown():
        module, limits = to_mlir(graph)
        code = str(module)
    if hasattr(backend, "compile_and_load"):  # jaxlib 0.6 and later
        return backend.compile_and_load(code, devices, options), limits
    return backend.compile(code, options), limits


def to_jax(shards):
    """One array whose per-device buffers are the shards. They differ, which jax never checks."""
    dtype = jnp.dtype(str(shards[0].dtype).removeprefix("torch."))
    devices = jax.devices()[: len(shards)]
    buffers = [
        jax.device_put(shard.reshape(-1).view(torch.uint8).numpy().view(dtype).reshape(shard.shape), device)
        for shard, device in zip(shards, devices, strict=True)
    ]
    mesh = jax.sharding.Mesh(devices, "rank")
    everywhere = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
    return jax.make_array_from_single_device_arrays(tuple(shards[0].shape), everywhere, buffers)


def to_torch(array):
    raw = torch.from_numpy(np.array(array).reshape(-1).view(np.uint8))
    name = array.dtype.name.replace("uint32", "int32")  # as transformers-neuronx types its buffers
    return raw.view(getattr(torch, name)).reshape(array.shape)


def run(built, inputs):
    """Return each output's shards, or raise if the graph used an index that is out of bounds."""
    executable, limits = built
    results = executable.execute_sharded([to_jax(shards) for shards in inputs])
    results = results.disassemble_into_single_device_arrays()
    own = len(results) - len(limits)
    for limit, shards in zip(limits, results[own:], strict=True):
        for indices in shards:
            limit.check(indices)
    return [[to_torch(array) for array in arrays] for arrays in results[:own]]
