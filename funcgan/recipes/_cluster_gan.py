"""ClusterGAN (Mukherjee et al., 2019)."""

from typing import Any, Unpack

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from funcgan import Context, Game, Latents, Phase, _checks, losses, optim
from funcgan.errors import InputError
from funcgan.recipes._duel import Duel, Losses
from funcgan.recipes._options import GeneratorOptions, Penalty
from funcgan.recipes._wgan_gp import ADAM
from funcgan.schedules import Hyper


def cluster_gan(
    generator: nn.Module,
    critic: nn.Module,
    encoder: nn.Module,
    latent_shape: tuple[int, ...],
    *,
    clusters: int,
    sigma: float = 0.1,
    latent_weight: Hyper = 10.0,
    cluster_weight: Hyper = 10.0,
    loss: losses.Loss = losses.wasserstein,
    penalty_weight: Hyper | None = None,
    order: str = "alternating",
    n_critic: int | None = None,
    generator_optimizer: optim.Optimizer = ADAM,
    critic_optimizer: optim.Optimizer = ADAM,
    per_sample: bool = False,
    **options: Unpack[GeneratorOptions],
) -> Game:
    """The generator takes normal latents joined to a one-hot cluster; the encoder, which shares its
    optimiser, returns those latents and the cluster's logits, joined or as a pair.

    `loss=losses.non_saturating` is the BCE form. With the Wasserstein loss `penalty_weight` defaults to 10
    and an alternating `n_critic` to 5; otherwise there is no penalty, and `n_critic` is 1.
    """
    _checks.one_of("order", order, ("alternating", "simultaneous"))
    _checks.whole("clusters", clusters, least=2)
    wasserstein = loss is losses.wasserstein
    n_critic = (5 if wasserstein and order == "alternating" else 1) if n_critic is None else n_critic
    _checks.whole("n_critic", n_critic)
    if order == "simultaneous" and n_critic != 1:
        raise InputError("order='simultaneous' moves both players on every step, so n_critic must be 1.")
    penalty_weight = 10.0 if penalty_weight is None and wasserstein else penalty_weight
    terms = [] if penalty_weight is None else [Penalty("two_sided", penalty_weight)]
    duel = Duel(Latents(latent_shape, sigma=sigma, clusters=clusters), loss, terms, per_sample, options)

    def generate(ctx: Context, count: int) -> tuple[Tensor, Tensor]:
        """Fakes, and the loss of the round trip from their latents and back."""
        latents = duel.draw(ctx, count)
        fake = ctx.net("generator")(latents)
        encoded = ctx.net("encoder")(fake)
        encoded = torch.cat(list(encoded), 1) if isinstance(encoded, tuple | list) else encoded
        if encoded.shape != latents.shape:
            raise InputError(
                f"The encoder returns {tuple(encoded.shape)}, but must return {latent_shape[0]} latents and "
                f"{clusters} logits for each sample: {tuple(latents.shape)}."
            )
        latent_error = F.mse_loss(encoded[:, :-clusters], latents[:, :-clusters])
        cluster_error = F.cross_entropy(encoded[:, -clusters:], latents[:, -clusters:])
        ctx.log(latent_error=latent_error, cluster_error=cluster_error)
        return fake, ctx.variable("latent_weight") * latent_error + ctx.variable(
            "cluster_weight"
        ) * cluster_error

    def generator_loss(ctx: Context, batch: Any) -> Losses:
        real, _ = duel.split(batch)
        fake, round_trip = generate(ctx, len(real))
        return {"generator": duel.generator_loss(ctx, real, fake, ()) + round_trip}

    def both_losses(ctx: Context, batch: Any) -> Losses:
        real, _ = duel.split(batch)
        fake, round_trip = generate(ctx, len(real))
        critic_loss, scores = duel.critic_loss(ctx, real, fake, ())
        return {"generator": loss.generator(*scores) + round_trip, "critic": critic_loss}

    phases = [Phase("both", both_losses, ("generator", "critic"))]
    if order == "alternating":
        follows = Phase("generator", generator_loss, "generator", every=n_critic, offset=n_critic - 1)
        phases = [*duel.critic_phases(), follows]
    nets = {"generator": generator, "critic": critic, "encoder": encoder}
    weights = {"latent_weight": latent_weight, "cluster_weight": cluster_weight}
    return duel.game(nets, generator_optimizer, critic_optimizer, phases, weights)
