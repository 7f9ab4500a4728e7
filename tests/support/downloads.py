"""Puts the real models that tests use into the hub's cache, for runs that then have no network."""

from huggingface_hub import snapshot_download

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"


def download(name):
    return snapshot_download(name, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns=["*/*"])


if __name__ == "__main__":
    download(SMOLLM)
    download(GPT2)
