"""NxD Inference as a Backend."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from neuron_loader.backends.backend import IMPORTS, Backend, HostMemory, KvCache, Weights
from neuron_loader.backends.nxd.patches import without_false_padding
from neuron_loader.backends.nxd.weights import heads
from neuron_loader.backends.nxdi import earlier, eight_bits, kernels, options, speculation, weights
from neuron_loader.backends.nxdi.decoder import sizes
from neuron_loader.backends.nxdi.decoder.options import UNTRIED
from neuron_loader.backends.nxdi.families import SUPPORTED, has_no_class
from neuron_loader.backends.nxdi.vllm import NxdiVllmAdapter
from neuron_loader.checkpoint.draft import DRAFT
from neuron_loader.checkpoint.types import Checkpoint
from neuron_loader.compiling.toolchain import COMPILER, Oldest, Requirements
from neuron_loader.errors import InputError, MismatchError, UnsupportedError
from neuron_loader.families.config import Architecture
from neuron_loader.options.settings import Settings
from neuron_loader.plans.outputs import Plan
from neuron_loader.units import GiB

if TYPE_CHECKING:
    from neuron_loader.compiling.fallbacks import Fallback
    from neuron_loader.compiling.sets import Compiled, Request
    from neuron_loader.reference.model import Model
    from neuron_loader.reference.recipe import Recipe
    from neuron_loader.store.formats.manifest import Folder

# Keywords that hold a shape, by the field of Settings that they stand or fall with.
_BUCKETS = {"context_encoding_buckets": "prompt_buckets", "token_generation_buckets": "token_buckets"}
_SIZES = {
    **dict.fromkeys(("batch_size", "tkg_batch_size", "max_batch_size", "kv_cache_batch_size"), "max_num_seqs"),
    **dict.fromkeys(("seq_len", "max_length", "max_context_length", "n_positions"), "max_model_len"),
}

_SHARDING = 1.7  # times the checkpoint
_LOAD = 1_390_000_000


class Nxdi(Backend):
    """The back end for NxD Inference."""

    name = "nxdi"
    library = options.LIBRARY
    distribution = "neuronx-distributed-inference"
    loaded_by = "NxD Inference, which newer SDKs and vllm-neuron use"
    families = SUPPORTED
    requirements = Requirements(
        (distribution, "neuronx-distributed", "torch-neuronx", COMPILER),
        oldest=(Oldest(distribution, "0.5", "releases before 0.5 take other tensors than we write"),),
    )
    vllm = NxdiVllmAdapter()
    takes_drafts = True

    heads = staticmethod(heads)

    def library_config(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """Return the config that the library is given, without a pad token that it could not look up."""
        return without_false_padding(super().library_config(config))

    def draft_config(self, draft: Checkpoint) -> dict[str, Any]:
        """Return the config of a draft model, with the fields that tell an EAGLE draft from a plain one."""
        traits = speculation.traits_of(draft)
        if cause := self.unsupported_reason(draft.config):
            raise UnsupportedError(f"--draft: {draft.name}: {cause}.", "Use another draft.")
        if has_no_class(draft.config):
            raise UnsupportedError(f"--draft: {self.library} has no class for {draft.name}.", "Use another draft.")
        return weights.served_config(self.library_config(draft.config)) | traits

    def taken_as_stored(self, settings: Settings) -> Collection[str]:
        """Return the field of earlier Gemma 3 folders. Their norms are in 16 bits, so a float32 one is not taken."""
        return () if settings.dtype == "f32" else (earlier.NORMS_PLUS_ONE,)

    def stored_keywords(self, config: Mapping[str, Any], settings: Settings) -> dict[str, Any]:
        """Return the keywords that decide stored bytes, the draft's included."""
        storage_fields = options.storage(config, settings)
        if settings.draft_config:
            storage_fields[DRAFT] = self.storage(settings.draft_config, speculation.of_the_draft(settings))
        return storage_fields

    def implied(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
        """Return our options that these NeuronConfig keywords also express."""
        return {
            "max_num_seqs": keywords.get("batch_size") or None,
            "max_model_len": keywords.get("seq_len"),
            "quantize": eight_bits.implied(keywords),
        }

    def deciding_release(self, model: Architecture, settings: Settings) -> str | None:
        """Return the release that these weights are for, where a kernel makes them depend on it."""
        if kernels.differ_by_release(model, settings.neuron_config):
            return settings.for_library or kernels.RELEASES[0]
        return None

    def longest_sequence(self, model: Architecture) -> int | None:
        """Return the longest length, which under LongRoPE is the original one."""
        return min(filter(None, (model.max_positions, model.rope_changes_at)), default=None)

    def graph_warnings(self, config: Mapping[str, Any], settings: Settings) -> list[str]:
        """Return a warning for graphs that no compiler has seen, or that AWS says it does not support."""
        if has_no_class(config):
            return [UNTRIED]
        is_0_8 = (settings.for_library or self.installed_release()) == "0.8"
        if config["model_type"] == "qwen3_moe" and is_0_8 and settings.max_num_seqs < 16:
            return [f"AWS supports Qwen3-MoE on {self.library} 0.8 only with a --max-num-seqs of 16 or more."]
        return []

    def reshaped(self, keywords: Mapping[str, Any], old: Settings, new: Settings) -> dict[str, Any]:
        """Return the user's keywords for the `new` shapes: sizes follow them, and outdated buckets are dropped."""
        kept = dict(keywords)
        for keyword, field in _SIZES.items():
            if kept.get(keyword) == getattr(old, field):
                kept[keyword] = getattr(new, field)
        for keyword, field in _BUCKETS.items():
            if new.max_model_len != old.max_model_len or getattr(new, field) != getattr(old, field):
                kept.pop(keyword, None)
                kept.pop("buckets", None)
        return kept

    def completed(self, model: Architecture, settings: Settings, environ: Mapping[str, str]) -> Settings:
        """Return the settings with a draft's keywords. Refuses buckets that disagree with the flags."""
        if settings.unroll or settings.context_unroll:
            raise InputError(f"{self.library} takes no --unroll or --context-unroll.", "They are for --layout tnx.")
        given = settings.neuron_config
        for keyword, field in _BUCKETS.items():
            if buckets := getattr(settings, field):
                agreeing = {keyword: list(buckets), "buckets": list(buckets), "enable_bucketing": True}
                if other := next((name for name in agreeing if given.get(name) not in (None, agreeing[name])), None):
                    flag = f"--{field.replace('_', '-')}"
                    raise InputError(f"--neuron-config has {other}, which would overrule {flag}.", "Give only one.")
        ends, length = given.get("token_generation_buckets"), settings.max_model_len
        if isinstance(ends, list) and ends and type(ends[-1]) is int and ends[-1] < length:
            raise InputError(
                f"--neuron-config: token_generation_buckets ends at {ends[-1]}, short of --max-model-len {length}.",
                f"Add a bucket of {length}.",
            )
        return speculation.completed(settings)

    def plan(self, checkpoint: Checkpoint, settings: Settings) -> Plan:
        """Return every tensor of the rank files."""
        config = self.library_config(checkpoint.config)
        return weights.plan(checkpoint, config, settings, self.storage(config, settings))

    def fallbacks(self, model: Architecture) -> tuple[Fallback, ...]:
        """Return what to try, in order, when the compiler runs out of memory."""
        from neuron_loader.backends.nxdi.compile import fallbacks

        return fallbacks(model)

    def compile(self, request: Request) -> Compiled:
        """Return the folder's set of graphs for the request. Refuses weights that are for another release."""
        from neuron_loader.backends.nxdi.compile import compile_graphs

        if (meant := request.settings.for_library) not in (None, installed := self.installed_release()):
            raise MismatchError(
                f"{request.folder.name} has weights for {self.library} {meant}, which {installed} would misread.",
                f"Prepare the model again with --for-library {installed}.",
            )
        return compile_graphs(request)

    def load(self, request: Request) -> Any:
        """Return NxDI's own model, on the device."""
        from neuron_loader.backends.nxdi.load import load_model

        return load_model(request.folder, request.settings, self.compile(request).path, request.progress)

    def reference(self, folder: Folder, recipe: Recipe) -> Model:
        """Return the CPU model that reads this folder's rank files."""
        from neuron_loader.backends.nxd.reference import assemble

        storage = folder.manifest.storage
        prefix = speculation.TARGET_PREFIX if speculation.FUSED in storage else ""  # a draft changes no greedy token
        recipe = replace(recipe, **earlier.changed_traits(storage))
        return assemble(folder, weights.WEIGHTS, recipe, kernels.stored_transposed(storage), prefix)

    def kv_cache(self, model: Architecture, settings: Settings) -> KvCache:
        """Return the size of the KV cache that NxDI sets aside."""

        def count(keyword: str, default: int) -> int:
            value: Any = settings.neuron_config.get(keyword)
            return value if isinstance(value, int) and value > 0 else default

        sequences, length = settings.max_num_seqs, settings.max_model_len
        if settings.neuron_config.get("is_block_kv_layout"):
            spare = 1  # where it writes what belongs to no sequence
            return KvCache(count("pa_num_blocks", sequences) + spare, count("pa_block_size", length), paged=True)
        rows = count("kv_cache_batch_size", sequences) + count("kv_cache_padding_size", 0)
        is_librarys_mistral = model.family in ("mistral", "phi3") and not has_no_class(model.config)
        window = model.sliding_window if is_librarys_mistral else None  # its Mixtral class knows no window
        return KvCache(rows, min(count("max_length", length), window or 1 << 62), window)

    def sequence_bytes(self, model: Architecture, settings: Settings, length: int) -> int:
        """Return what one core keeps for a sequence. Our own decoder's layers differ in that."""
        if has_no_class(model.config):
            return sizes.sequence_bytes(model, settings.tp, length, settings.value_bytes)
        return super().sequence_bytes(model, settings, length)

    def score_bytes(self, model: Architecture, settings: Settings, length: int) -> int:
        """Return the attention scores that a prompt holds on one core, in layers that no kernel can take."""
        return sizes.score_bytes(model, settings.tp, length) if has_no_class(model.config) else 0

    def host_memory(
        self, model: Architecture, settings: Settings, weights: Weights, parameters: int, kv_bytes: int
    ) -> HostMemory:
        """Return the host memory that each stage is likely to take, our way and the library's own."""
        # Tracing holds graphs and no tensors, so it grows with depth. Past 80 layers nobody has measured it.
        small = model.layers <= 32 and not model.experts
        trace = int(1.25 * GiB if small else 1.75 * GiB * max(1, model.layers / 80))
        sharding = IMPORTS + int(_SHARDING * parameters * 2)
        return HostMemory(
            stock_convert=sharding,
            trace=trace,
            stock_trace=trace + 2 * kv_bytes,  # one rank's cache, for prompts and again for tokens
            load=min(_LOAD, IMPORTS + weights.nbytes),
            stock_load=sharding,
        )
