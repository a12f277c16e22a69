"""Notices two sets of samples that are in different units."""

import math
from typing import NamedTuple

from torch import Tensor

from funcgan.metrics._rows import warn

_UNIT = 1.5  # A generator without a final tanh overshoots [-1, 1] a little.


class Span(NamedTuple):
    low: float = math.inf
    high: float = -math.inf
    beyond: int = 0  # How many values lie well outside [-1, 1].
    size: int = 0

    def including(self, batch: Tensor) -> "Span":
        values = batch.float()
        low, high = map(float, values.aminmax())
        beyond = self.beyond + int((values.abs() > _UNIT).sum())
        return Span(min(self.low, low), max(self.high, high), beyond, self.size + values.numel())

    @property
    def reach(self) -> float:
        return max(-self.low, self.high)


def check_ranges(real: Span, fake: Span, *, images: bool, needs_unit: bool) -> None:
    """`needs_unit` says that the features take only [-1, 1]. Others take any range that the sets share."""
    if not math.isfinite(real.reach + fake.reach):  # That is an error, once the features are checked.
        return
    unfit = needs_unit and (real.beyond > 0 or fake.beyond > fake.size / 100)
    if unfit or _differ(real, fake, images) or _differ(fake, real, images):
        warn(
            f"The real values run from {real.low:.3g} to {real.high:.3g} and the fake ones from "
            f"{fake.low:.3g} to {fake.high:.3g}, so the figures may measure their units more than their "
            "content. Scale both sets alike, and images to [-1, 1]."
        )


def _differ(scaled: Span, other: Span, images: bool) -> bool:
    """Whether `scaled` fills 0..1 or -1..1, and `other` is plainly on another scale."""
    if not 0.5 < scaled.reach <= _UNIT:
        return False
    if other.reach > 20 or other.beyond > other.size / 2:
        return True
    return images and scaled.low > -0.25 and other.low < -0.75
