"""An unrolled GAN beside a plain one, on a ring of eight Gaussians.

The defaults are for a quick run. docs/results.md has the flags for the authors' settings.
"""

from typing import Annotated, Literal

import torch
from matplotlib.figure import Figure
from torch import nn
from typer import Option

import funcgan as fg

TOY_SIGMA = 0.01


def orthogonal(net: nn.Module, gain: float) -> nn.Module:
    for layer in net.modules():
        if isinstance(layer, nn.Linear):
            nn.init.orthogonal_(layer.weight, gain)
            nn.init.zeros_(layer.bias)
    return net


@fg.cli.command(data="ring", steps=10000, batch_size=128)
def main(
    run: fg.cli.Run,
    unroll: Annotated[int, Option(help="The critic's steps that the generator looks ahead.")] = 5,
    order: Literal["alternating", "simultaneous"] = "alternating",
    plain: Annotated[bool, Option(help="Train a plain GAN too, in the sub-folder plain.")] = True,
    latent_size: int = 16,
    width: int = 64,
    generator_lr: float = 1e-3,
    critic_lr: float = 1e-3,
    lr_decay: Annotated[float, Option(min=1, help="The first rates over the last; 1 keeps them.")] = 10.0,
    critic_gain: Annotated[float, Option(help="Of the critic's first, orthogonal weights.")] = 3.0,
    ema: Annotated[bool, Option(help="Sample from the generator's moving average.")] = True,
) -> None:
    data = run.load()
    generator, critic = fg.nets.default_pair(data.shape, latent_size)
    if len(data.shape) == 1:
        generator = orthogonal(fg.nets.mlp([latent_size, width, width, *data.shape], activation=nn.Tanh), 1.4)
        # A steep critic can tell such narrow modes from their surroundings from the start.
        critic = orthogonal(fg.nets.mlp([*data.shape, width, width, 1], activation=nn.Tanh), critic_gain)

    def adam(rate: float) -> fg.optim.Optimizer:
        return fg.optim.adam(fg.schedules.linear(rate, rate / lr_decay, run.horizon), (0.5, 0.999))

    samples = {}
    for name, steps in ({"unrolled": unroll, "plain": 0} if plain else {"unrolled": unroll}).items():
        game = fg.recipes.unrolled_gan(
            generator.to(run.device),
            critic.to(run.device),
            latent_shape=(latent_size,),
            unroll=steps,
            order=order,
            generator_optimizer=adam(generator_lr),
            critic_optimizer=adam(critic_lr),
            ema=fg.Ema(half_life=100) if ema else None,
            **run.game_options,
        )
        batches = fg.data.Batches(data, run.batch_size, seed=run.seed)
        state = run.fit(game, batches, stage="plain" if name == "plain" else None)
        samples[name] = game.sample(state, 2560).cpu()
    if data.shape != (2,) or not run.is_first:
        return

    real = data.batch(range(len(data)))
    titles = {name: name for name in samples}
    if run.data in ("ring", "grid"):
        centers = torch.stack([real[data.labels == mode].mean(0) for mode in range(len(data.classes))])
        modes = {name: fg.metrics.covered_modes(fake, centers, TOY_SIGMA) for name, fake in samples.items()}
        gaps = {name: torch.cdist(fake, centers).amin(1) for name, fake in samples.items()}
        near = {name: float((gap <= 3 * TOY_SIGMA).float().mean()) for name, gap in gaps.items()}
        run.summarize(modes=modes["unrolled"], plain_modes=modes.get("plain"))
        run.summarize(on_modes=near["unrolled"], plain_on_modes=near.get("plain"))
        titles = {name: f"{name}: {count} of {len(centers)} modes" for name, count in modes.items()}
    figure = Figure(figsize=(4 * len(samples), 4), layout="constrained")
    for index, (name, fake) in enumerate(samples.items(), 1):
        axes = figure.add_subplot(1, len(samples), index, title=titles[name], aspect="equal")
        axes.scatter(real[:2560, 0], real[:2560, 1], s=12, color="silver")
        axes.scatter(fake[:, 0], fake[:, 1], s=2, alpha=0.4)
    figure.savefig(run.out / "modes.png", dpi=90)


if __name__ == "__main__":
    main()
