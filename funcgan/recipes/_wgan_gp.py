"""WGAN-GP (Gulrajani et al., 2017)."""

from typing import Unpack

from torch import nn

from funcgan import Game, losses, optim
from funcgan.recipes._gan import gan
from funcgan.recipes._options import GeneratorOptions, Penalty
from funcgan.schedules import Hyper

ADAM = optim.adam(1e-4, (0.5, 0.9))


def wgan_gp(
    generator: nn.Module,
    critic: nn.Module,
    latent_shape: tuple[int, ...],
    *,
    n_critic: int = 5,
    penalty_weight: Hyper = 10.0,
    one_sided: bool = False,
    generator_optimizer: optim.Optimizer = ADAM,
    critic_optimizer: optim.Optimizer = ADAM,
    per_sample: bool = False,
    classes: int = 0,
    **options: Unpack[GeneratorOptions],
) -> Game:
    """A step updates the critic, and every `n_critic`-th then updates the generator."""
    return gan(
        generator,
        critic,
        latent_shape,
        loss=losses.wasserstein,
        penalties=[Penalty("one_sided" if one_sided else "two_sided", penalty_weight)],
        n_critic=n_critic,
        generator_optimizer=generator_optimizer,
        critic_optimizer=critic_optimizer,
        per_sample=per_sample,
        classes=classes,
        **options,
    )
