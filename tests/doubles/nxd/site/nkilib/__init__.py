"""A double of the kernel library. Only the kernel that Inferentia2's graphs call works."""

import placeholders

placeholders.serve(__name__, cumsum=lambda tensor, axis: tensor.cumsum(axis))
