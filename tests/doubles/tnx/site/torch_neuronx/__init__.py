"""A double of torch-neuronx. Importing it registers the device's operators with torch."""

from torch_neuronx import device

__version__ = "2.1.2.2.2.0"

device.register()
