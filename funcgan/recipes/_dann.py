"""Domain-adversarial training (Ganin et al., 2016)."""

from typing import Any, Unpack

import torch.nn.functional as F
from torch import Tensor, nn

from funcgan import Context, Game, Phase, Player, losses, optim, schedules
from funcgan.recipes._adda import ADAM
from funcgan.recipes._domains import check_labelled, count, domain_scores, pair, run
from funcgan.recipes._options import GameOptions, check_names

_FORM = "((source, labels), target)"
_RAMP = schedules.sigmoid_ramp(1.0, 10_000)


def dann(
    encoder: nn.Module,
    critic: nn.Module,
    head: nn.Module,
    *,
    strength: schedules.Hyper = _RAMP,
    encoder_optimizer: optim.Optimizer = ADAM,
    critic_optimizer: optim.Optimizer = ADAM,
    **options: Unpack[GameOptions],
) -> Game:
    """One encoder for both domains. With `head` it learns the source's labels, and it climbs the critic's
    loss with `strength`, which is what a gradient-reversal layer does.

    A batch is `((source, labels), target)`. For the paper's schedule over a run of `steps`, pass
    `strength=schedules.sigmoid_ramp(1.0, steps)`.
    """
    check_names(options)

    def both_losses(ctx: Context, batch: Any) -> dict[str, Tensor]:
        labelled, target = pair(batch, _FORM)
        source, labels = pair(labelled, _FORM)
        features = [run(ctx, "encoder", rows) if count(rows) else None for rows in (source, target)]
        domain_loss = losses.minimax.critic(*domain_scores(ctx, *features))
        encoder_loss = -ctx.variable("strength") * domain_loss
        if features[0] is not None:
            class_error = F.cross_entropy(run(ctx, "head", features[0]), labels)
            ctx.log(class_error=class_error)
            encoder_loss = encoder_loss + class_error
        return {"encoder": encoder_loss, "critic": domain_loss}

    return Game(
        {"encoder": encoder, "critic": critic, "head": head},
        {
            "encoder": Player(("encoder", "head"), encoder_optimizer),
            "critic": Player("critic", critic_optimizer),
        },
        [Phase("both", both_losses, ("encoder", "critic"))],
        variables={"strength": strength},
        check_batch=lambda ctx, batch: check_labelled(ctx, *pair(pair(batch, _FORM)[0], _FORM)),
        **options,
    )
