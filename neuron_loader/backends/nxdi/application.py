"""Our settings in NxD Inference's words: its model class, its NeuronConfig keywords, and the files that it loads."""

import json
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from neuron_loader.backends.nxd.compile import in_graphs
from neuron_loader.backends.nxd.signature import Signature, misfit
from neuron_loader.backends.nxd.weights import RANK_FILE
from neuron_loader.backends.nxdi import earlier, speculation
from neuron_loader.backends.nxdi.decoder import options as decoder
from neuron_loader.backends.nxdi.families import SUPPORTED, has_no_class
from neuron_loader.backends.nxdi.patches import config_patches, unfit_for_attention_kernel
from neuron_loader.backends.refusals import Case
from neuron_loader.checkpoint.draft import DRAFT
from neuron_loader.errors import InputError, MismatchError, ToolchainError
from neuron_loader.families.disguise import own_config
from neuron_loader.options.settings import TORCH_DTYPES, Settings
from neuron_loader.store.formats.manifest import WEIGHTS, Folder

_STORAGE_KEYWORDS = (
    "fused_qkv",
    "vocab_parallel",
    "quantized",
    "quantization_type",
    "quantization_dtype",
    "modules_to_not_convert",
    earlier.NORMS_PLUS_ONE,
)
_EVERY_MODULE = ["fc", "layers.", "lm_head"]
# Mixtral's layers declare this and never use it, so NxDI's own sharder leaves it out too.
_OPTIONAL = (".self_attn.rank_util.rank",)


def local_ranks(settings: Settings) -> range:
    """Return the ranks that this host loads. NxDI knows them only as a first rank and a count."""
    ranks = sorted(settings.ranks or range(settings.tp))
    run = range(ranks[0], ranks[-1] + 1)
    if len(run) != len(ranks):
        raise InputError(
            f"--ranks has gaps ({', '.join(map(str, ranks))}), and NxD Inference loads an unbroken run on each host.",
            "Prepare it with one range, such as --ranks 0-31.",
        )
    return run


def keywords_for(config: Mapping[str, Any], storage: Mapping[str, Any], settings: Settings) -> dict[str, Any]:
    """Return the NeuronConfig keywords, as JSON, for rank files stored this way.

    They include a fused draft's config.
    """
    keywords: dict[str, Any] = {"batch_size": settings.max_num_seqs, "seq_len": settings.max_model_len}
    buckets = {"context_encoding_buckets": settings.prompt_buckets, "token_generation_buckets": settings.token_buckets}
    for name, sizes in buckets.items():
        if sizes:
            keywords |= {"enable_bucketing": True, name: list(sizes)}
    if settings.target:
        keywords["target"] = settings.target
    if settings.ranks:
        ranks = local_ranks(settings)
        keywords |= {"start_rank_id": ranks.start, "local_ranks_size": len(ranks)}
    # What was stored outranks what was asked for: only Llama's files follow vocab_parallel, for one.
    keywords |= {name: value for name, value in settings.neuron_config.items() if name not in _STORAGE_KEYWORDS}
    keywords |= {name: value for name in _STORAGE_KEYWORDS if (value := storage.get(name))}
    if keywords.get("quantized"):
        keywords["quantized_checkpoints_path"] = "unused"  # it must be set, but only NxDI's sharder opens it
    if speculation.is_fused(settings):
        sampler = keywords.get("on_device_sampling_config", {"dynamic": True})
        if speculation.is_eagle(settings):  # or every token after the first is greedy
            sampler = {"do_sample": True, **sampler}
        keywords["on_device_sampling_config"] = sampler
        draft = in_graphs(settings.draft_config or {})
        keywords[DRAFT] = {"config": draft, "vocab_parallel": "vocab_parallel" in storage[DRAFT]}
    if any(map(unfit_for_attention_kernel, cases_in_graphs(config, settings))):
        keywords["attn_kernel_enabled"] = False
    if has_no_class(config):
        keywords[decoder.KEYWORD] = decoder.REVISION
    return keywords | {
        "tp_degree": settings.tp,
        "torch_dtype": TORCH_DTYPES[settings.dtype],
        # The first makes `load` read rank files; the second keeps `compile` from writing its own.
        "save_sharded_checkpoint": True,
        "skip_sharding": True,
    }


def cases_in_graphs(config: Mapping[str, Any], settings: Settings) -> list[Case]:
    """Return the models that share one set of graphs: this one, and its draft if that is fused."""
    cases = [Case.of(config, settings)]
    if settings.draft_config and speculation.is_fused(settings):
        cases.append(Case.of(settings.draft_config, settings))
    return cases


