"""The model that real vLLM is tested with. Run this module to download it, since the tests have no network."""

from huggingface_hub import snapshot_download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def download():
    return snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"], ignore_patterns="*/*")


if __name__ == "__main__":
    download()
