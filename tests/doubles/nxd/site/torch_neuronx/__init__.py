"""A double of torch-neuronx as NxD uses it. Importing it registers the device's operators with torch."""

import os
from pathlib import Path

import placeholders

__version__ = "2.9.0.2.12.0"
BucketModelConfig = placeholders.placeholder("BucketModelConfig")

# The SDK's default. Without it torch-xla loses the sum over ranks that follows a layer of experts.
os.environ.setdefault("XLA_DISABLE_FUNCTIONALIZATION", "1")

# `pyhlo` and `execute` are shared with the other double.
__path__.append(str(Path(__file__).parents[3] / "tnx/site/torch_neuronx"))
placeholders.serve(__name__)

import torch_neuronx.contexts  # noqa: E402
import torch_neuronx.spmd  # noqa: E402, F401
