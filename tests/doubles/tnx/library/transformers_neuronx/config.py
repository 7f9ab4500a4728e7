"""The config classes, with the options that vLLM sets and the real defaults."""

from dataclasses import dataclass
from typing import Any


@dataclass
class ContinuousBatchingConfig:
    batch_size_for_shared_caches: int


@dataclass
class QuantizationConfig:
    quant_dtype: str = "s8"
    dequant_dtype: str = "f16"
    quantize_method: str = "vector_dynamic"
    quantize_attn: bool = True


@dataclass
class GenerationConfig:
    max_length: int | None = None
    do_sample: bool = False
    per_batch_line: bool = False
    dynamic: bool = False
    global_top_k: int | None = None
    top_k: Any = 50
    top_p: Any = 1.0
    temperature: Any = 1.0


@dataclass
class NeuronConfig:
    continuous_batching: ContinuousBatchingConfig | None = None
    quant: QuantizationConfig | None = None
    on_device_generation: GenerationConfig | None = None
    attention_layout: str = "HSB"
    collectives_layout: str = "HSB"
    cast_logits_dtype: str = "float32"
    fuse_qkv: bool = False
    on_device_embedding: bool = False
    weight_tiling: bool = False


# vLLM imports these whether or not an override uses them.
KVCacheQuantizationConfig = SparseAttnConfig = None
