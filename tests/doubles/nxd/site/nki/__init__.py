"""A double of the kernel language."""

import placeholders

__version__ = "0.2.0"
__getattr__ = placeholders.placeholder

placeholders.serve(__name__)
