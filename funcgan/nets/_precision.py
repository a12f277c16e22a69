"""What a layer needs to know about autocast."""

from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor


def _autocasts(tensor: Tensor) -> bool:
    device = tensor.device.type
    return (
        tensor.dtype != torch.float64
        and torch.amp.is_autocast_available(device)
        and torch.is_autocast_enabled(device)
    )


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which a convolution of `tensor` would run."""
    return torch.get_autocast_dtype(tensor.device.type) if _autocasts(tensor) else tensor.dtype


def without_autocast(tensor: Tensor) -> AbstractContextManager[object]:
    return torch.autocast(tensor.device.type, enabled=False) if _autocasts(tensor) else nullcontext()


def widened(tensor: Tensor) -> Tensor:
    """In float32, unless it is float64."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))
