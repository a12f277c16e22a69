"""Labels of any spelling, as codes 0..k-1 and class names."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from funcgan.errors import InputError

_WHOLE = re.compile(r"(-?\d+)[.,]0*")


class Labels(NamedTuple):
    codes: np.ndarray
    classes: tuple[str, ...]


def encode(labels: np.ndarray, *others: np.ndarray, names: Sequence[str] | None = None) -> Labels:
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


def _flat(labels: np.ndarray) -> np.ndarray:
    if labels.ndim == 1:
        return labels
    if labels.ndim == 2 and labels.shape[1] == 1:
        return labels[:, 0]
    if labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(axis=1) == 1).all():
        return labels.argmax(axis=1)
    raise InputError(f"Labels of shape {labels.shape} are neither one class an item nor one-hot rows.")


def _name(value: object) -> str:
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    whole = _WHOLE.fullmatch(text)
    return whole[1] if whole else text
