"""What the generator recipes share: conditioning, augmentation, penalties, and the game around them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from funcgan import (
    Context,
    Game,
    Latents,
    Phase,
    Player,
    augment,
    jacobians,
    losses,
    optim,
    penalties,
)
from funcgan.errors import InputError
from funcgan.recipes._batch_checks import check_against_generator, split_labels
from funcgan.recipes._options import Augment, GeneratorOptions, Penalty, check_names
from funcgan.schedules import Hyper

Labels = tuple[Tensor, ...]  # Empty, or the one extra argument of conditional nets.
Losses = dict[str, Tensor]


class Scores(NamedTuple):
    real: Tensor
    fake: Tensor


def _scores(outputs: Any) -> Tensor:
    if not isinstance(outputs, Tensor):
        raise InputError(
            f"The critic returns a {type(outputs).__name__}, not a tensor of scores. "
            "Say which output is the score with funcgan.pick(critic, index_or_key)."
        )
    return outputs


class Duel:
    """The critic's side of a game between the nets "generator" and "critic"."""

    def __init__(
        self,
        latents: Latents,
        loss: losses.Loss,
        terms: Sequence[Penalty],
        per_sample: bool,
        options: GeneratorOptions,
    ) -> None:
        if not isinstance(loss, losses.Loss):
            raise InputError(
                f"loss must be a funcgan.losses.Loss, such as funcgan.losses.hinge, not {loss!r}."
            )
        if not isinstance(terms, Sequence) or not all(isinstance(term, Penalty) for term in terms):
            raise InputError(f'penalties must be a list such as [Penalty("r1", 0.5)], not {terms!r}.')
        if not isinstance(options.get("augment"), Augment | None):
            raise InputError(
                f"augment takes a funcgan.recipes.Augment(strength), not {options['augment']!r}."
            )
        if len({term.name for term in terms}) < len(terms):
            raise InputError("Two penalties have the same name. Give one of them another with name=.")
        check_names(options, GeneratorOptions)
        self.latents, self.loss, self._terms, self._per_sample = latents, loss, terms, per_sample
        self._options: dict[str, Any] = dict(options)
        self._ema, self._augment = self._options.pop("ema", None), self._options.pop("augment", None)

    def split(self, batch: Any) -> tuple[Tensor, Labels]:
        return split_labels(batch, self.latents.classes)

    def draw(self, ctx: Context, count: int) -> Tensor:
        return self.latents.draw(ctx.key(), count, ctx.dtype)

    def generate(self, ctx: Context, count: int, labels: Labels) -> Tensor:
        return ctx.net("generator")(self.draw(ctx, count), *labels)

    def critic_loss(self, ctx: Context, real: Tensor, fake: Tensor, labels: Labels) -> tuple[Tensor, Scores]:
        """With the penalties that are not lazy. R1 and R2 reuse the scores' forward pass."""
        terms = [term for term in self._terms if term.every == 1]
        kinds, critic = [term.kind for term in terms], ctx.net("critic")
        real, fake = self._augmented(ctx, real), self._augmented(ctx, fake)
        reused: dict[Any, Tensor] = {}

        def score(kind: str, inputs: Tensor) -> Tensor:
            if kind not in kinds:
                return _scores(critic(inputs, *labels))
            found = jacobians.scores_and_gradients(critic, inputs, args=labels, per_sample=self._per_sample)
            reused[kind] = penalties.squared_norm(found[1])
            return found[0]

        scores = Scores(score("r1", real), score("r2", fake))
        total = self.loss.critic(*scores)
        self._adapt_augmentation(ctx, scores)
        if self.loss is losses.wasserstein:
            ctx.log(wasserstein=-total)
        else:
            ctx.log(real_score=scores.real.mean(), fake_score=scores.fake.mean())
        for term in terms:
            value = reused[term.kind] if term.kind in reused else self._penalty(ctx, term, real, fake, labels)
            total = total + self._weighted(ctx, term, value)
        return total, scores

    def score(self, ctx: Context, samples: Tensor, labels: Labels) -> Tensor:
        return _scores(ctx.net("critic")(self._augmented(ctx, samples), *labels))

    def generator_loss(self, ctx: Context, real: Tensor, fake: Tensor, labels: Labels) -> Tensor:
        real_scores = self.score(ctx, real, labels) if self.loss.paired else None
        return self.loss.generator(real_scores, self.score(ctx, fake, labels))

    def critic_phases(self, generate: Callable[[Context, int, Labels], Tensor] | None = None) -> list[Phase]:
        """The critic's own phase, then one for each lazy penalty."""
        make = generate or self.generate

        def main(ctx: Context, batch: Any) -> Losses:
            real, labels = self.split(batch)
            return {"critic": self.critic_loss(ctx, real, make(ctx, len(real), labels), labels)[0]}

        def lazy(term: Penalty) -> Phase:
            def loss(ctx: Context, batch: Any) -> Losses:
                real, labels = self.split(batch)
                needs_fakes = term.kind not in ("r1", "dragan")
                fake = self._augmented(ctx, make(ctx, len(real), labels)) if needs_fakes else real
                value = self._penalty(ctx, term, self._augmented(ctx, real), fake, labels)
                return {"critic": term.every * self._weighted(ctx, term, value)}

            return Phase(term.name, loss, "critic", every=term.every)

        return [Phase("critic", main, "critic"), *(lazy(term) for term in self._terms if term.every > 1)]

    def game(
        self,
        nets: Mapping[str, nn.Module],
        generator_optimizer: optim.Optimizer,
        critic_optimizer: optim.Optimizer,
        phases: Sequence[Phase],
        variables: Mapping[str, Hyper] | None = None,
    ) -> Game:
        """Every net but the critic belongs to the player "generator"."""
        variables = {**(variables or {}), **{f"{term.name}_weight": term.weight for term in self._terms}}
        if self._augment is not None:
            variables["augment_strength"] = self._augment.strength
            if self._augment.target is not None:
                variables["augment_sign_sum"] = 0.0
        critic = Player("critic", critic_optimizer)
        intervals = [term.every for term in self._terms if term.every > 1]
        players = {
            "generator": Player([name for name in nets if name != "critic"], generator_optimizer),
            "critic": Player("critic", optim.lazy(critic.optimizer, *intervals)),
        }
        return Game(
            nets,
            players,
            phases,
            variables=variables,
            ema={} if self._ema is None else {"generator": self._ema},
            latents=self.latents,
            check_batch=lambda ctx, batch: check_against_generator(ctx, *self.split(batch), self.latents),
            **self._options,
        )

    def _weighted(self, ctx: Context, term: Penalty, value: Tensor) -> Tensor:
        ctx.log(**{term.name: value})
        return ctx.variable(f"{term.name}_weight") * value

    def _penalty(self, ctx: Context, term: Penalty, real: Tensor, fake: Tensor, labels: Labels) -> Tensor:
        critic = ctx.net("critic")
        shared: dict[str, Any] = {"args": labels, "per_sample": self._per_sample}
        if callable(term.kind):
            return term.kind(ctx, lambda inputs: critic(inputs, *labels), real, fake)
        if term.kind in ("r1", "r2"):
            return penalties.r1(critic, real if term.kind == "r1" else fake, **shared)
        mix = ctx.uniform(len(real))
        if term.kind == "dragan":
            return penalties.dragan(critic, real, ctx.uniform(*real.shape), mix, **shared)
        return penalties.gradient_penalty(
            critic, real, fake, mix, one_sided=term.kind == "one_sided", **shared
        )

    def _augmented(self, ctx: Context, images: Tensor) -> Tensor:
        if self._augment is None:
            return images
        return augment.augment(ctx.key(), images, ctx.variable("augment_strength"), self._augment.kinds)

    def _adapt_augmentation(self, ctx: Context, scores: Scores) -> None:
        policy = self._augment
        if policy is None or policy.target is None:
            return
        # Only some losses put the border between real and fake at zero.
        at_zero = self.loss in (losses.non_saturating, losses.minimax, losses.hinge)
        border = 0 if at_zero else (scores.real.mean() + scores.fake.mean()) / 2
        sign = (scores.real - border).sign().mean()
        # The decision rests on finished steps alone, so all ranks and micro-batches make the same one.
        strength, total = ctx.variable("augment_strength"), ctx.variable("augment_sign_sum")
        due = (ctx.step % policy.every == 0) & (ctx.step > 0)
        adapted = augment.adapt_strength(
            strength, total / policy.every, target=policy.target, step_size=policy.every / policy.ramp_steps
        )
        ctx.set("augment_strength", torch.where(due, adapted, strength))
        ctx.set("augment_sign_sum", torch.where(due, sign, total + sign))
        ctx.log(real_sign=sign, augment_strength=strength)
