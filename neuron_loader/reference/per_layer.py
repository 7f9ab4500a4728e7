"""The narrow embedding that some models give each layer, which `PerLayerInputs` describes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from neuron_loader.reference.linear import Linear
from neuron_loader.reference.parts import Embedding, Integers, Norm, mean
from neuron_loader.reference.stored import Floats


@dataclass(frozen=True)
class PerLayerEmbedding:
    """Makes the embeddings of all layers. `projections` has each rank's copy of the matrix and its norm."""

    table: Embedding
    projections: Sequence[tuple[Linear, Norm]]

    def __call__(self, ids: Integers, embedded: Floats) -> Floats:
        """Return [tokens, layers, width]."""
        width, scaled = self.projections[0][1].weight.shape[0], embedded / math.sqrt(embedded.shape[1])

        def project(copy: tuple[Linear, Norm]) -> Floats:
            linear, norm = copy
            return norm(linear(scaled).reshape(len(ids), -1, width))

        projected = mean(self.projections, project)
        looked_up = self.table(ids).reshape(projected.shape) * math.sqrt(width)
        return np.asarray((projected + looked_up) * math.sqrt(0.5), np.float32)


@dataclass(frozen=True)
class PerLayerBranch:
    """One rank's copy of what a layer adds to the residual stream from its own embedding."""

    gate: Linear
    activation: Callable[[Floats], Floats]
    out: Linear
    norm: Norm

    def __call__(self, x: Floats, own: Floats) -> Floats:
        return self.norm(self.out(self.activation(self.gate(x)) * own))
