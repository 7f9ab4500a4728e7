"""Kernels are not traced: a call to one carries only its name into the graph."""

trace = decltensor = program_id = affine_range = None


class FrameworkKernel:
    def __init__(self, func_name, **_):
        self.name = func_name

    def dump_config(self, *_):
        return self.name, [], []
