"""Any loss with any penalties, in any order of updates."""

from collections.abc import Sequence
from typing import Any, Unpack

from torch import nn

from funcgan import Context, Game, Latents, Phase, _checks, losses, optim
from funcgan.errors import InputError
from funcgan.recipes._duel import Duel, Losses
from funcgan.recipes._options import GeneratorOptions, Penalty

_ADAM = optim.adam(2e-4, (0.5, 0.999))
_BOTH = ("generator", "critic")


def gan(
    generator: nn.Module,
    critic: nn.Module,
    latent_shape: tuple[int, ...],
    *,
    loss: losses.Loss = losses.non_saturating,
    penalties: Sequence[Penalty] = (),
    order: str = "alternating",
    n_critic: int = 1,
    generator_optimizer: optim.Optimizer = _ADAM,
    critic_optimizer: optim.Optimizer = _ADAM,
    per_sample: bool = False,
    classes: int = 0,
    **options: Unpack[GeneratorOptions],
) -> Game:
    """A step updates the critic, and every `n_critic`-th then updates the generator.

    With `order="simultaneous"` both move at once, from one forward pass. `"extragradient"` takes such a step
    on trial, and applies the gradients found there to today's parameters.
    With `classes`, a batch is `(samples, labels)` and both nets take the labels as a second argument.
    """
    _checks.one_of("order", order, ("alternating", "simultaneous", "extragradient"))
    _checks.whole("n_critic", n_critic)
    if order != "alternating" and n_critic != 1:
        raise InputError(f"order={order!r} moves both players on every step, so n_critic must be 1.")
    duel = Duel(Latents(latent_shape, classes=classes), loss, penalties, per_sample, options)

    def generator_loss(ctx: Context, batch: Any) -> Losses:
        real, labels = duel.split(batch)
        return {"generator": duel.generator_loss(ctx, real, duel.generate(ctx, len(real), labels), labels)}

    def both_losses(ctx: Context, batch: Any) -> Losses:
        real, labels = duel.split(batch)
        critic_loss, scores = duel.critic_loss(ctx, real, duel.generate(ctx, len(real), labels), labels)
        return {"generator": loss.generator(*scores), "critic": critic_loss}

    def extrapolated_losses(ctx: Context, batch: Any) -> Losses:
        return both_losses(ctx.ahead(both_losses, batch, _BOTH, differentiable=False), batch)

    phases = duel.critic_phases()
    if order == "alternating":
        phases.append(Phase("generator", generator_loss, "generator", every=n_critic, offset=n_critic - 1))
    else:
        phases[0] = Phase("both", both_losses if order == "simultaneous" else extrapolated_losses, _BOTH)
    return duel.game(
        {"generator": generator, "critic": critic}, generator_optimizer, critic_optimizer, phases
    )
