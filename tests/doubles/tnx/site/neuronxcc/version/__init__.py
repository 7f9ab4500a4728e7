"""vLLM's build reads this file as text, and wants single quotes."""

__version__ = '2.14.227.0'  # fmt: skip
