"""Plain supervised training, to pretrain an encoder on the source domain."""

from typing import Any, Unpack

import torch.nn.functional as F
from torch import Tensor, nn

from funcgan import Context, Game, Phase, Player, optim
from funcgan.recipes._domains import check_labelled, pair, run
from funcgan.recipes._options import GameOptions, check_names

_FORM = "(rows, labels)"
_ADAM = optim.adam(1e-3)


def classifier(
    encoder: nn.Module,
    head: nn.Module,
    *,
    encoder_optimizer: optim.Optimizer = _ADAM,
    **options: Unpack[GameOptions],
) -> Game:
    """Minimises the cross-entropy of `head(encoder(rows))` on batches of `(rows, labels)`."""
    check_names(options)

    def loss(ctx: Context, batch: Any) -> dict[str, Tensor]:
        rows, labels = pair(batch, _FORM)
        logits = run(ctx, "head", run(ctx, "encoder", rows))
        ctx.log(accuracy=(logits.argmax(1) == labels).float().mean())
        return {"encoder": F.cross_entropy(logits, labels)}

    players = {"encoder": Player(("encoder", "head"), encoder_optimizer)}
    return Game(
        {"encoder": encoder, "head": head},
        players,
        [Phase("encoder", loss, "encoder")],
        check_batch=lambda ctx, batch: check_labelled(ctx, *pair(batch, _FORM)),
        **options,
    )
