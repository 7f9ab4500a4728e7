"""Puts hand-written HLO into a graph that torch-xla is tracing."""

import functools

import torch_xla
from torch_xla.core import xla_builder

from torch_neuronx.pyhlo.constant.serialize_torch import serialize_torch
from torch_neuronx.pyhlo.scribe import HloScribe


def xla_hlo_call(function):
    """Make a function of a scribe's values into a function of XLA tensors."""

    @functools.wraps(function)
    def call(*tensors):
        @functools.wraps(function)
        def body(scribe):
            shapes = enumerate(xla_builder.tensor_shape(tensors))
            return function(
                *(getattr(scribe, shape.dtype)[shape.sizes].Parameter(parameter_number=at) for at, shape in shapes)
            )

        module = HloScribe(serialize_torch)(body).module_proto
        computation = xla_builder.computation_from_module_proto(function.__name__, module.SerializeToString())
        results = torch_xla._XLAC._xla_user_computation(f"xla::_op_{function.__name__}", tensors, computation)
        return results[0] if len(results) == 1 else results

    return call


def xla_call(function):
    """Only the Trn2 kernels use it, and they do not run here."""
    return
