"""Has the real optimum-neuron find an inf2.24xlarge, in every process that starts with this folder on its path."""

import wrapt


@wrapt.when_imported("optimum.neuron.utils.system")
def pretend(system):
    system.get_neuron_major = lambda: 242
    system.get_instance_name = lambda: "inf2.24xlarge"
    system.get_neuron_devices_count = lambda: 6


@wrapt.when_imported("optimum.neuron.utils.neuron_device_memory")
def report_nothing(memory):
    memory.get_neuron_device_memory = lambda: memory.NeuronDeviceMemory({})
