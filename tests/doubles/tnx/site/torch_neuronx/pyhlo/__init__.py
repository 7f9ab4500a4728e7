"""Builds XLA graphs from Python."""

from torch_neuronx.pyhlo import messages

hlo_pb2 = xla_data_pb2 = messages
