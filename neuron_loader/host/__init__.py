"""Knows the machine: its memory, its instance type, its packages, and what is wrong with them."""
