def transpose(
    source: int, source_stride: int, target: int, target_stride: int, height: int, width: int, itemsize: int, /
) -> None:
    """`height` rows of `width` elements at the address `source` become `width` rows at `target`. Nothing is checked."""
