"""A set of equally sized images."""

from typing import Any

import numpy as np

from funcgan.data._dataset import Items
from funcgan.data._labels import Labels

_CONVERTED_ELEMENTS = 1 << 21


class Images(Items):
    """Images from `load`. Item i is a float32 (channels, height, width) tensor in [-1, 1].

    A large set stays in its stored type, in memory or mapped from disk, and is converted a batch at a time.
    """

    def __init__(
        self,
        pixels: np.ndarray,
        value_range: tuple[float, float],
        labels: Labels | None,
        content: str,
    ) -> None:
        super().__init__(len(pixels), pixels.shape[1:], labels)
        self._pixels = pixels
        self._value_range = value_range
        self._content = content
        # Converting is most of what a small batch costs, so a small set is converted once.
        self._items = to_unit(pixels, value_range) if pixels.size <= _CONVERTED_ELEMENTS else None

    def describe(self) -> dict[str, Any]:
        return self._describe("images", self._content)

    @property
    def _on_disk(self) -> bool:
        return self._items is None and isinstance(self._pixels, np.memmap)

    def _gather(self, rows: np.ndarray) -> np.ndarray:
        if self._items is not None:
            return self._items.take(rows, axis=0)
        return to_unit(self._pixels[rows], self._value_range)


def to_unit(pixels: np.ndarray, value_range: tuple[float, float]) -> np.ndarray:
    """A contiguous float32 copy with `value_range` mapped onto [-1, 1]."""
    low, high = value_range
    out = np.array(pixels, np.float32, order="C")
    out -= np.float32((low + high) / 2)
    out /= np.float32((high - low) / 2)
    if pixels.dtype.kind != "u" or value_range != (0, np.iinfo(pixels.dtype).max):
        np.clip(out, -1, 1, out=out)
    return out
