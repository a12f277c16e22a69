"""What images and tables have in common."""

import hashlib
import operator
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from funcgan.data._labels import Labels
from funcgan.errors import InputError

Indices = Sequence[int] | np.ndarray | Tensor

_CHUNK_ELEMENTS = 1 << 21


class Items(Dataset[Tensor], ABC):
    """Equally shaped float32 items, with optional labels kept beside them."""

    def __init__(self, count: int, shape: tuple[int, ...], labels: Labels | None) -> None:
        if labels is not None and len(labels.codes) != count:
            raise InputError(f"There are {count} items but {len(labels.codes)} labels; give one an item.")
        self._count = count
        self.shape = shape
        self.labels = None if labels is None else torch.from_numpy(labels.codes)
        self.classes = () if labels is None else labels.classes

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Tensor:
        return self.batch([operator.index(index)])[0]

    def __repr__(self) -> str:
        return f"{type(self).__name__}(count={len(self)}, shape={self.shape}, classes={len(self.classes)})"

    def batch(self, indices: Indices) -> Tensor:
        """The items at `indices`, as a new float32 tensor of shape (len(indices), *shape)."""
        rows = indices.cpu().numpy() if isinstance(indices, Tensor) else np.asarray(indices)
        if rows.size and rows.dtype.kind not in "iu":
            raise InputError(f"Indices must be integers, not {rows.dtype}. For a mask, pass its nonzero().")
        return torch.from_numpy(self._gather(rows.astype(np.int64, copy=False)))

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """A small JSON-able record of the content. It holds no path and no time."""

    @abstractmethod
    def _gather(self, rows: np.ndarray) -> np.ndarray: ...

    @property
    def _on_disk(self) -> bool:
        return False

    def _describe(self, kind: str, content: str) -> dict[str, Any]:
        codes = b"" if self.labels is None else self.labels.numpy().astype("<i8").tobytes()
        return {
            "kind": kind,
            "shape": list(self.shape),
            "count": len(self),
            "classes": list(self.classes),
            "fingerprint": hashlib.sha256(content.encode() + codes).hexdigest()[:32],
        }


def chunks(array: np.ndarray, item_elements: int = 1) -> Iterator[np.ndarray]:
    """Slices along the first axis, small enough to convert without holding a mapped array in memory."""
    rows = max(1, _CHUNK_ELEMENTS // max(item_elements, array[:1].size))
    return (array[start : start + rows] for start in range(0, len(array), rows))


def digest(array: np.ndarray) -> str:
    """A hash of the values, their type and the shape, whatever the strides and byte order."""
    dtype = array.dtype.newbyteorder("<")
    sha = hashlib.sha256(f"{dtype.str}{array.shape}".encode())
    for chunk in chunks(array):
        sha.update(np.ascontiguousarray(chunk, dtype).data)
    return sha.hexdigest()
