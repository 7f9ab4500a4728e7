"""Changes to NeuronX Distributed's `ModelBuilder`, for any model library that traces and compiles through it."""
