"""What images and tables have in common, and their labels."""

import hashlib
import operator
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from funcgan._base.files import JsonObject
from funcgan.data._options import Options
from funcgan.errors import InputError

_WHOLE = re.compile(r"(-?\d+)[.,]0*")


class Labels(NamedTuple):
    codes: np.ndarray
    classes: tuple[str, ...]


def encode_labels(labels: np.ndarray, *others: np.ndarray, names: Sequence[str] | None = None) -> Labels:
    """Number the classes in sorted order. `others` are the other splits' labels, so that all splits agree.

    `names[i]` is the name of the integer label i.
    """
    labels = _flat(labels)
    distinct, codes = np.unique(labels, return_inverse=True)
    found = [_name(value) for value in distinct.tolist()]
    every = {*found, *(_name(value) for other in others for value in np.unique(_flat(other)).tolist())}
    if names is not None and every <= {str(i) for i in range(len(names))}:
        return Labels(np.array([int(name) for name in found], np.int64)[codes], tuple(map(_name, names)))
    try:
        classes = sorted(every, key=lambda name: (float(name), name))
    except ValueError:
        classes = sorted(every)
    code_of = {name: code for code, name in enumerate(classes)}
    return Labels(np.array([code_of[name] for name in found], np.int64)[codes], tuple(classes))


def class_of_each(labels: np.ndarray) -> np.ndarray | None:
    """A vector from a vector, a column or one-hot rows. None from anything else."""
    if labels.ndim == 1:
        return labels
    if labels.ndim == 2 and labels.shape[1] == 1:
        return labels[:, 0]
    if labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all():
        return labels.argmax(axis=1)
    return None


def _flat(labels: np.ndarray) -> np.ndarray:
    if (flat := class_of_each(labels)) is None:
        raise InputError(f"Labels of shape {labels.shape} are neither one class an item nor one-hot rows.")
    return flat


def _name(value: object) -> str:
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    whole = _WHOLE.fullmatch(text)
    return whole[1] if whole else text


Indices = Sequence[int] | np.ndarray | Tensor

_CHUNK_ELEMENTS = 1 << 21


class Items(Dataset[Tensor], ABC):
    """Equally shaped float32 items, with optional labels kept beside them."""

    mapped = False  # Whether gathering reads from the disk.
    loaded_from: tuple[Any, str | None, Options] | None = None  # The source, split and options of `load`.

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
        shape = vars(self)["shape"]  # `Records` would take a read of `self.shape` for a use of its encoding.
        return f"{type(self).__name__}(count={len(self)}, shape={shape}, classes={len(self.classes)})"

    def batch(self, indices: Indices) -> Tensor:
        """The items at `indices`, as a new float32 tensor of shape (len(indices), *shape).

        Args:
            indices: Integer positions, as a sequence, an array or a tensor.
        """
        rows = indices.cpu().numpy() if isinstance(indices, Tensor) else np.asarray(indices)
        if rows.size and rows.dtype.kind not in "iu":
            raise InputError(f"Indices must be integers, not {rows.dtype}. For a mask, pass its nonzero().")
        return torch.from_numpy(self._gather(rows.astype(np.int64, copy=False)))

    @abstractmethod
    def describe(self) -> JsonObject:
        """A small JSON-able record of the content. It holds no path and no time."""

    @abstractmethod
    def _gather(self, rows: np.ndarray) -> np.ndarray: ...

    def _describe(self, kind: str, content: str) -> JsonObject:
        codes = b"" if self.labels is None else self.labels.numpy().astype("<i8").tobytes()
        return {
            "kind": kind,
            "shape": list(vars(self)["shape"]),
            "count": len(self),
            "classes": list(self.classes),
            "fingerprint": hashlib.sha256(content.encode() + codes).hexdigest()[:32],
        }


def chunks(array: np.ndarray, item_elements: int = 1) -> Iterator[np.ndarray]:
    """Slices along the first axis, small enough to convert without holding a mapped array in memory."""
    rows = max(1, _CHUNK_ELEMENTS // max(item_elements, array[:1].size))
    return (array[start : start + rows] for start in range(0, len(array), rows))


def as_numpy(tensor: Tensor) -> np.ndarray:
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)


def digest(array: np.ndarray) -> str:
    """A hash of the values, their type and the shape, whatever the strides and byte order."""
    dtype = array.dtype.newbyteorder("<")
    sha = hashlib.sha256(f"{dtype.str}{array.shape}".encode())
    for chunk in chunks(array):
        sha.update(np.ascontiguousarray(chunk, dtype).data)
    return sha.hexdigest()
