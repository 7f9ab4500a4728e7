"""Element types, under their safetensors names."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

FLOATS = ("BF16", "F16", "F32")
"""The types that weights are converted from and to."""

TYPES = {
    "BF16": ("bfloat16", 2),
    "F8_E4M3": ("float8_e4m3fn", 1),
    "F8_E5M2": ("float8_e5m2", 1),
    "BOOL": ("bool", 1),
    **{f"F{bits}": (f"float{bits}", bits // 8) for bits in (16, 32, 64)},
    **{f"I{bits}": (f"int{bits}", bits // 8) for bits in (8, 16, 32, 64)},
    **{f"U{bits}": (f"uint{bits}", bits // 8) for bits in (8, 16, 32, 64)},
}
"""NumPy's name for each, and its size."""


class _NumpyTypes(dict[str, np.dtype[Any]]):
    """Filled on demand: importing ml_dtypes can take longer than the rest of a cache hit or a plan."""

    def __missing__(self, name: str) -> np.dtype[Any]:
        import ml_dtypes  # noqa: F401  (teaches NumPy the names of bf16 and fp8)

        return self.setdefault(name, np.dtype(TYPES[name][0]))


NUMPY = _NumpyTypes()


def itemsize(dtype: str) -> int:
    return TYPES[dtype][1]
