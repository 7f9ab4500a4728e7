"""The tracer, a thin layer over torch-xla."""
