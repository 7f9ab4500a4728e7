"""The one part of the build that pyproject.toml cannot yet hold: the compiled transpose."""

from setuptools import Extension, setup

transpose = Extension(
    "neuron_loader.stream._transpose",
    ["neuron_loader/stream/_transpose.c"],
    py_limited_api=True,
    optional=True,  # with no C compiler the install still succeeds, and NumPy does the work
)
setup(ext_modules=[transpose], options={"bdist_wheel": {"py_limited_api": "cp310"}})
