"""transformers-neuronx as a Backend."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from neuron_loader.backends.backend import IMPORTS, Backend, HostMemory, Weights
from neuron_loader.backends.tnx import options, weights
from neuron_loader.backends.tnx.options import SUPPORTED
from neuron_loader.backends.tnx.vllm import TnxVllmAdapter
from neuron_loader.checkpoint.types import Checkpoint
from neuron_loader.compiling.toolchain import COMPILER, Oldest, Requirements
from neuron_loader.errors import InputError
from neuron_loader.families.config import Architecture
from neuron_loader.options.settings import Settings
from neuron_loader.plans.outputs import Plan
from neuron_loader.units import MiB

if TYPE_CHECKING:
    from neuron_loader.compiling.fallbacks import Fallback
    from neuron_loader.compiling.sets import Compiled, Request
    from neuron_loader.reference.model import Model
    from neuron_loader.reference.recipe import Recipe
    from neuron_loader.store.formats.manifest import Folder

_TRACING = 600 * MiB


class Tnx(Backend):
    """The back end for transformers-neuronx."""

    name = "tnx"
    library = distribution = options.LIBRARY
    loaded_by = "transformers-neuronx 0.10 to 0.13 (Neuron SDK 2.26 and earlier)"
    families = SUPPORTED
    chips = ("trn1",)
    requirements = Requirements(
        (options.LIBRARY, "torch-neuronx", "libneuronxla", COMPILER),
        oldest=(
            Oldest(options.LIBRARY, "0.10", "neuron-loader works with 0.10 to 0.13"),
            *(Oldest(name, "2.1", "loading in little memory takes torch 2.1") for name in ("torch-neuronx", "torch")),
        ),
        too_new="0.14",
    )
    vllm = TnxVllmAdapter()

    stored_keywords = staticmethod(options.storage)
    heads = staticmethod(options.heads)

    def taken_as_stored(self, settings: Settings) -> Collection[str]:
        """Return the field whose tensors loading makes afresh."""
        return ("on_device_generation",)

    def storage(self, config: Mapping[str, Any], settings: Settings) -> dict[str, Any]:
        """Return the fields that decide stored bytes. Refuses unrolling that does not divide the layers."""
        layers = Architecture.of(config).layers
        for flag, count in (("--unroll", settings.unroll), ("--context-unroll", settings.context_unroll)):
            if count and layers % count:
                divisors = ", ".join(str(each) for each in range(1, layers + 1) if layers % each == 0)
                raise InputError(f"{flag} {count} does not divide the {layers} layers.", f"Give one of {divisors}.")
        return super().storage(config, settings)

    def implied(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
        """Return our options that these NeuronConfig keywords also express."""
        nested = (keywords.get(name) for name in ("continuous_batching", "quant"))
        batching, quant = (each if isinstance(each, dict) else {} for each in nested)
        count = batching.get("max_num_seqs") or batching.get("batch_size_for_shared_caches")
        return {"max_num_seqs": count, "quantize": quant.get("quant_dtype")}

    def reshaped(self, keywords: Mapping[str, Any], old: Settings, new: Settings) -> dict[str, Any]:
        """Return the user's keywords, with continuous batching set to the `new` batch size."""
        if keywords.get("continuous_batching") and new.max_num_seqs != old.max_num_seqs:
            return {**keywords, "continuous_batching": {"batch_size_for_shared_caches": new.max_num_seqs}}
        return dict(keywords)

    def completed(self, model: Architecture, settings: Settings, environ: Mapping[str, str]) -> Settings:
        """Return the settings with what the library would take from its defaults and from the environment."""
        if settings.neuron_config.get("quant") is not None and settings.quantize is None:
            settings = replace(settings, quantize="s8")
        if environ.get("NEURON_INTERNAL_TRANSFORM_WEIGHT_LAYOUT"):
            settings = replace(settings, own_keywords={**settings.own_keywords, "weight_tiling": True})
        divisor = environ.get("NEURON_VOCAB_PAD_DIVISOR")
        if divisor is not None and not re.fullmatch(r"[1-9]\d{0,5}", divisor):
            raise InputError(f"NEURON_VOCAB_PAD_DIVISOR is {divisor!r}.", "Unset it, or make it a multiple of --tp.")
        return replace(settings, vocab_pad_divisor=int(divisor) if divisor else None)

    def plan(self, checkpoint: Checkpoint, settings: Settings) -> Plan:
        """Return every tensor of the layer files."""
        config = self.library_config(checkpoint.config)
        return weights.plan(checkpoint, config, settings, self.storage(config, settings))

    def fallbacks(self, model: Architecture) -> tuple[Fallback, ...]:
        """Return what to try, in order, when the compiler runs out of memory."""
        from neuron_loader.backends.tnx.compile import FALLBACKS

        return FALLBACKS

    def compile(self, request: Request) -> Compiled:
        """Return the folder's set of graphs for the request, compiled now if it is not there."""
        from neuron_loader.backends.tnx.compile import compile_graphs

        return compile_graphs(request)

    def load(self, request: Request) -> Any:
        """Return the library's own model, on the device."""
        from neuron_loader.backends.tnx.load import load_model

        return load_model(request)

    def reference(self, folder: Folder, recipe: Recipe) -> Model:
        """Return the CPU model that reads this folder's files."""
        from neuron_loader.backends.tnx.reference import assemble

        return assemble(folder, recipe)

    def host_memory(
        self, model: Architecture, settings: Settings, weights: Weights, parameters: int, kv_bytes: int
    ) -> HostMemory:
        """Return the host memory that each stage is likely to take, our way and the library's own."""
        table, width = model.vocab * model.hidden, settings.value_bytes
        layer = weights.device_bytes_per_rank * settings.tp / model.layers
        # An ordinary load peaks with the embedding in float32, and either three copies of the head or a layer's work.
        stock_load = IMPORTS + 4 * table + max(3 * width * table, int(1.5 * layer))
        return HostMemory(
            stock_convert=4 * parameters,
            trace=_TRACING,
            stock_trace=stock_load + weights.nbytes,
            load=IMPORTS + weights.largest_upload,
            stock_load=stock_load,
        )
