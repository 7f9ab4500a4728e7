"""The one part of the build that pyproject.toml cannot yet hold: the compiled kernels."""

import sys
from glob import glob

from setuptools import Extension, setup

# Buffers joined the stable ABI in 3.11, so one wheel serves every Python from there on, and 3.10 has its own.
stable = sys.version_info >= (3, 11)

kernels = Extension(
    "neuron_loader.native._kernels",
    ["neuron_loader/native/_kernels.c"],
    depends=sorted(glob("neuron_loader/native/*.h")),
    extra_compile_args=["-O3", "-ffp-contract=off"],  # a fused multiply-add would round otherwise than NumPy does
    define_macros=[("Py_LIMITED_API", "0x030B0000")] if stable else [],
    py_limited_api=stable,
    optional=True,  # with no C compiler the install still succeeds, and NumPy does the work
)
setup(ext_modules=[kernels], options={"bdist_wheel": {"py_limited_api": "cp311"}} if stable else {})
