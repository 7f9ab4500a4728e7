"""A double of the compiler's Python package. Of its kernels, only the one that Inferentia2's graphs call works."""

import placeholders

__version__ = "2.23.6484.0"


def cumsum(tensor, output, axis):
    return output.copy_(tensor.cumsum(axis))


placeholders.serve(__name__, cumsum=cumsum)
