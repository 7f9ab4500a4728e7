"""The decoder as NxD Inference traces it: its layers, the whole model, and the application around that."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from neuronx_distributed.parallel_layers.layers import ColumnParallelLinear
from neuronx_distributed_inference.models.llama.modeling_llama import NeuronLlamaForCausalLM, NeuronLlamaModel
from neuronx_distributed_inference.modules.generation.sampling import create_sampler
from neuronx_distributed_inference.utils.hf_adapter import load_pretrained_config
from torch import Tensor, nn
from transformers import AutoConfig

from neuron_loader.backends.nxd.weights import later_norms
from neuron_loader.backends.nxdi.decoder.attention import Attention
from neuron_loader.backends.nxdi.decoder.parts import Embedding, Mlp, capped, norm, scaled
from neuron_loader.backends.nxdi.decoder.per_layer import PerLayerBranch, PerLayerEmbedding
from neuron_loader.backends.nxdi.decoder.recurrence import DeltaRule
from neuron_loader.backends.nxdi.decoder.state import States, Step
from neuron_loader.families.disguise import as_llama
from neuron_loader.families.traits import Traits


class Layer(nn.Module):
    """Attention or a recurrence, and an MLP, with whatever the family has around them, named as in the rank files."""

    def __init__(self, config: Any, traits: Traits, index: int) -> None:
        super().__init__()
        family, shape, options = traits.family, traits.model.shapes[index], config.neuron_config
        self.traits, self.index = traits, index
        self.self_attn = None if shape.recurrence else Attention(config, traits, index)
        self.linear_attn = DeltaRule(traits, shape.recurrence, options) if shape.recurrence else None
        self.mlp = Mlp(traits, shape.mlp, options)
        self.per_layer = PerLayerBranch(traits, options, index) if traits.model.per_layer_width else None
        self.layer_scalar = nn.Parameter(torch.ones(1)) if family.layer_scalar else None
        before_mlp, *after = later_norms(bool(family.branch_norms))
        self.norm_names = {
            "before attention": family.attention_norm and "input_layernorm",
            "before mlp": family.mlp_norm and before_mlp,
            **dict(zip(("after attention", "after mlp"), after, strict=False)),
        }
        for name in filter(None, self.norm_names.values()):
            self.add_module(name, norm(traits, traits.model.hidden))

    def forward(
        self, x: Tensor, kv_mgr: States, step: Step, **_: Any
    ) -> tuple[Tensor, Sequence[Tensor], None, None, None]:
        """Return the residual stream and what the layer now holds, in the five places that the library reads."""
        mixer: Any = self.self_attn or self.linear_attn
        normed = self._normed("before attention", x)
        mixed, held = mixer(normed, kv_mgr.of(self.index), step)
        x = x + scaled(self._normed("after attention", mixed), self.traits.scales.branches)
        if not self.traits.family.parallel_branches:
            normed = self._normed("before mlp", x)
        x = x + scaled(self._normed("after mlp", self.mlp(normed)), self.traits.scales.branches)
        if self.per_layer:
            x = x + self.per_layer(x, step.per_layer_inputs)
        if self.layer_scalar is not None:
            x = x * self.layer_scalar
        return x, held, None, None, None

    def _normed(self, place: str, x: Tensor) -> Any:
        name = self.norm_names.get(place)
        return self.get_submodule(name)(x) if name else x


class Model(NeuronLlamaModel):
    """The modules that the library's `forward` runs in turn. It picks the last token and samples, as for a Llama."""

    def init_model(self, config: Any) -> None:
        """Make the modules."""
        self.traits = traits = replace(Traits.of(config.source_config), **config.changed_traits)
        model, options = traits.model, config.neuron_config
        self.embed_tokens = Embedding(model.vocab, model.hidden, traits.scales.embedding, options)
        self.per_layer = PerLayerEmbedding(traits, options) if model.per_layer_width else None
        self.layers = nn.ModuleList(Layer(config, traits, index) for index in range(model.layers))
        self.norm = norm(traits, model.hidden)
        self.lm_head = ColumnParallelLinear(
            model.hidden,
            model.vocab,
            bias=False,
            gather_output=not self.on_device_sampling,
            dtype=options.torch_dtype,
            pad=True,
        )
        self.head_hook = None

    def init_inference_optimization(self, config: Any) -> None:
        """Make the sampler, and our own states in place of the library's KV cache."""
        if self.on_device_sampling:
            self.sampler = create_sampler(config.neuron_config, config.neuron_config.tp_degree)
        self.kv_mgr = States(self.traits.model, config.neuron_config)

    def get_model_output(self, **inputs: Any) -> Any:
        """Run the layers. The head gets its hook only now, since quantising puts another module in its place."""
        self.head_hook = self.head_hook or self.lm_head.register_forward_hook(self._finished_logits)
        is_prompt, positions = inputs["is_for_context_encoding"], inputs["position_ids"].long()
        step = Step(is_prompt, positions, inputs["seq_ids"], inputs["attention_mask"], self.n_positions)
        if self.per_layer:
            inputs["inputs_embeds"] = self.embed_tokens(inputs["input_ids"])
            of_all_tokens = self.per_layer(inputs["input_ids"], inputs["inputs_embeds"])
            step.per_layer_inputs = self.process_sequence_parallel_hidden_states(of_all_tokens, positions.shape[1])
        return super().get_model_output(**inputs, step=step)

    def _finished_logits(self, head: Any, inputs: Any, logits: Tensor) -> Tensor:
        return capped(scaled(logits.float(), 1 / self.traits.scales.logits_divisor), self.traits.logit_cap)


class Application(NeuronLlamaForCausalLM):
    """The library's Llama application, which traces our model in place of its own."""

    _model_cls = Model


def application(folder: Path, config: Mapping[str, Any], keywords: Mapping[str, Any], **changed_traits: Any) -> Any:
    """Return the application for a model's config and NeuronConfig keywords.

    The library is shown only a Llama's sizes, so that it acts on no other field, and its Llama class loads the graphs.
    """
    # With this mask, the rows that only fill a batch up can be told from those of requests.
    options = Application.get_neuron_config_cls()(**{**keywords, "apply_seq_ids_mask": True})
    load = load_pretrained_config(hf_config=AutoConfig.for_model(**as_llama(config)))
    own = {"source_config": dict(config), "changed_traits": changed_traits}
    return Application(str(folder), Application.get_config_cls()(options, load_config=load, **own))
