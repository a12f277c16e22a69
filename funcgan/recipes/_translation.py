"""What the recipes whose generator takes an input share: their batches, critics, and the game around them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from funcgan import Context, Ema, Game, Phase, Player, losses, optim
from funcgan.errors import InputError
from funcgan.recipes._adversaries import mean_score
from funcgan.recipes._batch_checks import as_samples, check_alike, check_samples
from funcgan.recipes._options import GameOptions, check_names
from funcgan.recipes._terms import Terms
from funcgan.schedules import Hyper

ADAM = optim.adam(2e-4, (0.5, 0.999))


def samples_of(side: Any) -> Any:
    """Labels may ride along, as `(samples, labels)`."""
    return side[0] if isinstance(side, tuple | list) and side else side


def two_sides(batch: Any, form: str) -> tuple[Tensor, Tensor]:
    """What follows the first two entries is left for the user's terms."""
    sides = [samples_of(side) for side in batch[:2]] if isinstance(batch, tuple | list) else []
    if len(sides) < 2 or not all(isinstance(side, Tensor) for side in sides):
        raise InputError(f"This recipe's batch is the pair of tensors {form}, not a {type(batch).__name__}.")
    return sides[0], sides[1]


def generate(ctx: Context, name: str, inputs: Tensor, *, learning: bool) -> Any:
    """The step's one pass: the same in both phases, so it is compiled once, and advances buffers once."""
    return ctx.shared().net(name, advance=learning)(inputs)


def translate(ctx: Context, name: str, inputs: Tensor, *, learning: bool) -> Tensor:
    return as_samples(name, generate(ctx, name, inputs, learning=learning))


def critic_loss(ctx: Context, loss: losses.Loss, real: Any, fake: Any, prefix: str = "") -> Tensor:
    """Of the critic's outputs for real and for fake samples. It logs their mean scores."""
    ctx.log(**{f"{prefix}real_score": mean_score(real), f"{prefix}fake_score": mean_score(fake)})
    return loss.critic(real, fake)


def critic_terms(
    loss: losses.Loss, critic: Callable[[Tensor], Any], real: Tensor, fake: Tensor, match: bool = False
) -> dict[str, Tensor]:
    """The generator's terms that pass through the critic, which sees `real` only if one of them needs it."""
    on_real, on_fake = critic(real) if match or loss.paired else None, critic(fake)
    terms = {"adversarial": loss.generator(on_real, on_fake)}
    if match:
        terms["feature"] = losses.feature_matching(
            *(losses.scores_and_features(outputs)[1] for outputs in (on_real, on_fake))
        )
    return terms


def check_translation(
    ctx: Context, name: str, inputs: Tensor, like: Tensor, samples: Callable[[str, Any], Tensor] = as_samples
) -> None:
    """The net must turn `inputs` into samples like those of `like`, of which there may be another number."""
    check_samples(ctx, like)
    # In eval mode: ranks may meet a new shape at different steps, so nothing here may synchronise.
    with torch.enable_grad():
        inputs = inputs.detach().requires_grad_(inputs.is_floating_point())
        fake = samples(name, ctx.net(name, training=False)(inputs))
    count = min(len(like), len(fake)) if fake.ndim else 0
    check_alike(like[:count], fake[:count] if count else fake, name)


def game(
    generators: tuple[Mapping[str, nn.Module], optim.AnyOptimizer],
    critics: tuple[Mapping[str, nn.Module], optim.AnyOptimizer],
    phases: Sequence[Phase],
    variables: Mapping[str, Hyper],
    terms: Terms,
    ema: Ema | None,
    check_batch: Callable[[Context, Any], None],
    options: GameOptions,
) -> Game:
    """The players are "generator" and "critic", each given as its nets and their optimiser."""
    check_names(options)
    return Game(
        terms.with_nets({**generators[0], **critics[0]}),
        {
            "generator": Player(list(generators[0]), generators[1]),
            "critic": Player(list(critics[0]), critics[1]),
        },
        phases,
        variables=terms.with_weights(variables),
        ema={} if ema is None else dict.fromkeys(generators[0], ema),
        check_batch=check_batch,
        **options,
    )
