"""StyleGAN2's training (Karras et al., 2020)."""

from typing import Any, Unpack

import torch
from torch import Tensor, nn

from funcgan import Context, Ema, Game, Latents, Phase, _checks, losses, nets, optim, penalties, random
from funcgan.recipes._duel import Duel, Labels, Losses
from funcgan.recipes._options import GeneratorOptions, Penalty
from funcgan.schedules import Hyper

_ADAM = optim.adam(2.5e-3, (0.0, 0.99))


def stylegan2(
    mapping: nn.Module,
    synthesis: nn.Module,
    critic: nn.Module,
    latent_shape: tuple[int, ...],
    *,
    gamma: Hyper = 1.0,
    r1_every: int = 16,
    path_weight: Hyper = 2.0,
    path_every: int = 4,
    path_decay: float = 0.01,
    path_shrink: int = 2,
    mixing: float = 0.9,
    num_layers: int | None = None,
    style_size: int | None = None,
    generator_optimizer: optim.Optimizer = _ADAM,
    critic_optimizer: optim.Optimizer = _ADAM,
    per_sample: bool = False,
    classes: int = 0,
    **options: Unpack[GeneratorOptions],
) -> Game:
    """The phases generator, path_length, critic and r1, with R1 weighted by `gamma / 2`.

    The net "generator" is `nets.StyleGenerator(mapping, synthesis)`; give `num_layers` and `style_size` if
    your own nets have no such attributes. A lazy term is multiplied by its interval, and its player's rate
    and betas are corrected. An EMA is kept unless `ema=None`.
    """
    _checks.within("gamma", gamma)
    _checks.within("mixing", mixing, high=1 + 1e-9)
    _checks.whole("path_shrink", path_shrink)
    r1 = Penalty("r1", (lambda step: gamma(step) / 2) if callable(gamma) else gamma / 2, every=r1_every)
    options.setdefault("ema", Ema())
    duel = Duel(Latents(latent_shape, classes=classes), losses.non_saturating, [r1], per_sample, options)

    def mixed_styles(ctx: Context, count: int, labels: Labels, track: bool = False) -> Tensor:
        styles = ctx.net("generator").styles(duel.draw(ctx, count), *labels, track=track)
        layers = styles.shape[1]
        if not mixing or layers == 1:
            return styles
        others = ctx.net("generator").styles(duel.draw(ctx, count), *labels)
        crossover = random.randint(ctx.key(), (count, 1, 1), 1, layers)
        crossover = torch.where(random.bernoulli(ctx.key(), (count, 1, 1), mixing), crossover, layers)
        return torch.where(torch.arange(layers, device=styles.device)[:, None] < crossover, styles, others)

    def generate(ctx: Context, count: int, labels: Labels, track: bool = False) -> Tensor:
        return ctx.net("generator").synthesize(mixed_styles(ctx, count, labels, track))

    def generator_loss(ctx: Context, batch: Any) -> Losses:
        real, labels = duel.split(batch)
        return {"generator": duel.generator_loss(ctx, real, generate(ctx, len(real), labels, True), labels)}

    def path_loss(ctx: Context, batch: Any) -> Losses:
        real, labels = duel.split(batch)
        count = max(1, len(real) // path_shrink)
        styles = mixed_styles(ctx, count, tuple(given[:count] for given in labels))
        noise = ctx.normal(count, *real.shape[1:])
        lengths = penalties.path_lengths(
            ctx.net("generator").synthesize, styles, noise, per_sample=per_sample
        )
        running_mean = ctx.variable("path_mean").lerp(ctx.mean(lengths.detach()), path_decay)
        penalty = penalties.path_length_penalty(lengths, running_mean)
        ctx.set("path_mean", running_mean)
        ctx.log(length=lengths.mean(), running_mean=running_mean, penalty=penalty)
        return {"generator": path_every * ctx.variable("path_weight") * penalty}

    phases = [
        Phase("generator", generator_loss, "generator"),
        Phase("path_length", path_loss, "generator", every=path_every),
        *duel.critic_phases(generate),
    ]
    generator = nets.StyleGenerator(mapping, synthesis, num_layers=num_layers, style_size=style_size)
    return duel.game(
        {"generator": generator, "critic": critic},
        optim.lazy(generator_optimizer, path_every),
        critic_optimizer,
        phases,
        {"path_weight": path_weight, "path_mean": 0.0},
    )
