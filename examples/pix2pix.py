"""pix2pix: turn a picture into its partner, learnt from pairs of the same file name."""

from typing import Annotated

from typer import Option

import funcgan as fg


@fg.cli.command(data="digits", steps=1500, batch_size=16)
def main(
    run: fg.cli.Run,
    target: Annotated[str | None, Option(help="The targets' folder, if --data holds only inputs.")] = None,
    reverse: Annotated[bool, Option(help="Learn to make A from B.")] = False,
    side_by_side: Annotated[bool, Option(help="Cut each file in two, whatever its proportions.")] = False,
    skip_unpaired: Annotated[bool, Option(help="Leave out files that have no partner.")] = False,
    crop: Annotated[int | None, Option(help="Train on random squares of this side.")] = None,
    flip: Annotated[bool, Option(help="Mirror half of the pairs.")] = False,
    l1_weight: Annotated[float, Option(help="Of the pixels' error, against the critic's 1.")] = 100.0,
    lr: Annotated[float, Option(help="Adam's rate, for both nets.")] = 1e-3,
    dropout: Annotated[float, Option(help="In the U-Net's inner layers.")] = 0.0,
    width: Annotated[int, Option(help="The first layers' channels. The paper has 64.")] = 16,
    depth: Annotated[int | None, Option(help="The U-Net's halvings. By default up to 8, by size.")] = None,
) -> None:
    if run.data == "digits":
        target = target or "slanted-digits"
    domains = run.domains(target, reverse=reverse, side_by_side=side_by_side, skip_unpaired=skip_unpaired)
    pairs = domains.paired()
    batches = fg.data.Batches(pairs, run.batch_size, seed=run.seed, crop=crop, flip=flip)
    (inputs, *size), (outputs, *_) = pairs.inputs.shape, pairs.targets.shape
    side = crop or min(size)
    # A deep U-Net sees the whole picture, but pads it to a multiple of 2**depth.
    deepest = max((halvings for halvings in range(2, 9) if -side % 2**halvings <= side / 3), default=2)
    generator = fg.nets.UNet(inputs, outputs, width=width, depth=depth or deepest, dropout=dropout)
    patch_depth = min(max((side - 1).bit_length() - 3, 1), 3)
    critic = fg.nets.PatchCritic(inputs + outputs, width=width, depth=patch_depth)
    adam = fg.optim.adam(lr, (0.5, 0.999))
    game = fg.recipes.pix2pix(
        generator.to(run.device),
        critic.to(run.device),
        l1_weight=l1_weight,
        generator_optimizer=adam,
        critic_optimizer=adam,
        ema=fg.Ema(),
        **run.game_options,
    )
    split = domains.held_out
    run.fit(game, batches, callbacks=[fg.validator(game, domains.paired(split), run.out, name=split)])


if __name__ == "__main__":
    main()
