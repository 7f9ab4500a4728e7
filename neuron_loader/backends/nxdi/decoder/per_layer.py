"""The narrow embedding that some models give each layer, which `PerLayerInputs` describes.

Its table is a weight on the device like any other, so the host neither holds it nor looks tokens up in it.
"""

from typing import Any

from torch import Tensor, nn

from neuron_loader.backends.nxdi.decoder.parts import ACTIVATIONS, Embedding, Unsharded, norm, scaled
from neuron_loader.families.traits import Traits


class PerLayerEmbedding(nn.Module):
    """Makes the embeddings of all layers, side by side."""

    def __init__(self, traits: Traits, options: Any) -> None:
        super().__init__()
        model, names = traits.model, traits.family.per_layer_inputs
        assert names
        self.model, width = model, model.per_layer_width
        self.embedding = Embedding(traits.config[names.rows_field], model.layers * width, width**0.5, options)
        self.projection = Unsharded(model.layers * width, model.hidden, options)
        self.norm = norm(traits, width)

    def forward(self, token_ids: Tensor, embedded: Tensor) -> Tensor:
        """Take the tokens and their usual embeddings, and return [batch, tokens, layers x width]."""
        projected = scaled(self.projection(embedded), self.model.hidden**-0.5)
        projected = self.norm(projected.reshape(*token_ids.shape, self.model.layers, -1)).flatten(2)
        return scaled(projected + self.embedding(token_ids), 2**-0.5)


class PerLayerBranch(nn.Module):
    """Makes what one layer adds to the residual stream from its own embedding."""

    def __init__(self, traits: Traits, options: Any, layer: int) -> None:
        super().__init__()
        hidden, width = traits.model.hidden, traits.model.per_layer_width
        self.own, self.activation = slice(layer * width, (layer + 1) * width), ACTIVATIONS[traits.activation]
        self.gate, self.out = Unsharded(width, hidden, options), Unsharded(hidden, width, options)
        self.norm = norm(traits, hidden)

    def forward(self, x: Tensor, of_all_layers: Tensor) -> Any:
        """Gate the layer's embedding by the stream."""
        return self.norm(self.out(self.activation(self.gate(x)) * of_all_layers[..., self.own]))
