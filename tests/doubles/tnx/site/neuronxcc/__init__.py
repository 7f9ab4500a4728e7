"""A double of the compiler's Python package."""

__version__ = "2.14.227.0"
