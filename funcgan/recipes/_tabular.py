"""New rows of a table: a relativistic GAN with R1 and R2 (Huang et al., 2024) on hard Gumbel choices."""

from collections.abc import Sequence
from functools import partial
from itertools import groupby
from typing import Unpack

import torch
from einops import rearrange
from torch import Tensor

from funcgan import (
    Context,
    Ema,
    Game,
    Latents,
    Phase,
    Player,
    losses,
    nets,
    optim,
    penalties,
    schedules,
)
from funcgan._base import checks
from funcgan.data import Columns, Records
from funcgan.errors import InputError
from funcgan.jacobians import scores_and_gradients
from funcgan.recipes._options import GameOptions, Term, check_names
from funcgan.recipes._table_game import BUILT, FitsOldWeights, TableGame
from funcgan.recipes._terms import Terms


def tabular(
    records: Records,
    *,
    steps: int = 10_000,
    width: int = 256,
    lr: float = 5e-3,
    gamma: float | None = None,
    share_weight: float = 1.0,
    device: torch.device | str = "cpu",
    terms: Sequence[Term] = (),
    **options: Unpack[GameOptions],
) -> Game:
    """A GAN of two MLPs that learns the rows of a table.

    After training, `records.columns.sample` makes new rows with the generator.

    Args:
        records: The table. Train on `funcgan.data.Batches` of it. If it was made without `rules=` and has
            not been used yet, its rules are found now, which changes its `shape` and `columns` in place.
        steps: The number of steps over which the learning rate falls to a tenth.
        width: Units in each hidden layer.
        lr: Adam's initial learning rate, for both nets.
        gamma: The weight of R1 and R2. By default 300 / rows, kept from 0.03 to 1, so that a small table is
            not learned by heart.
        share_weight: The weight of the term that gives each category its real share.
        device: Where the nets are put.
        terms: Further terms of the generator's loss, on encoded rows.
        **options: `precision`, `compile`, `accumulate`, `distributed` and `copy`, as `Game` takes them.
    """
    if not isinstance(records, Records):
        raise InputError(f"tabular takes funcgan.data.Records(table), not a {type(records).__name__}.")
    check_names(options)
    gamma = min(max(300 / len(records), 0.03), 1.0) if gamma is None else gamma
    for name, value in (("gamma", gamma), ("share_weight", share_weight)):
        checks.within(name, value)
    records.find_rules()

    def new_generator() -> nets.MLPGenerator:
        return nets.MLPGenerator(records.shape, records.columns.latent_size, width=width, tanh=False)

    def build() -> Game:
        columns, extra = records.columns, Terms(terms)
        # As a variable, the version is in every state and checkpoint. Those of the first encoding have none.
        version = {"encoding_version": records.encoding_version} if records.encoding_version > 1 else {}
        adam = optim.adam(schedules.cosine(lr, lr / 10, steps), (0.0, 0.99))
        generator = new_generator().to(device)
        generator.register_load_state_dict_pre_hook(FitsOldWeights(records, new_generator))
        critic = nets.MLPCritic(records.shape, width=width).to(device)
        return TableGame(
            nets=extra.with_nets({"generator": generator, "critic": critic}),
            players={name: Player(name, adam) for name in ("generator", "critic")},
            phases=[Phase("both", partial(_losses, columns, extra), ("generator", "critic"))],
            variables=extra.with_weights({"gamma": gamma, "share_weight": share_weight, **version}),
            ema={"generator": Ema()},
            latents=Latents((columns.latent_size,)),
            **options,
        )

    def build_again() -> Game:
        with torch.random.fork_rng(devices=[]):
            torch.set_rng_state(first_draws)
            return build()

    first_draws = torch.get_rng_state()
    game = build()
    BUILT[game] = records, build_again
    return game


def _losses(columns: Columns, terms: Terms, ctx: Context, real: Tensor) -> dict[str, Tensor]:
    count, slots = len(real), sum(columns.sizes)
    outputs = ctx.net("generator")(ctx.normal(count, columns.latent_size)).to(real.dtype)
    gumbel = -(-ctx.uniform(count, slots).clamp_min(1e-9).log()).log()
    chances, choices = _choose(outputs[:, :slots], gumbel, columns.sizes)
    fake = torch.cat([choices, outputs[:, slots:] * choices[:, list(columns.gates)]], 1)

    scores, gradients = scores_and_gradients(ctx.net("critic"), torch.cat([real, fake]))
    penalty = penalties.squared_norm(gradients)  # (R1 + R2) / 2
    # The critic seldom sees a rare category, so a cross-entropy holds each one at its share.
    share_error = -(real[:, :slots].mean(0) * (chances.mean(0) + 1e-9).log()).sum()
    ctx.log(penalty=penalty, share_error=share_error)
    critic_loss = losses.relativistic.critic(*scores.chunk(2)) + ctx.variable("gamma") * penalty
    loss = losses.relativistic.generator(*scores.chunk(2)) + ctx.variable("share_weight") * share_error
    return {"critic": critic_loss, "generator": terms.added_to(loss, ctx, real, fake)}


def _choose(logits: Tensor, gumbel: Tensor, sizes: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Each block's probabilities, and a one-hot draw from them that has the Gumbel softmax's gradient."""
    chances, choices, start = [], [], 0
    for size, blocks in groupby(sizes):
        end = start + sum(blocks)
        clean, noise = (
            rearrange(x[:, start:end], "n (block k) -> n block k", k=size) for x in (logits, gumbel)
        )
        soft = (clean + noise).softmax(2)
        hard = (soft == soft.amax(2, keepdim=True)).to(soft.dtype)
        chances.append(clean.softmax(2).flatten(1))
        choices.append((hard + (soft - soft.detach())).flatten(1))
        start = end
    return torch.cat(chances, 1), torch.cat(choices, 1)
