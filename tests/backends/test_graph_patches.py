"""Graphs that had a fault are compiled again and the others stay hits, against the small doubles."""

from contextlib import ExitStack
from unittest import mock

import pytest

import neuron_loader
from neuron_loader.backends.graph_patches import applied, patch_fields
from neuron_loader.backends.nxdi import patches as nxdi_patches
from neuron_loader.backends.nxdi.application import keywords_for
from neuron_loader.backends.optimum import compile as optimum_compile
from neuron_loader.backends.optimum import patches as optimum_patches
from neuron_loader.backends.refusals import Case
from neuron_loader.backends.tnx import patches as tnx_patches
from neuron_loader.compiling.sets import NotCompiledError
from neuron_loader.families.config import normalise
from neuron_loader.options.settings import Settings
from tests.backends.test_traffic import generate, real
from tests.doubles.nxdi.real import compile_here
from tests.reference.models import from_pretrained, greedy, random_checkpoint, tiny_llama
from tests.support.checkpoints import prepare

pytestmark = pytest.mark.slow

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 8, "vocab_size": 50}
PATCHES = {"tnx": tnx_patches, "nxdi": nxdi_patches, "optimum": optimum_patches}
WINDOW, WIDE = {"model_type": "mistral", "sliding_window": 256}, {"hidden_size": 2048}
UNQUANTISED_HEAD = {"quantized": True, "modules_to_not_convert": ["lm_head"]}
LINEAR = {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}


def case_of(layout, fields, settings):
    config = normalise({"model_type": "llama"} | SIZES | fields, "config.json")
    return Case.of(config, Settings(layout, **{"tp": 2, "dtype": "bf16"} | settings))


@pytest.mark.parametrize(
    ("layout", "fields", "settings", "name"),
    [
        ("tnx", WINDOW, {"max_model_len": 257}, "exact window"),
        ("tnx", WINDOW, {"max_model_len": 256}, None),
        ("tnx", WINDOW, {"prompt_buckets": (256,)}, None),
        ("tnx", WIDE, {"max_model_len": 4096}, "no attention kernel"),
        ("tnx", WIDE, {}, None),
        ("nxdi", {"vocab_size": 51}, {}, "unmasked vocabulary"),
        ("nxdi", {"vocab_size": 51}, {"own_keywords": {"on_device_sampling_config": {}}}, None),
        ("nxdi", {"vocab_size": 51}, {"own_keywords": {"quantized": True}}, None),
        ("nxdi", {"vocab_size": 51}, {"own_keywords": UNQUANTISED_HEAD}, "unmasked vocabulary"),
        ("nxdi", WINDOW, {"own_keywords": {"enable_bucketing": True}}, "keys padded to the window"),
        ("nxdi", WINDOW, {"prompt_buckets": (255, 2048)}, None),
        ("nxdi", WINDOW, {"max_model_len": 128}, None),
        ("optimum", {"vocab_size": 51}, {}, "unmasked vocabulary"),
        ("optimum", {"vocab_size": 51}, {"own_keywords": {"on_device_sampling": True}}, None),
        ("optimum", {"model_type": "qwen3", "num_key_value_heads": 8}, {}, "float32 rotary frequencies"),
        ("optimum", LINEAR, {"dtype": "f16"}, "float32 rotary frequencies"),
        ("optimum", LINEAR, {"dtype": "f32"}, None),
        ("optimum", WIDE, {"max_model_len": 4096}, "no attention kernel"),
        ("optimum", {}, {"max_model_len": 4096}, None),
    ],
)
def test_only_a_model_with_the_fault_gets_its_patch(layout, fields, settings, name):
    found = patch_fields(PATCHES[layout].GRAPH_PATCHES, case_of(layout, fields, settings))
    assert found == ({"patches": [name]} if name else {})


