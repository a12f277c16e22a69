"""Measures over all pairs of samples. They take quadratic time, but hold one block of pairs at a time."""

import math

import torch
from torch import Tensor

from funcgan.errors import InputError
from funcgan.metrics._rows import BLOCK, Array, blocks, checked_pair, mean, too_few, warn

_FEW = 50


def _kernel_sum(first: Tensor, second: Tensor) -> float:
    size = first.shape[1]
    return math.fsum(
        (left @ right.T).div_(size).add_(1).pow_(3).sum()
        for left in blocks(first)
        for right in blocks(second)
    )


def _mean_kernel_within(rows: Tensor) -> float:
    count, size = rows.shape
    diagonal = math.fsum((block.square().sum(1) / size + 1).pow(3).sum() for block in blocks(rows))
    return (_kernel_sum(rows, rows) - diagonal) / (count * (count - 1))


def kernel_distance(real: Array, fake: Array) -> float:
    """KID's estimator (Bińkowski et al., 2018) for features (N, D) and (M, D). Lower is closer.

    The unbiased squared MMD under the kernel (x·y / D + 1)³, over all pairs. It can be slightly negative.

    Args:
        real: Features (N, D) of real samples.
        fake: Features (M, D) of generated samples.
    """
    real, fake = checked_pair(real, fake)
    if too_few(real, fake, "the kernel distance"):
        return math.nan
    if (count := min(len(real), len(fake))) < _FEW:
        warn(f"The kernel distance of only {count} samples is noisy. Use {_FEW} at the very least.")
    between = _kernel_sum(real, fake) / (len(real) * len(fake))
    return _mean_kernel_within(real) + _mean_kernel_within(fake) - 2 * between


def _squared_distances(left: Tensor, right: Tensor) -> Tensor:
    return torch.addmm(right.square().sum(1), left, right.T, alpha=-2).add_(
        left.square().sum(1, keepdim=True)
    )


def _share_inside(support: Tensor, queries: Tensor, neighbours: int) -> float:
    """The share of `queries` in a ball around a row of `support` that reaches that row's k-th neighbour."""
    origin = mean(support)
    inside = torch.zeros(len(queries), dtype=torch.bool)
    for centres in blocks(support, origin):
        nearest = centres.new_full((len(centres), neighbours + 1), math.inf)  # a row is its own nearest
        for others in blocks(support, origin):
            candidates = torch.cat([nearest, _squared_distances(centres, others)], dim=1)
            nearest = candidates.topk(neighbours + 1, largest=False).values
        radii = nearest[:, -1:]
        # Rounding must not push a duplicate or a tie out of its ball.
        radii = radii + 1e-12 * (radii + centres.square().sum(1, keepdim=True))
        for found, block in zip(inside.split(BLOCK), blocks(queries, origin), strict=True):
            found.logical_or_((_squared_distances(centres, block) <= radii).any(0))
    return int(inside.sum()) / len(queries)


def precision_recall(real: Array, fake: Array, *, neighbours: int = 3) -> tuple[float, float]:
    """Precision and recall (Kynkäänniemi et al., 2019) for features (N, D) and (M, D). Higher is better.

    Precision is the share of fakes on the real samples' manifold, and recall the share of real samples on
    the fakes'. A manifold is the union of balls that reach from each sample to its `neighbours`-th nearest.

    Args:
        real: Features (N, D) of real samples.
        fake: Features (M, D) of generated samples.
        neighbours: Which nearest neighbour sets the radius of a ball.
    """
    if not isinstance(neighbours, int) or neighbours < 1:
        raise InputError(f"`neighbours` must be a positive integer, not {neighbours!r}.")
    real, fake = checked_pair(real, fake)
    if too_few(real, fake, "precision and recall"):
        return math.nan, math.nan
    count = min(len(real), len(fake))
    if count < max(_FEW, neighbours + 1):
        neighbours = min(neighbours, count - 1)
        warn(
            f"Precision and recall of only {count} samples, at {neighbours} neighbours, say little. Use more."
        )
    return _share_inside(real, fake, neighbours), _share_inside(fake, real, neighbours)
