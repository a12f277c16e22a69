"""Schedules: functions from a tensor count to a tensor value. Any such function will do.

An optimiser counts its own updates from 0; a game's variable counts the game's steps.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from funcgan import _checks

__all__ = ["Schedule", "cosine", "exponential", "linear", "sigmoid_ramp", "warmup"]

Schedule = Callable[[Tensor], Tensor]
Hyper = float | Tensor | Schedule


def _over(steps: int, curve: Callable[[Tensor], Tensor]) -> Schedule:
    _checks.whole("steps", steps)
    return lambda count: curve((count.double() / steps).clamp(max=1))


def linear(start: float, end: float, steps: int) -> Schedule:
    """A straight line from `start` to `end`, which it then keeps."""
    return _over(steps, lambda progress: start + (end - start) * progress)


def cosine(start: float, end: float, steps: int) -> Schedule:
    """Half a cosine from `start` to `end`, which it then keeps."""
    return _over(steps, lambda progress: end + (start - end) * (1 + torch.cos(math.pi * progress)) / 2)


def exponential(start: float, half_life: float) -> Schedule:
    """Halves every `half_life` counts."""
    _checks.within("half_life", half_life, low=1e-9)
    return lambda count: start * torch.exp2(-count.double() / half_life)


def sigmoid_ramp(end: float, steps: int) -> Schedule:
    """DANN's ramp from 0: `end * (2 / (1 + exp(-10 p)) - 1)`, where p goes from 0 to 1 over `steps`."""
    return _over(steps, lambda progress: end * torch.tanh(5 * progress))


def warmup(value: float | Schedule, steps: int) -> Schedule:
    """`value`, multiplied by `(count + 1) / steps` until that reaches 1."""
    ramp = linear(0.0, 1.0, steps)
    return lambda count: ramp(count + 1) * (value(count) if callable(value) else value)
