"""The steps between products give what float64 does, with the kernels and without, at widths that fill no vector."""

import numpy as np
import pytest

from neuron_loader import native
from neuron_loader.reference import arithmetic

pytestmark = pytest.mark.parametrize("width", [1, 7, 8, 45, 256])


@pytest.fixture(params=["kernel", "numpy"])
def normal(request, monkeypatch):
    monkeypatch.setattr(native, "BUILT", native.BUILT and request.param == "kernel")
    chance = np.random.default_rng(0)
    return lambda *shape: chance.normal(0, 1, shape).astype(np.float32)


def test_softmax(normal, width):
    scores, mask = 30 * normal(3, 5, width), np.where(np.tri(5, width), np.float32(0), np.float32(-np.inf))
    scores[0, 1] = normal(width) - 1000
    scores[1, 2, 0], scores[2, 3, 0] = np.nan, np.inf
    with np.errstate(invalid="ignore"):
        powers = np.exp((scores + mask - (scores + mask).max(axis=2, keepdims=True)).astype(np.float64))
        found = arithmetic.softmax(scores, mask)
    np.testing.assert_allclose(found, powers / powers.sum(axis=2, keepdims=True), rtol=5e-7, atol=1e-25)


def test_rms_norm(normal, width):
    x, weight = normal(3, 4, width + 1)[..., 1:], normal(width)
    x[0, 0], x[1, 1, 0] = 0, np.nan
    expected = x / np.sqrt(np.square(x, dtype=np.float64).mean(axis=2, keepdims=True) + 1e-2) * weight
    np.testing.assert_allclose(arithmetic.rms_norm(x, weight, 1e-2), expected, rtol=1e-6)


@pytest.mark.parametrize("in_pairs", [False, True])
def test_rotate(normal, width, in_pairs):
    reals, imaginaries = slice(width), slice(width, 2 * width)
    if in_pairs:
        reals, imaginaries = slice(0, 2 * width, 2), slice(1, 2 * width, 2)
    for x in (normal(5, 3, 2 * width), normal(5, 3, 2 * width + 3), normal(3, 5, 2 * width).swapaxes(0, 1)):
        angles, expected = normal(5, width), x.copy()
        turned = (x[..., reals] + 1j * x[..., imaginaries]) * np.exp(1j * angles[:, None])
        expected[..., reals], expected[..., imaginaries] = turned.real, turned.imag
        arithmetic.rotate(x, np.cos(angles), np.sin(angles), in_pairs)
        np.testing.assert_allclose(x, expected, atol=1e-6)


def test_gated_silu(normal, width):
    gates, ups = np.hsplit(normal(7, 2 * width), 2)
    gates *= np.float32([0, 1, 5, 30, 150, np.nan, 1e-9])[:, None]
    expected = gates / (1 + np.exp(-gates.astype(np.float64))) * ups
    arithmetic.activate(gates, arithmetic.silu, ups)
    np.testing.assert_allclose(gates, expected, rtol=5e-7, atol=1e-23)
