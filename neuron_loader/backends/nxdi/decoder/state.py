"""What the decoder keeps between steps, with a slot for each sequence, and what one step knows of its rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from neuronx_distributed_inference.modules.kvcache.utils import fill_prefix, update_cache_const_indices
from torch import Tensor, nn

from neuron_loader.backends.nxdi.decoder.parts import KeepsTypes
from neuron_loader.backends.nxdi.decoder.sizes import states_of
from neuron_loader.families.config import Architecture


@dataclass
class Step:
    """One pass through the layers: either whole prompts, or one new token in every slot."""

    is_prompt: bool
    positions: Tensor
    """[batch, tokens]. A prompt's padding has positions too, which are never above its last token's."""
    slots: Tensor
    """Each row's slot. The library fills a batch up with copies of its first row, and gives those -1."""
    mask: Tensor
    """The library's causal mask, for its own attention over a prompt."""
    bucket: int
    """No position is above this."""
    per_layer_inputs: Tensor | None = None
    lent: dict[int, Any] = field(default_factory=dict)
    """By layer, the keys and values that later layers attend to as well."""

    @property
    def last(self) -> Tensor:
        """The position of each row's last token, as [batch, 1]."""
        return self.positions.amax(1, keepdim=True)

    @property
    def is_real(self) -> Tensor:
        """Whether each row belongs to a request, as [batch, 1, 1, 1]."""
        return (self.slots >= 0).reshape(-1, 1, 1, 1)

    def written(self, held: Tensor, new: Tensor) -> Any:
        """Return a state in which the slot of each real row begins with that row of `new`."""
        if len(new) < len(held):  # one prompt. Otherwise the rows are in the order of the slots.
            return update_cache_const_indices(held, new, self.slots)
        return fill_prefix(held, torch.where(self.is_real, new, held[:, :, : new.shape[2]]))


class States(KeepsTypes):
    """Stands in for the library's KV cache manager, whose layers must all be alike. Each layer updates its own."""

    def __init__(self, model: Architecture, options: Any) -> None:
        super().__init__()
        self.past_key_values = nn.ParameterList()  # the library keeps these on the device, by this name
        self.places = []
        for shape in model.shapes:
            first = len(self.past_key_values)
            for state in states_of(shape, options.tp_degree, options.max_length):
                dtype = torch.float32 if state.is_float32 else options.torch_dtype
                zeros = torch.zeros((options.kv_cache_batch_size, *state.shape), dtype=dtype)
                self.past_key_values.append(nn.Parameter(zeros, requires_grad=False))
            self.places.append(range(first, len(self.past_key_values)))

    def of(self, layer: int) -> list[Tensor]:
        """Return what a layer holds from earlier steps."""
        return [self.past_key_values[place] for place in self.places[layer]]

    def get_cache(self, **_: Any) -> None:
        """Give the library nothing to hand to the layers."""

    def update_cache(self, new_key_values: Sequence[Sequence[Tensor]], **_: Any) -> list[Tensor]:
        """Return what the layers now hold, in the order of `past_key_values`."""
        return [state for states in new_key_values for state in states]
