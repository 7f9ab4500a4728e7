"""The compiled transpose and the NumPy one write the same bytes, and no others."""

import os
import platform
import shutil
import sysconfig
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from neuron_loader.dtypes import carrier, itemsize
from neuron_loader.stream import kernels
from neuron_loader.stream.budget import Geometry
from tests.support.checkpoints import CONFIG, contents, prepare, save
from tests.support.geometry import using

needs_compiled = pytest.mark.skipif(not kernels.COMPILED, reason="the compiled transpose is not built")
LINE = 64
SIDES = st.integers(1, 200) | st.sampled_from([16, 32, 64, 128])
OFFSETS = st.just(0) | st.integers(0, LINE)


def test_the_transpose_is_compiled_wherever_it_can_be():
    """The build is optional, so a fault in it would otherwise pass unseen."""
    compiler = shutil.which(os.environ.get("CC", sysconfig.get_config_var("CC")).split()[0])
    if platform.machine() != "x86_64" or not compiler or not Path(sysconfig.get_path("include"), "Python.h").exists():
        pytest.skip("needs x86-64, a C compiler and Python's headers")
    assert kernels.COMPILED


def among_noise(shape, dtype, offset, padding, seed):
    """Random bytes, and a matrix inside them that begins `offset` bytes into a cache line."""
    stride = shape[1] * dtype.itemsize + padding
    memory = np.random.default_rng(seed).integers(0, 256, (shape[0] + 2) * stride + 4 * LINE, np.uint8)
    start = -(memory.ctypes.data + stride) % LINE + stride + offset
    return memory, lambda within: np.ndarray(shape, dtype, within, start, (stride, dtype.itemsize))


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=needs_compiled)])
@pytest.mark.parametrize("dtype", ["I8", "BF16", "F32", "I64"])
@given(height=SIDES, width=SIDES, offsets=st.tuples(OFFSETS, OFFSETS, OFFSETS, OFFSETS))
def test_a_transpose_at_any_size_and_alignment(compiled, dtype, height, width, offsets):
    dtype, bits = carrier(dtype), np.dtype(f"u{itemsize(dtype)}")
    source_memory, source_in = among_noise((height, width), bits, *offsets[:2], seed=1)
    memory, target_in = among_noise((width, height), bits, *offsets[2:], seed=2)
    expected = memory.copy()
    target_in(expected)[...] = source_in(source_memory).T

    with mock.patch.object(kernels, "COMPILED", compiled):
        kernels.Kernels().convert(source_in(source_memory).view(dtype), target_in(memory).view(dtype).T)
    assert np.array_equal(memory, expected)


@pytest.mark.parametrize("source_step", [(1, 2), (2, 1), (-1, 1), (1, -1)])
@pytest.mark.parametrize("target_step", [(1, 1), (1, 2), (2, 1), (-1, 1)])
def test_a_transpose_between_strided_views(source_step, target_step):
    def view(matrix, step):
        return matrix[:: step[0], :: step[1]][:70, :70]

    source = view(np.arange(140 * 140, dtype=np.uint16).reshape(140, 140), source_step)
    actual, expected = np.zeros((2, 140, 140), np.uint16)
    view(expected, target_step)[...] = source.T
    kernels.Kernels().convert(source, view(actual, target_step).T)
    assert np.array_equal(actual, expected)


@needs_compiled
@pytest.mark.parametrize(
    "target",
    [np.zeros((64, 64), "u2"), np.zeros((128, 64), "u1"), np.zeros((128, 128), "u2")[:, ::2], bytes(128 * 128), 0],
    ids=["small", "narrow", "strided", "read-only", "address"],
)
def test_the_compiled_kernel_refuses_a_target_that_it_would_overrun(target):
    with pytest.raises((ValueError, TypeError, BufferError)):
        kernels.transpose(np.ones((64, 128), "u2"), target)


@needs_compiled
@pytest.mark.parametrize("keywords", [{}, {"dtype": "f32"}, {"dtype": "f16", "tp": 3}, {"quantize": "s8"}])
@pytest.mark.parametrize("geometry", [None, Geometry(workers=2, band=40_000, window=30_000)])
def test_a_folder_is_the_same_with_either_transpose(keywords, geometry, tmp_path):
    source = save(tmp_path / "source", {**CONFIG, "hidden_size": 192, "intermediate_size": 330, "vocab_size": 515})
    with using(geometry), mock.patch.object(kernels, "transpose", wraps=kernels.transpose) as compiled:
        with mock.patch.object(kernels, "COMPILED", False):
            expected = contents(prepare(source, out=tmp_path / "numpy", **keywords).path)
        assert not compiled.called
        assert contents(prepare(source, out=tmp_path / "compiled", **keywords).path) == expected
        assert compiled.called
