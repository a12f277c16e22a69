"""The unrolled GAN (Metz et al., 2017)."""

from collections.abc import Sequence
from typing import Any, Unpack

from torch import nn

from funcgan import Context, Game, Latents, _checks, losses, optim
from funcgan.recipes._adversaries import Adversaries, Losses
from funcgan.recipes._options import GeneratorOptions, Penalty
from funcgan.recipes._penalised import PenalisedCritic

_GENERATOR_ADAM, _CRITIC_ADAM = optim.adam(1e-3, (0.5, 0.999)), optim.adam(1e-4, (0.5, 0.999))


def _generator_loss(
    pair: Adversaries, judge: PenalisedCritic, unroll: int, ctx: Context, batch: Any
) -> Losses:
    """The loss against the critic as it will be after `unroll` steps, which depend on the generator."""
    real, labels = pair.split(batch)
    fake = pair.generate(ctx, len(real), labels)

    def response(ctx: Context, _: None) -> Losses:
        return {"critic": judge.loss(ctx, real, fake, labels)[0]}

    future = ctx.ahead(response, None, "critic", steps=unroll)
    if pair.loss.zero_sum:  # The real samples' term counts: the critic's steps tie it to the generator.
        loss = -pair.loss.critic(pair.score(future, real, labels), pair.score(future, fake, labels))
    else:
        loss = pair.generator_loss(future, real, fake, labels)
    return {"generator": pair.terms.added_to(loss, ctx, batch, fake)}


def unrolled_gan(
    generator: nn.Module,
    critic: nn.Module,
    latent_shape: tuple[int, ...],
    *,
    unroll: int = 5,
    loss: losses.Loss = losses.minimax,
    penalties: Sequence[Penalty] = (),
    generator_optimizer: optim.AnyOptimizer = _GENERATOR_ADAM,
    critic_optimizer: optim.AnyOptimizer = _CRITIC_ADAM,
    per_sample: bool = False,
    classes: int = 0,
    **options: Unpack[GeneratorOptions],
) -> Game:
    """The generator plays the critic as it would be after some more steps, and differentiates them.

    Args:
        generator: Maps latents to samples.
        critic: Maps samples to scores, with no sigmoid.
        latent_shape: The shape of one latent, such as `(64,)`.
        unroll: The number of the critic's steps to look ahead.
        loss: One of `funcgan.losses`, or your own `Loss`.
        penalties: Terms of the critic's loss.
        generator_optimizer: The generator's optimiser.
        critic_optimizer: The critic's optimiser.
        per_sample: Whether penalties take each sample's gradient alone, by `vmap`.
        classes: If not 0, a batch is `(samples, labels)`, and both nets take the labels as a second argument.
        options: `ema`, `augment`, `terms`, and `Game`'s `precision`, `compile`, `verify`, `accumulate`,
            `freeze` and `distributed`.
    """
    _checks.whole("unroll", unroll, least=0)
    pair = Adversaries(Latents(latent_shape, classes=classes), loss, per_sample, options)
    judge = PenalisedCritic(pair, penalties)
    phases = [*judge.phases(), pair.phase("generator", _generator_loss, judge, unroll)]
    nets = {"generator": generator, "critic": critic}
    return pair.game(nets, generator_optimizer, judge.corrected(critic_optimizer), phases, judge.variables)
