"""WGAN-GP on 8×8 digits, or on your own images or table."""

from typing import Annotated, Any

from torch import Tensor, nn
from typer import Option

import funcgan as fg

TOYS = ("ring", "grid", "swissroll")
LATENT_SIZE, N_CRITIC, PENALTY_WEIGHT, LR, HALF_LIFE = 64, 5, 10.0, 3e-4, 200.0


def wgan_gp(
    generator: nn.Module,
    critic: nn.Module,
    latent_size: int = LATENT_SIZE,
    *,
    n_critic: int = N_CRITIC,
    penalty_weight: float = PENALTY_WEIGHT,
    lr: float = LR,
    half_life: float = HALF_LIFE,
    **options: Any,
) -> fg.Game:
    def critic_loss(ctx: fg.Context, real: Tensor) -> dict[str, Tensor]:
        score = ctx.net("critic")
        fake = ctx.net("generator")(ctx.normal(len(real), latent_size))
        distance = score(real).mean() - score(fake).mean()

        # The critic's slope should be 1 at a random point between each real sample and its fake.
        mix = ctx.uniform(len(real)).view(-1, *[1] * (real.ndim - 1))
        between = mix * real + (1 - mix) * fake
        _, gradients = fg.jacobians.scores_and_gradients(score, between, per_sample=True)  # vmap(grad)
        penalty = (gradients.flatten(1).norm(dim=1) - 1).square().mean()

        ctx.log(wasserstein=distance, penalty=penalty)
        return {"critic": ctx.variable("penalty_weight") * penalty - distance}

    def generator_loss(ctx: fg.Context, real: Tensor) -> dict[str, Tensor]:
        fake = ctx.net("generator")(ctx.normal(len(real), latent_size))
        return {"generator": -ctx.net("critic")(fake).mean()}

    adam = fg.optim.adam(lr, (0.5, 0.9))
    return fg.Game(
        nets={"generator": generator, "critic": critic},
        players={"generator": fg.Player("generator", adam), "critic": fg.Player("critic", adam)},
        phases=[
            fg.Phase("critic", critic_loss, "critic"),
            fg.Phase("generator", generator_loss, "generator", every=n_critic, offset=n_critic - 1),
        ],
        variables={"penalty_weight": penalty_weight},
        ema={"generator": fg.Ema(half_life)} if half_life else {},
        latents=fg.Latents((latent_size,)),
        **options,
    )


@fg.cli.command(data="digits", steps=30_000, batch_size=64, earlier_defaults={"half_life": 0.0})
def main(
    run: fg.cli.Run,
    n_critic: Annotated[int, Option(min=1, help="Critic updates for each of the generator's.")] = N_CRITIC,
    penalty_weight: Annotated[
        float | None, Option(min=0, help="By default 10, or 0.1 on the 2-D toys.")
    ] = None,
    lr: Annotated[float, Option(help="Adam's rate, for both nets.")] = LR,
    half_life: Annotated[float, Option(help="Of the generator's moving average; 0 keeps none.")] = HALF_LIFE,
    latent_size: int = LATENT_SIZE,
    width: Annotated[int | None, Option(help="By default 256 for MLPs and 32 for a DCGAN.")] = None,
) -> None:
    data = run.load()
    generator, critic = fg.nets.default_pair(data.shape, latent_size, width=width)
    if penalty_weight is None:
        penalty_weight = 0.1 if run.data in TOYS else PENALTY_WEIGHT
    game = wgan_gp(
        generator.to(run.device),
        critic.to(run.device),
        latent_size,
        n_critic=n_critic,
        penalty_weight=penalty_weight,
        lr=lr,
        half_life=half_life,
        **run.game_options,
    )
    run.fit(game, fg.data.Batches(data, run.batch_size, seed=run.seed))


if __name__ == "__main__":
    main()
