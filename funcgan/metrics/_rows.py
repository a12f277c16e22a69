"""Feature matrices: checked once, then read in float64 blocks, so that no full-size copy is made."""

import inspect
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from funcgan.errors import FuncganWarning, InputError

Array = Tensor | np.ndarray

BLOCK = 1024


def warn(message: str) -> None:
    """Warn at the caller's line, however deep in this package the cause was found."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and Path(frame.f_code.co_filename).parent == Path(__file__).parent:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, FuncganWarning, stacklevel=level)


def as_tensor(values: object, name: str) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach()
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "biuf":
        raise InputError(f"Expected a tensor or a numeric array as {name}, not this {type(values).__name__}.")
    # torch takes neither negative strides nor read-only memory.
    return torch.from_numpy(np.require(values, requirements=["C", "W"]))


def checked_rows(values: Array, name: str) -> Tensor:
    rows = as_tensor(values, name)
    if rows.ndim != 2 or rows.numel() == 0:
        raise InputError(
            f"The {name} must be a non-empty matrix (N, D), not of shape {tuple(rows.shape)}. "
            "To measure images, use funcgan.metrics.compare."
        )
    return rows.cpu()


def checked_pair(real: Array, fake: Array) -> tuple[Tensor, Tensor]:
    pair = checked_rows(real, "real features"), checked_rows(fake, "fake features")
    if pair[0].shape[1] != pair[1].shape[1]:
        raise InputError(
            f"There are {pair[0].shape[1]} real features a sample but {pair[1].shape[1]} fake ones. "
            "Compute both with the same feature network."
        )
    for name, rows in zip(("real", "fake"), pair, strict=True):
        bad = sum(int((~block.isfinite().all(1)).sum()) for block in rows.split(BLOCK))
        if bad:
            advice = (
                "Check whether training diverged." if name == "fake" else "Remove or fill in those samples."
            )
            raise InputError(
                f"{bad} of the {len(rows)} {name} samples have NaN or infinite features. {advice}"
            )
    return pair


def too_few(real: Tensor, fake: Tensor, measure: str) -> bool:
    few = min(len(real), len(fake)) < 2
    if few:
        warn(f"A single sample leaves {measure} undefined. Pass more real and fake samples.")
    return few


def blocks(rows: Tensor, origin: Tensor | float = 0.0) -> Iterator[Tensor]:
    for block in rows.split(BLOCK):
        yield block.double() - origin


def mean(rows: Tensor) -> Tensor:
    return torch.stack([block.sum(0) for block in blocks(rows)]).sum(0) / len(rows)
