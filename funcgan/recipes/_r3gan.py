"""R3GAN's objective (Huang et al., 2024)."""

from typing import Unpack

from torch import nn

from funcgan import Game, _checks, losses, optim
from funcgan.recipes._gan import gan
from funcgan.recipes._options import GeneratorOptions, Penalty
from funcgan.schedules import Hyper

_ADAM = optim.adam(2e-4, (0.0, 0.99))


def r3gan(
    generator: nn.Module,
    critic: nn.Module,
    latent_shape: tuple[int, ...],
    *,
    gamma: Hyper = 1.0,
    generator_optimizer: optim.Optimizer = _ADAM,
    critic_optimizer: optim.Optimizer = _ADAM,
    per_sample: bool = False,
    classes: int = 0,
    **options: Unpack[GeneratorOptions],
) -> Game:
    """The relativistic loss plus `gamma / 2 * (R1 + R2)`, on every step.

    The paper puts `gamma`, the rate and beta2 on schedules; each of them accepts one.
    """
    _checks.within("gamma", gamma)
    weight = (lambda step: gamma(step) / 2) if callable(gamma) else gamma / 2
    return gan(
        generator,
        critic,
        latent_shape,
        loss=losses.relativistic,
        penalties=[Penalty("r1", weight), Penalty("r2", weight)],
        generator_optimizer=generator_optimizer,
        critic_optimizer=critic_optimizer,
        per_sample=per_sample,
        classes=classes,
        **options,
    )
