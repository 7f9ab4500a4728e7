"""Checkpoints that are more than a text generator, or are none."""

import numpy as np
import pytest

import neuron_loader
from neuron_loader import InputError, UnsupportedError
from neuron_loader.checkpoint.opening import open_as_stored, open_checkpoint
from tests.support.checkpoints import CONFIG, contents, prepare, save, weights

VISION = {
    "vision_tower.patch_conv.weight": np.ones((4, 3), "f4"),
    "multi_modal_projector.norm.weight": np.ones(4, "f4"),
}
SPELLINGS = {
    "as published": lambda name: f"language_model.{name}",
    "as held in memory": lambda name: name.replace("model.", "model.language_model.", 1),
}


def multimodal(folder, spell=SPELLINGS["as published"], more=VISION, **keywords):
    inner = {field: value for field, value in CONFIG.items() if field not in ("architectures", "torch_dtype")}
    config = {"model_type": "llava", "text_config": inner, "torch_dtype": "bfloat16", "tie_word_embeddings": True}
    return save(folder, config, more | {spell(name): array for name, array in weights().items()}, **keywords)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_the_text_model_is_taken_with_a_warning(spelling, tmp_path, caplog):
    folder = prepare(multimodal(tmp_path / "both", SPELLINGS[spelling], shards=2)).path
    assert "images are not served" in caplog.text
    assert contents(folder) == contents(prepare(save(tmp_path / "text")).path)
    assert VISION.keys() <= dict(neuron_loader.iter_tensors(tmp_path / "both")).keys()


def test_a_tensor_that_is_for_neither_is_not_lost_with_the_images(tmp_path):
    with pytest.raises(InputError, match="router_head"):
        prepare(multimodal(tmp_path, more={"router_head.weight": np.ones(1, "f4")}))


@pytest.mark.slow
def test_transformers_own_mistral_3_has_the_logits_of_the_text_model_that_we_take(tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    inner = {**CONFIG, "model_type": "mistral", "sliding_window": None, "architectures": None}
    vision = {"model_type": "pixtral", "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.Mistral3Config(vision_config=vision | {"num_hidden_layers": 1}, text_config=inner)
    whole = transformers.Mistral3ForConditionalGeneration(config).float().eval()
    whole.save_pretrained(tmp_path)

    checkpoint, stored = open_checkpoint(tmp_path), dict(neuron_loader.iter_tensors(tmp_path, framework="torch"))
    by_offset = {tensor.offset: stored[name] for name, tensor in open_as_stored(tmp_path).tensors.items()}
    text = transformers.MistralForCausalLM(transformers.MistralConfig(**checkpoint.config)).eval()
    text.load_state_dict({name: by_offset[tensor.offset] for name, tensor in checkpoint.tensors.items()})
    ids = torch.tensor([[1, 5, 20, 33]])
    assert torch.equal(text(ids).logits, whole(ids).logits)


@pytest.mark.parametrize(
    ("architecture", "file", "said"),
    [
        ("LlamaForCausalLM", "modules.json", "is an embedding model"),
        ("LlamaModel", "README.md", "with no head"),
        ("LlamaForSequenceClassification", "README.md", "saved as LlamaForSequenceClassification"),
    ],
)
def test_a_model_for_another_task_is_refused(architecture, file, said, tmp_path):
    (save(tmp_path, architectures=[architecture]) / file).write_text("[]")
    with pytest.raises(InputError, match=f"(?s){said}.*--runner pooling.*neuron-prep {tmp_path}") as caught:
        prepare(tmp_path)
    assert not isinstance(caught.value, UnsupportedError), "vLLM's own loader must not be given it"
    assert dict(neuron_loader.iter_tensors(tmp_path))


def test_a_class_that_is_named_for_its_head_is_a_text_generator(tmp_path):
    assert prepare(save(tmp_path, architectures=["GPT2LMHeadModel"])).nbytes
