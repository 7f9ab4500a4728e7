"""Lets the real NxD Inference import on a machine with no Neuron packages.

Everything under the device packages becomes a placeholder. That is enough for NxDI's configs,
its sharder and its CPU mode, none of which touches a device. It is not enough to compile.
"""

import importlib.abc
import importlib.machinery
import sys
import types

DEVICE_PACKAGES = {"torch_neuronx", "torch_xla", "neuronxcc", "libneuronxla", "nki", "nkilib"}


class Placeholder(type):
    """A class whose every attribute, item and instance is another such class."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return placeholder(name)

    def __getitem__(cls, item):
        return cls

    def __call__(cls, *args, **kwargs):
        if cls.__module__ != __name__:  # One of NxDI's own classes, derived from a placeholder.
            return super().__call__(*args, **kwargs)
        return placeholder(cls.__name__)


def placeholder(name):
    return Placeholder(name, (), {})


class DeviceModule(types.ModuleType):
    __version__ = "2.9.0"

    @staticmethod
    def get_platform_target(*args):
        return "trn1"

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, placeholder(name))
        return getattr(self, name)


class DeviceImporter(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path=None, target=None):
        if name.partition(".")[0] in DEVICE_PACKAGES:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return DeviceModule(spec.name)

    def exec_module(self, module):
        pass


def replace_device_packages():
    """Call this once, before importing NxDI, in a process that does nothing else."""
    # These two look for torch_xla as they load, and must not find the placeholder.
    import accelerate  # noqa: F401
    import torch
    import transformers.modeling_utils  # noqa: F401

    sys.meta_path.insert(0, DeviceImporter())
    torch.classes.neuron = placeholder("neuron")
