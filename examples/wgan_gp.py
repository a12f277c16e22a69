"""WGAN-GP on 8×8 digits, or on your own images or table."""

from typing import Annotated

from typer import Option

import funcgan as fg

TOYS = ("ring", "grid", "swissroll")


@fg.cli.command(data="digits", steps=30_000, batch_size=64)
def main(
    run: fg.cli.Run,
    n_critic: Annotated[int, Option(help="Critic updates for each of the generator's.")] = 5,
    penalty_weight: Annotated[float | None, Option(help="By default 10, or 0.1 on the 2-D toys.")] = None,
    lr: Annotated[float, Option(help="Adam's rate, for both nets.")] = 3e-4,
    latent_size: int = 64,
    width: Annotated[int | None, Option(help="By default 256 for MLPs and 32 for a DCGAN.")] = None,
) -> None:
    data = run.load()
    generator, critic = fg.nets.default_pair(data.shape, latent_size, width=width)
    if penalty_weight is None:
        penalty_weight = 0.1 if run.data in TOYS else 10.0
    adam = fg.optim.adam(lr, (0.5, 0.9))
    game = fg.recipes.wgan_gp(
        generator.to(run.device),
        critic.to(run.device),
        latent_shape=(latent_size,),
        n_critic=n_critic,
        penalty_weight=penalty_weight,
        generator_optimizer=adam,
        critic_optimizer=adam,
        per_sample=True,
        **run.game_options,
    )
    run.fit(game, fg.data.Batches(data, run.batch_size, seed=run.seed))


if __name__ == "__main__":
    main()
