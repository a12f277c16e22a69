"""The unrolled GAN (Metz et al., 2017)."""

from collections.abc import Sequence
from typing import Any, Unpack

from torch import nn

from funcgan import Context, Game, Latents, Phase, _checks, losses, optim
from funcgan.recipes._duel import Duel, Losses
from funcgan.recipes._options import GeneratorOptions, Penalty

_GENERATOR_ADAM, _CRITIC_ADAM = optim.adam(1e-3, (0.5, 0.999)), optim.adam(1e-4, (0.5, 0.999))


def unrolled_gan(
    generator: nn.Module,
    critic: nn.Module,
    latent_shape: tuple[int, ...],
    *,
    unroll: int = 5,
    loss: losses.Loss = losses.minimax,
    penalties: Sequence[Penalty] = (),
    generator_optimizer: optim.Optimizer = _GENERATOR_ADAM,
    critic_optimizer: optim.Optimizer = _CRITIC_ADAM,
    per_sample: bool = False,
    classes: int = 0,
    **options: Unpack[GeneratorOptions],
) -> Game:
    """The generator plays the critic as it would be after `unroll` more steps, and differentiates them."""
    _checks.whole("unroll", unroll, least=0)
    duel = Duel(Latents(latent_shape, classes=classes), loss, penalties, per_sample, options)

    def generator_loss(ctx: Context, batch: Any) -> Losses:
        real, labels = duel.split(batch)
        fake = duel.generate(ctx, len(real), labels)

        def response(ctx: Context, _: None) -> Losses:
            return {"critic": duel.critic_loss(ctx, real, fake, labels)[0]}

        future = ctx.ahead(response, None, "critic", steps=unroll)
        # In a zero-sum game the real samples' term counts: the critic's steps tie it to the generator.
        if loss is losses.minimax or loss is losses.wasserstein:
            return {
                "generator": -loss.critic(duel.score(future, real, labels), duel.score(future, fake, labels))
            }
        return {"generator": duel.generator_loss(future, real, fake, labels)}

    phases = [*duel.critic_phases(), Phase("generator", generator_loss, "generator")]
    return duel.game(
        {"generator": generator, "critic": critic}, generator_optimizer, critic_optimizer, phases
    )