def model_class(config: Mapping[str, Any]) -> Any:
    """Return NxDI's class for a model with this Hugging Face config. Llama's loads the graphs of our own decoder."""
    return _class_of("llama" if has_no_class(config) else config["model_type"])


def _class_of(family: str) -> Any:
    package = f"neuronx_distributed_inference.models.{family}"
    try:
        return getattr(import_module(f"{package}.modeling_{family}"), str(SUPPORTED[family].library_class))
    except ImportError as error:
        if error.name != package or family != "mistral":
            raise ToolchainError(
                f"NxD Inference's {family} model cannot be imported: {error}.",
                "Install NxD Inference 0.8 or newer, then run `neuron-prep doctor`.",
            ) from error
    return _class_of("llama")  # before 0.9 there is no Mistral class, and Llama's is the same model


def build(config_folder: Path, keywords: dict[str, Any]) -> Any:
    """Return NxDI's model, which has read nothing but the config.json in `config_folder`."""
    published = own_config(json.loads((config_folder / "config.json").read_bytes()))
    try:
        return (_own_decoder if has_no_class(published) else _library_model)(config_folder, published, keywords)
    except (AssertionError, NotImplementedError, TypeError, ValueError) as error:
        raise InputError(
            f"NxD Inference refuses these settings: {error}", "Change --neuron-config or the shape options."
        ) from error


def _own_decoder(config_folder: Path, published: dict[str, Any], keywords: dict[str, Any]) -> Any:
    _class_of("llama")  # it builds on that, whose absence has a clear error
    from neuron_loader.backends.nxdi.decoder.model import application

    own = {name: value for name, value in keywords.items() if name not in (decoder.KEYWORD, earlier.NORMS_PLUS_ONE)}
    return application(config_folder, published, own, **earlier.changed_traits(keywords))


def _library_model(config_folder: Path, published: dict[str, Any], keywords: dict[str, Any]) -> Any:
    cls = model_class(published)
    from neuronx_distributed_inference.utils.hf_adapter import load_pretrained_config

    def load_config(config: Any) -> None:
        load_pretrained_config(str(config_folder))(config)
        vars(config).update(config_patches(published, keywords["seq_len"]))

    own = {name: value for name, value in keywords.items() if name != DRAFT}
    config = cls.get_config_cls()(cls.get_neuron_config_cls()(**own), load_config=load_config)
    if DRAFT in keywords:
        config.fused_spec_config = _fused_with(cls, own, **keywords[DRAFT])
    return cls(str(config_folder), config)


def _fused_with(target: Any, keywords: dict[str, Any], config: dict[str, Any], vocab_parallel: bool) -> Any:
    """Return a fused draft's config. Its options are the target's, changed after they are checked, as AWS does it."""
    from neuronx_distributed_inference.models.config import FusedSpecNeuronConfig
    from neuronx_distributed_inference.utils.hf_adapter import load_pretrained_config
    from transformers import AutoConfig

    cls = model_class(config)
    options = cls.get_neuron_config_cls()(**keywords)
    options.enable_fused_speculation, options.vocab_parallel = False, vocab_parallel
    options.modules_to_not_convert = _EVERY_MODULE
    if options.enable_eagle_speculation:
        options.is_eagle_draft = True
    else:
        options.speculation_length = 0
    patched = AutoConfig.for_model(**config | config_patches(config, keywords["seq_len"]))
    draft = cls.get_config_cls()(options, load_config=load_pretrained_config(hf_config=patched))
    return FusedSpecNeuronConfig(target._model_cls, draft_config=draft, draft_model_cls=cls)


def rank_files(settings: Settings, weights: str = WEIGHTS) -> list[str]:
    """Return the names of the rank files that this host loads."""
    return [f"{weights}/{RANK_FILE.format(rank=rank)}" for rank in local_ranks(settings)]


def check_rank_files(folder: Folder, settings: Settings, signature: Signature, weights: str = WEIGHTS) -> None:
    """Require each of this host's rank files to hold exactly the weights in `signature`."""
    for file in map(folder.open, rank_files(settings, weights)):
        if difference := misfit(file, signature, _OPTIONAL):
            raise MismatchError(
                f"{file.name} does not fit NxD Inference's model: {difference}",
                "Run `neuron-prep verify`. If that passes, this release of NxD Inference stores weights in another "
                "way than 0.8 and 0.9: use one of those.",
            )
