"""A start on unmodified NxD Inference, from S3 to the first token.

    python -m benchmarks.peers.nxdi_start first|new-host s3://BUCKET/PREFIX WORK_DIR

`first` downloads a checkpoint, and traces, compiles, shards and loads it. `new-host` downloads what that left in
WORK_DIR/compiled, and loads it.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import boto3


def download(url, folder):
    """As `aws s3 sync` does it: several files at once, each in parallel parts."""
    bucket, _, prefix = url.removeprefix("s3://").partition("/")
    client = boto3.client("s3")

    def fetch(key):
        (path := folder / key.removeprefix(f"{prefix}/")).parent.mkdir(parents=True, exist_ok=True)
        client.download_file(bucket, key, str(path))

    keys = [each["Key"] for each in client.list_objects_v2(Bucket=bucket, Prefix=f"{prefix}/")["Contents"]]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(fetch, keys))


def first_token(model):
    import torch

    prompt = torch.tensor([[1, 2, 3]])
    output = model(prompt, attention_mask=torch.ones_like(prompt), position_ids=torch.arange(3)[None])
    return int(output.logits[0, -1].argmax())


def main(start, url, work):
    source, compiled = Path(work, "source"), Path(work, "compiled")
    download(url, source if start == "first" else compiled)

    from neuronx_distributed_inference.models.config import NeuronConfig
    from neuronx_distributed_inference.models.llama.modeling_llama import LlamaInferenceConfig, NeuronLlamaForCausalLM
    from neuronx_distributed_inference.utils.hf_adapter import load_pretrained_config

    if start == "first":
        options = NeuronConfig(tp_degree=2, seq_len=2048, torch_dtype="bfloat16", save_sharded_checkpoint=True)
        config = LlamaInferenceConfig(options, load_config=load_pretrained_config(str(source)))
        (model := NeuronLlamaForCausalLM(str(source), config)).compile(str(compiled))
    else:
        model = NeuronLlamaForCausalLM(str(compiled))
    model.load(str(compiled))
    first_token(model)


if __name__ == "__main__":
    main(*sys.argv[1:])
