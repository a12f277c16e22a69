"""R3GAN's objective: the relativistic loss with R1 and R2, on cosine schedules."""

from typing import Annotated

from typer import Option

import funcgan as fg


@fg.cli.command(data="digits", steps=15_000, batch_size=64)
def main(
    run: fg.cli.Run,
    gamma: Annotated[float, Option(help="The penalties' weight. It falls to a tenth.")] = 0.5,
    lr: Annotated[float, Option(help="Adam's rate, for both nets. It falls to a quarter.")] = 1e-3,
    conditional: Annotated[bool, Option(help="Give both nets the data's labels.")] = False,
    latent_size: int = 64,
    width: Annotated[int | None, Option(help="By default 256 for MLPs and 32 for a DCGAN.")] = None,
) -> None:
    data = run.load()
    batches = fg.data.Batches(data, run.batch_size, seed=run.seed, labels=conditional)
    classes = len(data.classes) if conditional else 0
    generator, critic = fg.nets.default_pair(data.shape, latent_size, width=width, classes=classes)
    # run.horizon stays put when a larger --steps extends the run, so the schedules do too.
    beta2 = fg.schedules.cosine(0.9, 0.99, run.horizon)
    adam = fg.optim.adam(fg.schedules.cosine(lr, lr / 4, run.horizon), (0.0, beta2))
    game = fg.recipes.r3gan(
        generator.to(run.device),
        critic.to(run.device),
        latent_shape=(latent_size,),
        gamma=fg.schedules.cosine(gamma, gamma / 10, run.horizon),
        generator_optimizer=adam,
        critic_optimizer=adam,
        classes=classes,
        ema=fg.Ema(),
        **run.game_options,
    )
    run.fit(game, batches)


if __name__ == "__main__":
    main()
