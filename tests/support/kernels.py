"""Chooses between the compiled kernels and NumPy, and shows which did the work."""

from contextlib import ExitStack, contextmanager
from unittest import mock

import pytest

from neuron_loader import native

needs_avx2 = pytest.mark.skipif(not (native.BUILT and native.kernels.HAS_AVX2), reason="needs the kernels and AVX2")


def numpy_only():
    return mock.patch.object(native, "BUILT", False)


@contextmanager
def results_of(*names):
    """For each call of these kernels, whether it did the work or left it to NumPy."""
    results = []

    def recording(kernel):
        def call(*arguments):
            results.append(done := kernel(*arguments))
            return done

        return call

    with ExitStack() as stack:
        for name in names:
            stack.enter_context(mock.patch.object(native.kernels, name, recording(getattr(native.kernels, name))))
        yield results
