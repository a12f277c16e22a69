"""Adversarial losses on raw scores (logits), where a higher score means "more real".

Each holds both players' losses, so the signs are written once. Both players minimise.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from funcgan.errors import InputError

__all__ = [
    "Loss",
    "hinge",
    "least_squares",
    "minimax",
    "non_saturating",
    "relativistic",
    "wasserstein",
]


class Loss(NamedTuple):
    """`critic(real_scores, fake_scores)` and `generator(real_scores, fake_scores)`, each a scalar.

    Unless `paired`, the generator's loss ignores `real_scores`, and recipes pass it `None`.
    """

    critic: Callable[[Tensor, Tensor], Tensor]
    generator: Callable[..., Tensor]
    paired: bool = False


def _softplus(scores: Tensor) -> Tensor:
    # F.softplus turns linear at 20, which shows in float64; at 40 the difference is below rounding.
    return F.softplus(scores, threshold=40)


def _logistic(real: Tensor, fake: Tensor) -> Tensor:
    return _softplus(-real).mean() + _softplus(fake).mean()


def _ranked(higher: Tensor, lower: Tensor) -> Tensor:
    if higher.shape != lower.shape:
        raise InputError(
            f"The relativistic loss pairs real and fake scores, but their shapes are {tuple(higher.shape)} "
            f"and {tuple(lower.shape)}. Use batches of one size."
        )
    return _softplus(lower - higher).mean()


wasserstein = Loss(
    critic=lambda real, fake: fake.mean() - real.mean(),
    generator=lambda real, fake: -fake.mean(),
)
non_saturating = Loss(critic=_logistic, generator=lambda real, fake: _softplus(-fake).mean())
minimax = Loss(critic=_logistic, generator=lambda real, fake: -_softplus(fake).mean())
hinge = Loss(
    critic=lambda real, fake: (1 - real).relu().mean() + (1 + fake).relu().mean(),
    generator=lambda real, fake: -fake.mean(),
)
least_squares = Loss(
    critic=lambda real, fake: ((real - 1).square().mean() + fake.square().mean()) / 2,
    generator=lambda real, fake: (fake - 1).square().mean() / 2,
)
relativistic = Loss(critic=_ranked, generator=lambda real, fake: _ranked(fake, real), paired=True)
