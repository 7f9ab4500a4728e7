from neuron_loader.dtypes import Array

def transpose(source: Array, target: Array, /) -> None:
    """The rows of `source` become the columns of `target`."""
