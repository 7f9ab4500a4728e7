"""On-device sampling calls this; `torch_neuronx.execute` has its meaning."""


def cumsum(): ...
