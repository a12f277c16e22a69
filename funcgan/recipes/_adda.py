"""Adversarial discriminative domain adaptation (Tzeng et al., 2017)."""

from typing import Any, Unpack

from torch import Tensor, nn

from funcgan import Context, Game, Phase, Player, losses, optim
from funcgan.recipes._domains import count, domain_scores, pair, run, unpaired
from funcgan.recipes._options import GameOptions, check_names

ADAM = optim.adam(2e-4, (0.5, 0.999))


def adda(
    encoder: nn.Module,
    critic: nn.Module,
    *,
    target_encoder: nn.Module | None = None,
    loss: losses.Loss = losses.non_saturating,
    encoder_optimizer: optim.Optimizer = ADAM,
    critic_optimizer: optim.Optimizer = ADAM,
    **options: Unpack[GameOptions],
) -> Game:
    """Trains the net "encoder" to make target rows look, to the critic, like the source's features.

    A batch is `(source, target)`, of any two sizes. The pretrained `encoder` is frozen as "source_encoder",
    buffers too; "encoder" starts as its copy, or as `target_encoder`.
    `losses.non_saturating` is the paper's inverted-label loss, and `losses.minimax` is gradient reversal.
    """
    check_names(options)
    loss = unpaired(loss)

    def both_losses(ctx: Context, batch: Any) -> dict[str, Tensor]:
        source, target = pair(batch, "(source, target)")
        scores = domain_scores(
            ctx,
            run(ctx, "source_encoder", source) if count(source) else None,
            run(ctx, "encoder", target) if count(target) else None,
        )
        found = {"critic": loss.critic(*scores)}
        return found | {"encoder": loss.generator(*scores)} if count(target) else found

    return Game(
        {
            "source_encoder": encoder,
            "encoder": encoder if target_encoder is None else target_encoder,
            "critic": critic,
        },
        {"encoder": Player("encoder", encoder_optimizer), "critic": Player("critic", critic_optimizer)},
        [Phase("both", both_losses, ("encoder", "critic"))],
        **options,
    )
