"""The half of cutting a model that knows no library: matrices, modules, heads and the Plan."""
