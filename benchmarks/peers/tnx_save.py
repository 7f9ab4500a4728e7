"""Write presharded files with transformers-neuronx's own code, as its `cpu_compile` and `save` do, less compiling.

transformers-neuronx must be importable. The tests' double stands in for the packages under it.
"""

import sys
from pathlib import Path

from tests.doubles.tnx import SITE

if __name__ == "__main__":
    sys.path.append(str(SITE))
    import transformers_neuronx as tnx

    checkpoint, out = sys.argv[1:]
    options = tnx.NeuronConfig(on_device_embedding=True)
    model = tnx.NeuronAutoModelForCausalLM.from_pretrained(
        checkpoint, tp_degree=2, amp="bf16", n_positions=128, context_length_estimate=128, neuron_config=options
    )
    model.decoder_lm_head._cpu_compile = True
    model.load_weights()
    Path(out).mkdir()
    model._save_presharded_weights(out)
