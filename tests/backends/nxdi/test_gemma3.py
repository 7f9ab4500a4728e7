"""Gemma 3's text model: its configs, what is refused, and the folders that release 0.2 made of it."""

import json
from pathlib import Path

import numpy as np
import pytest

from neuron_loader import InputError, UnsupportedError, plan, verify
from neuron_loader.backends import open_model
from neuron_loader.backends.nxdi.application import keywords_for
from neuron_loader.backends.nxdi.earlier import gemma_3_key_fields
from neuron_loader.checkpoint import open_checkpoint
from neuron_loader.options.resolve import settings_for
from neuron_loader.reference.checkpoint import assemble
from neuron_loader.store.formats.manifest import open_folder
from tests.families import shelf
from tests.support import cases, checkpoints
from tests.vllm.fakes import with_config

TOKENS = [5, 30, 3, 3, 21, 0, 17, 26, 29, 8, 12, 11]
RELEASED = Path(__file__).parents[2] / "formats/gemma-3"


def prepare(source, **options):
    return checkpoints.prepare(source, **{"layout": None, **options})


@pytest.fixture
def source(tmp_path):
    return cases.source_of("nxdi-options/gemma3-text-tp2-0.8", tmp_path / "source")


def test_every_release_of_the_library_takes_one_folder_past_the_window(source):
    prepared = prepare(source, max_model_len=4096)
    settings = prepared.settings
    assert (settings.layout, settings.for_library, settings.neuron_config) == (
        "nxdi",
        None,
        {},
    )
    assert prepare(source, for_library="0.9").path == prepared.path


def test_a_deep_model_whose_config_lists_its_layer_types_is_planned(tmp_path):
    config = json.loads((shelf.build("google/gemma-3-1b-it", tmp_path) / "config.json").read_text())
    kinds = ["sliding_attention", "full_attention"] * (config["num_hidden_layers"] // 2)
    assert plan(with_config(tmp_path, layer_types=kinds), instance="inf2").fits


@pytest.mark.parametrize("release", ["0.8", "0.9"])
def test_a_released_folder_opens_and_means_the_same_at_any_length(release):
    folder, whole = open_folder(RELEASED / release), assemble(open_checkpoint(RELEASED / "source"))
    assert verify(folder.path).ok
    assert settings_for(folder, {"max_model_len": 100}).max_model_len == 100
    ours, expected = (model.feed(TOKENS, model.new_cache()) for model in (open_model(folder.path), whole))
    np.testing.assert_allclose(ours, expected, atol=1e-4)


@pytest.mark.parametrize("release", ["0.8", "0.9"])
def test_the_graphs_of_a_released_folder_are_looked_up_under_the_keywords_that_they_had(release):
    folder = open_folder(RELEASED / release)
    keywords = keywords_for(folder.config, folder.manifest.storage, settings_for(folder, {}))
    earlier = gemma_3_key_fields({"model": folder.config, "neuron_config": keywords})
    assert earlier["neuron_config"] == json.loads((RELEASED / "keywords.json").read_text())


def test_a_config_from_transformers_5_means_the_same(source):
    expected = json.loads((prepare(with_config(source, rope_local_base_freq=500.0)).path / "config.json").read_text())
    config = json.loads((source / "config.json").read_text())
    config["rope_parameters"] = {
        "full_attention": config.pop("rope_scaling") | {"rope_theta": config.pop("rope_theta")},
        "sliding_attention": {"rope_type": "default", "rope_theta": config.pop("rope_local_base_freq")},
    }
    (source / "config.json").write_text(json.dumps(config))
    assert json.loads((prepare(source).path / "config.json").read_text()) == expected


@pytest.mark.parametrize(
    ("fields", "options", "named"),
    [
        ({"final_logit_softcapping": 30.0}, {}, "final_logit_softcapping"),
        ({"use_bidirectional_attention": True}, {}, "use_bidirectional_attention"),
        ({"hidden_activation": "gelu"}, {}, "hidden_activation"),
        ({"rope_scaling": {"rope_type": "other", "factor": 2.0}}, {}, "rope_scaling"),
        ({}, {"neuron_config": {"k_cache_transposed": True}}, "k_cache_transposed"),
        ({}, {"neuron_config": {"mlp_kernel_enabled": True}}, "does not take mlp_kernel_enabled"),
        ({}, {"layout": "tnx"}, "not gemma3_text"),
    ],
)
def test_refusals(source, fields, options, named):
    with pytest.raises(UnsupportedError, match=named):
        prepare(with_config(source, **fields), **options)


@pytest.mark.parametrize("fields", [{"sliding_window": None}, {"layer_types": ["full_attention"]}])
def test_a_broken_config_is_named(source, fields):
    with pytest.raises(InputError, match=next(iter(fields))):
        prepare(with_config(source, **fields))
