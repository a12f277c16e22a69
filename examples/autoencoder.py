"""A VAE or a VQ autoencoder of pictures, sharpened by a critic that joins late."""

from typing import Annotated

from typer import Option

import funcgan as fg


@fg.cli.command(data="slanted-digits", steps=2000, batch_size=16)
def main(
    run: fg.cli.Run,
    codes: Annotated[int, Option(help="The size of a codebook. With 0 it is a VAE.")] = 0,
    latent_channels: int = 4,
    depth: Annotated[int, Option(help="How often the encoder halves a picture.")] = 2,
    crop: Annotated[int | None, Option(help="Train on random squares of this side.")] = None,
    flip: Annotated[bool, Option(help="Mirror half of the pictures.")] = False,
    critic_start: Annotated[int | None, Option(help="Its first step. By default after a quarter.")] = None,
    adversarial_weight: Annotated[float, Option(help="The critic's pull, as a share of the rest.")] = 0.1,
    lr: Annotated[float, Option(help="Adam's rate, for both nets.")] = 1e-3,
    width: Annotated[int, Option(help="The first layers' channels.")] = 32,
) -> None:
    data = run.load()
    if not isinstance(data, fg.data.Images):
        raise fg.errors.InputError(f"{run.data} is a table. Give pictures, or see funcgan train tabular.")
    channels, *size = data.shape
    batches = fg.data.Batches(data, run.batch_size, seed=run.seed, crop=crop, flip=flip)
    generator = fg.nets.Autoencoder(channels, latent_channels, width=width, depth=depth, codes=codes)
    halvings = ((crop or min(size)) - 1).bit_length()  # The critic's patches grow with the pictures.
    critic = fg.nets.PatchCritic(channels, width=width, depth=min(max(halvings - 3, 1), 3))
    adam = fg.optim.adam(lr, (0.5, 0.9))
    game = fg.recipes.autoencoder(
        generator.to(run.device),
        critic.to(run.device),
        adversarial_weight=adversarial_weight,
        adaptive_layer="last",
        critic_start=run.horizon // 4 if critic_start is None else critic_start,
        generator_optimizer=adam,
        critic_optimizer=adam,
        ema=fg.Ema(),
        **run.game_options,
    )
    split = next((split for split in ("val", "test") if split in fg.data.splits(run.data)), None)
    watched = run.load(split=split, size=size, channels=channels) if split else data
    assert isinstance(watched, fg.data.Images)
    run.fit(game, batches, callbacks=[fg.validator(game, watched, run.out, name=split or "train")])


if __name__ == "__main__":
    main()
