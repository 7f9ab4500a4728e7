from optimum.neuron import NeuronModelForCausalLM


def get_neuron_model_class(model_type, task, mode):
    assert model_type == "llama", "the double has no other family"
    return NeuronModelForCausalLM
