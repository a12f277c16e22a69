"""WGAN-GP on 8×8 digits, or on your own images or table."""

from dataclasses import dataclass, replace
from typing import Annotated, Any

from torch import Tensor, nn
from typer import Option

import funcgan as fg

TOYS = ("ring", "grid", "swissroll")


@dataclass(frozen=True)
class Settings:
    n_critic: int = 5
    penalty_weight: float = 10.0
    lr: float = 3e-4
    half_life: float = 0.0
    latent_size: int = 64
    width: int | None = None
    depth: int = 2


# Deep, narrow MLPs under a light penalty make far sharper digits than wide, shallow ones.
SMALL_IMAGES = Settings(
    n_critic=3, penalty_weight=1.0, lr=1e-3, half_life=200.0, latent_size=16, width=128, depth=4
)


def wgan_gp(generator: nn.Module, critic: nn.Module, settings: Settings, **options: Any) -> fg.Game:
    latent_size, n_critic = settings.latent_size, settings.n_critic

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

    adam = fg.optim.adam(settings.lr, (0.5, 0.9))
    return fg.Game(
        nets={"generator": generator, "critic": critic},
        players={"generator": fg.Player("generator", adam), "critic": fg.Player("critic", adam)},
        phases=[
            fg.Phase("critic", critic_loss, "critic"),
            fg.Phase("generator", generator_loss, "generator", every=n_critic, offset=n_critic - 1),
        ],
        variables={"penalty_weight": settings.penalty_weight},
        ema={"generator": fg.Ema(settings.half_life)} if settings.half_life else {},
        latents=fg.Latents((latent_size,)),
        **options,
    )


def nets_for(shape: tuple[int, ...], settings: Settings) -> tuple[nn.Module, nn.Module]:
    if settings.depth == 2:
        return fg.nets.default_pair(shape, settings.latent_size, width=settings.width)
    width, depth = settings.width or 256, settings.depth
    generator = fg.nets.MLPGenerator(shape, settings.latent_size, width=width, depth=depth)
    return generator, fg.nets.MLPCritic(shape, width=width, depth=depth - 1)


@fg.cli.command(data="digits", steps=60_000, batch_size=64, earlier_defaults={"tuned": False})
def main(
    run: fg.cli.Run,
    n_critic: Annotated[
        int | None, Option(min=1, help="Critic updates for each of the generator's: 5.")
    ] = None,
    penalty_weight: Annotated[
        float | None, Option(min=0, help="By default 10, or 0.1 on the 2-D toys.")
    ] = None,
    lr: Annotated[float | None, Option(help="Adam's rate, for both nets: 3e-4.")] = None,
    latent_size: Annotated[int | None, Option(help="By default 64.")] = None,
    width: Annotated[int | None, Option(help="By default 256 for MLPs and 32 for a DCGAN.")] = None,
    tuned: Annotated[
        bool, Option(help="Under 16 px, use the defaults that were tuned on the digits.")
    ] = True,
) -> None:
    data = run.load()
    is_small = len(data.shape) == 3 and min(data.shape[1:]) < 16
    defaults = (
        SMALL_IMAGES if tuned and is_small else Settings(penalty_weight=0.1 if run.data in TOYS else 10.0)
    )
    given: dict[str, Any] = {
        "n_critic": n_critic,
        "penalty_weight": penalty_weight,
        "lr": lr,
        "latent_size": latent_size,
        "width": width,
    }
    settings = replace(defaults, **{name: value for name, value in given.items() if value is not None})
    generator, critic = (net.to(run.device) for net in nets_for(data.shape, settings))
    game = wgan_gp(generator, critic, settings, **run.game_options)
    run.fit(game, fg.data.Batches(data, run.batch_size, seed=run.seed))


if __name__ == "__main__":
    main()