@pytest.mark.parametrize(("layout", "is_real"), [real("tnx", "real"), real("optimum", "real")])
def test_wide_heads_stay_out_of_the_kernel(tmp_path, library_worker, layout, is_real):
    """The double has no working attention kernel, so right tokens were computed without one."""
    source, prompt = tmp_path / "source", [5, 9, 78, 4]
    sizes = {"hidden_size": 320, "num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 1}
    random_checkpoint(source, "llama", vocab_size=528, eos_token_id=None, max_position_embeddings=4096, **sizes)
    (source / "generation_config.json").write_text('{"do_sample": false}')
    options = {"layout": layout, "dtype": "f32", "max_model_len": 4096, "for_vllm": "none", "compile": "skip"}
    tokens = library_worker(layout, is_real)(generate, neuron_loader.prepare(source, **options).path, layout, prompt, 8)
    assert tokens == prompt + greedy(from_pretrained(source), prompt, 4)


def test_rotary_frequencies_stay_out_of_a_cast():
    from transformers.models.llama.modeling_llama import LlamaConfig, LlamaRotaryEmbedding

    model = torch.nn.Sequential(torch.nn.Linear(2, 2), LlamaRotaryEmbedding(LlamaConfig()))
    exact = model[1].inv_freq.clone()
    with applied(optimum_patches.GRAPH_PATCHES, {"patches": ["float32 rotary frequencies"]}):
        model.bfloat16()
    assert model[0].weight.dtype == torch.bfloat16 and torch.equal(model[1].inv_freq, exact)


def under_nxdi_patches():
    from neuronx_distributed_inference.models import model_base
    from neuronx_distributed_inference.modules.attention import attention_base

    with applied(nxdi_patches.GRAPH_PATCHES, {"patches": ["unmasked vocabulary", "keys padded to the window"]}):
        gathered, shard = (model_base.mask_padded_logits(torch.ones(2), ranks - 1, ranks, 1) for ranks in (1, 2))
        keys, _ = attention_base.get_last_kv_window(5, None, torch.ones(1, 1, 2, 1), torch.ones(1, 1, 2, 1))
    return gathered.tolist(), shard.tolist(), keys.flatten().tolist()


def test_only_shards_are_masked_and_short_keys_are_padded(library_worker):
    assert library_worker("nxdi", False)(under_nxdi_patches) == ([1, 1], [1, float("-inf")], [1, 1, 0, 0])


def compile_as_released(folder):
    """Compile with no patch in the key, and with optimum-neuron's own choice of where to sample."""
    key_fields = optimum_compile._candidate_key_fields

    def as_released(request):
        [current, *_] = key_fields(request)
        keywords = {name: value for name, value in current["neuron_config"].items() if name != "on_device_sampling"}
        return [current | {"neuron_config": keywords}]

    with ExitStack() as stack:
        for module in ("nxdi.compile", "optimum.compile"):
            stack.enter_context(mock.patch(f"neuron_loader.backends.{module}.GRAPH_PATCHES", ()))
        stack.enter_context(mock.patch.object(optimum_compile, "_candidate_key_fields", as_released))
        return compile_here(folder).path


def load_cached(folder):
    return vars(neuron_loader.load(folder, cached_only=True).neuron_config).get("on_device_sampling")


def test_a_released_set_with_a_fault_is_not_loaded_but_compiled_again(tmp_path, library_worker):
    call, folder = library_worker("nxdi", False), prepare(tiny_llama(tmp_path / "m"), layout="nxdi", tp=3).path
    released = call(compile_as_released, folder)
    with pytest.raises(NotCompiledError, match="unmasked vocabulary"):
        call(load_cached, folder)
    assert call(compile_here, folder).path != released
    call(load_cached, folder)


def test_optimum_samples_on_the_host_unless_the_folder_was_compiled_for_the_device(tmp_path, library_worker):
    call, source = library_worker("optimum", False), tiny_llama(tmp_path / "source")
    old, new = (prepare(source, layout="optimum", out=tmp_path / name).path for name in ("old", "new"))
    call(compile_as_released, old)
    call(compile_here, new)
    assert (call(load_cached, old), call(load_cached, new)) == (True, False)


@pytest.mark.parametrize(
    ("fields", "options", "kernel"),
    [
        ({"head_dim": 256}, {"max_model_len": 4096}, False),
        ({"head_dim": 256}, {"max_model_len": 256, "target": "trn2"}, False),
        ({"head_dim": 256}, {"max_model_len": 2048}, None),
        (WINDOW, {"max_model_len": 3072}, False),
        (WINDOW, {"prompt_buckets": (600, 2048)}, False),
        (WINDOW, {"prompt_buckets": (300, 1536, 2048)}, None),
    ],
)
def test_nxdi_is_kept_from_an_attention_kernel_that_cannot_take_the_model(fields, options, kernel):
    case = case_of("nxdi", fields, options)
    assert keywords_for(case.config, {}, case.settings).get("attn_kernel_enabled") is kernel
