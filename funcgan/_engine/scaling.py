"""fp16's two dynamic scales for each phase, as branch-free functions of tensors."""

import torch
from torch import Tensor

from funcgan import _inner

Scales = dict[str, Tensor]

GROWTH_INTERVAL = 250  # Each doubling can cost one skipped update, so at most 0.4% are skipped.
MIN_SCALE, MAX_LOSS_SCALE = 2.0**-14, 2.0**40


def init(device: torch.device) -> Scales:
    scales = {"loss": 2.0**10, "inner": 1.0, "streak": 0, "inner_wait": 0, "skipped": 0}
    return {
        name: torch.tensor(
            value, dtype=torch.float32 if isinstance(value, float) else torch.int64, device=device
        )
        for name, value in scales.items()
    }


def adjust(scales: Scales, finite: Tensor, peak: Tensor | None) -> Scales:
    """The scales after an update. `peak` is the largest element of its scaled inner gradients, if any."""
    new = dict(scales, skipped=scales["skipped"] + ~finite)
    loss_overflowed = ~finite
    if peak is not None:
        inner_finite = peak.isfinite()
        loss_overflowed = loss_overflowed & inner_finite  # An inner overflow spoils the outer gradient too.
        # A hidden layer can overflow while the peak is still low, so growth pauses after an overflow.
        factor = _inner.rescale(peak)
        factor = torch.where(scales["inner_wait"] > 0, factor.clamp(max=1), factor.clamp(max=256))
        new["inner"] = (scales["inner"] * torch.where(inner_finite, factor, 0.25)).clamp(
            MIN_SCALE, _inner.MAX_SCALE
        )
        new["inner_wait"] = torch.where(
            inner_finite, (scales["inner_wait"] - 1).clamp_min(0), GROWTH_INTERVAL
        )
    streak = torch.where(finite, scales["streak"] + 1, 0)
    grow = streak >= GROWTH_INTERVAL
    factor = torch.where(loss_overflowed, 0.5, torch.where(grow, 2.0, 1.0)).float()
    new["loss"] = (scales["loss"] * factor).clamp(MIN_SCALE, MAX_LOSS_SCALE)
    new["streak"] = torch.where(grow, 0, streak)
    return new
