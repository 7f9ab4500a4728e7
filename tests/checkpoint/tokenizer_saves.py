"""Tiny tokenizers as transformers 5 saves them, and what any version makes of them.

python tokenizer_saves.py              with transformers 5: write transformers_5/ again
python tokenizer_saves.py FOLDER...    with any version: print what it makes of each folder, as JSON
"""

import json
import sys
from pathlib import Path

SAVES = Path(__file__).with_name("transformers_5")
TEXT = "a bad cab<plain> <tool>dab <image></s>"
TEMPLATE = "{{ bos_token }}{% for m in messages %}<tool>{{ m.role }}: {{ m.content }}{{ eos_token }}\n{% endfor %}"


def observe(folder):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    encoded = dict(tokenizer(TEXT))
    seen = {**encoded, "text": tokenizer.decode(encoded["input_ids"], skip_special_tokens=True), "size": len(tokenizer)}
    seen["special"] = sorted(set(tokenizer.all_special_ids) - {tokenizer.get_vocab().get("<image>")})
    if tokenizer.chat_template:
        seen["chat"] = tokenizer.apply_chat_template([{"role": "user", "content": "a cab"}], tokenize=False)
    return seen


def record():
    import transformers
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    def vocabulary(space):
        tokens = ["<unk>", "<s>", "</s>", *"abcd<>/", space, "ab", space + "a"]
        return {"vocab": {token: i for i, token in enumerate(tokens)}, "merges": [("a", "b"), (space, "a")]}

    def plain():
        backend = Tokenizer(models.BPE(**vocabulary("Ġ"), unk_token="<unk>"))
        backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=True), decoders.ByteLevel()
        named = {"extra_special_tokens": {"image_token": "<image>"}}
        return transformers.TokenizersBackend(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", **named)

    makers = {
        "plain": plain,
        "llama": lambda: transformers.LlamaTokenizer(**vocabulary("▁"), add_bos_token=False),
        "qwen2": lambda: transformers.Qwen2Tokenizer(**vocabulary("Ġ")),
    }
    for name, make in makers.items():
        tokenizer = make()
        tokenizer.save_pretrained(SAVES / name)
        tokenizer.add_tokens(["<plain>"])
        tokenizer.add_special_tokens({"extra_special_tokens": ["<tool>"], "pad_token": "<pad>"})
        tokenizer.chat_template = {"default": TEMPLATE, "tool_use": "tools"} if name == "qwen2" else TEMPLATE
        tokenizer.save_pretrained(SAVES / f"{name}-tuned")
    seen = {folder.name: observe(folder) for folder in sorted(SAVES.glob("*/")) if folder.is_dir()}
    (SAVES / "seen.json").write_text(json.dumps({"version": transformers.__version__, "saves": seen}) + "\n")


if __name__ == "__main__":
    print(json.dumps([observe(folder) for folder in sys.argv[1:]])) if sys.argv[1:] else record()
