"""Adversarial losses on raw scores (logits), where a higher score means "more real".

Each holds both players' losses, so the signs are written once. Both players minimise.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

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


class _Sides(NamedTuple):
    critic: Callable[[Tensor, Tensor], Tensor]
    generator: Callable[..., Tensor]
    paired: bool = False


class Loss(_Sides):
    """Both players' losses, and what a recipe needs to know about them.

    Args:
        critic: `critic(real_scores, fake_scores)`, a scalar.
        generator: `generator(real_scores, fake_scores)`, a scalar.
        paired: Whether the generator's loss uses `real_scores`. If not, recipes pass it `None`.
        name: What a run folder records it as.
        zero_sum: The generator's loss is minus the critic's, but for a term that it cannot move.
        centred: A score of zero is the border between real and fake.
        takes_logits: Scores must be unbounded, so a critic that ends in a sigmoid draws a warning.
        estimates_distance: Minus the critic's loss is the Wasserstein distance, for a 1-Lipschitz critic.
    """

    name = ""
    zero_sum = centred = takes_logits = estimates_distance = False

    def __new__(
        cls,
        critic: Callable[[Tensor, Tensor], Tensor],
        generator: Callable[..., Tensor],
        paired: bool = False,
        *,
        name: str = "",
        zero_sum: bool = False,
        centred: bool = False,
        takes_logits: bool = False,
        estimates_distance: bool = False,
    ) -> Self:
        loss = super().__new__(cls, critic, generator, paired)
        loss.name, loss.zero_sum, loss.centred = name, zero_sum, centred
        loss.takes_logits, loss.estimates_distance = takes_logits, estimates_distance
        return loss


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


def _ranked_fake(real: Tensor, fake: Tensor) -> Tensor:
    return _ranked(fake, real)


def _gap(real: Tensor, fake: Tensor) -> Tensor:
    return fake.mean() - real.mean()


def _margins(real: Tensor, fake: Tensor) -> Tensor:
    return (1 - real).relu().mean() + (1 + fake).relu().mean()


def _squares(real: Tensor, fake: Tensor) -> Tensor:
    return ((real - 1).square().mean() + fake.square().mean()) / 2


def _score_high(real: Tensor | None, fake: Tensor) -> Tensor:
    return -fake.mean()


def _score_one(real: Tensor | None, fake: Tensor) -> Tensor:
    return (fake - 1).square().mean() / 2


def _seem_real(real: Tensor | None, fake: Tensor) -> Tensor:
    return _softplus(-fake).mean()


def _not_seem_fake(real: Tensor | None, fake: Tensor) -> Tensor:
    return -_softplus(fake).mean()


wasserstein = Loss(
    _gap, _score_high, name="wasserstein", zero_sum=True, takes_logits=True, estimates_distance=True
)
non_saturating = Loss(_logistic, _seem_real, name="non_saturating", centred=True, takes_logits=True)
minimax = Loss(_logistic, _not_seem_fake, name="minimax", zero_sum=True, centred=True, takes_logits=True)
hinge = Loss(_margins, _score_high, name="hinge", centred=True, takes_logits=True)
least_squares = Loss(_squares, _score_one, name="least_squares")
relativistic = Loss(_ranked, _ranked_fake, paired=True, name="relativistic", takes_logits=True)
