"""PEFT's way to a merged checkpoint, which a Neuron library has then still to shard.

python -m benchmarks.peers.peft_merge ADAPTER OUT
"""

import sys

from peft import PeftConfig, PeftModel
from transformers import AutoModelForCausalLM

adapter, out = sys.argv[1:]
base = AutoModelForCausalLM.from_pretrained(PeftConfig.from_pretrained(adapter).base_model_name_or_path, dtype="auto")
PeftModel.from_pretrained(base, adapter).merge_and_unload().save_pretrained(out)
