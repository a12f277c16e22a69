"""A critic under any loss and any list of penalties."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from funcgan import Context, Phase, optim, penalties
from funcgan.errors import InputError
from funcgan.recipes._adversaries import Adversaries, Labels, Losses, Scores
from funcgan.recipes._options import Penalty
from funcgan.schedules import Hyper

Generate = Callable[[Context, int, Labels], Tensor]


class PenalisedCritic:
    """`loss.critic(D(real), D(fake)) + sum(weight * penalty)`. A lazy penalty has a phase of its own."""

    def __init__(self, pair: Adversaries, terms: Sequence[Penalty], generate: Generate | None = None) -> None:
        if not isinstance(terms, Sequence) or not all(isinstance(term, Penalty) for term in terms):
            raise InputError(f'penalties must be a list such as [Penalty("r1", 0.5)], not {terms!r}.')
        if len({term.name for term in terms}) < len(terms):
            raise InputError("Two penalties have the same name. Give one of them another with name=.")
        self.pair, self._generate = pair, generate or pair.generate
        self.variables: dict[str, Hyper] = {f"{term.name}_weight": term.weight for term in terms}
        self._always = [term for term in terms if term.every == 1]
        self._lazy = [term for term in terms if term.every > 1]

    def loss(self, ctx: Context, real: Tensor, fake: Tensor, labels: Labels) -> tuple[Tensor, Scores, Scores]:
        """The loss, and the real and fake scores. R1 and R2 reuse the scores' forward pass."""
        pair, kinds = self.pair, [term.kind for term in self._always]
        sides = {"r1": (real, pair.view(ctx)), "r2": (fake, pair.view(ctx))}
        scores, slopes = {}, {}
        for kind, (samples, view) in sides.items():
            if kind in kinds:
                scores[kind], slopes[kind] = pair.score_and_slope(ctx, samples, labels, view)
            else:
                scores[kind] = pair.score(ctx, samples, labels, view)
        pair.observe(ctx, scores["r1"], scores["r2"])
        total = pair.loss.critic(scores["r1"], scores["r2"])
        for term in self._always:
            if isinstance(term.kind, str) and term.kind in slopes:
                value = slopes[term.kind]
            else:
                value = self._between(ctx, term, labels, *(view(samples) for samples, view in sides.values()))
            total = total + _weighted(ctx, term, value)
        return total, scores["r1"], scores["r2"]

    def phases(self) -> list[Phase]:
        lazy = (
            Phase(x.name, functools.partial(self._lazy_phase, x), "critic", every=x.every) for x in self._lazy
        )
        return [Phase("critic", self._main_phase, "critic"), *lazy]

    def corrected(self, optimizer: optim.AnyOptimizer) -> optim.Optimizer:
        return optim.lazy(optimizer, *(term.every for term in self._lazy))

    def _main_phase(self, ctx: Context, batch: Any) -> Losses:
        real, labels = self.pair.split(batch)
        return {"critic": self.loss(ctx, real, self._generate(ctx, len(real), labels), labels)[0]}

    def _lazy_phase(self, term: Penalty, ctx: Context, batch: Any) -> Losses:
        pair = self.pair
        real, labels = pair.split(batch)
        fake = real if term.kind in ("r1", "dragan") else self._generate(ctx, len(real), labels)
        if term.kind in ("r1", "r2"):
            value = pair.score_and_slope(ctx, fake, labels, pair.view(ctx))[1]
        else:
            fake = fake if fake is real else pair.view(ctx)(fake)
            value = self._between(ctx, term, labels, pair.view(ctx)(real), fake)
        return {"critic": term.every * _weighted(ctx, term, value)}

    def _between(self, ctx: Context, term: Penalty, labels: Labels, real: Tensor, fake: Tensor) -> Tensor:
        """A penalty that is taken on, or between, the samples as the critic sees them."""
        critic = self.pair.critic(ctx)
        if callable(term.kind):
            return term.kind(ctx, lambda inputs: critic(inputs, *labels), real, fake)
        mix, per_sample = ctx.uniform(len(real)), self.pair.per_sample
        if term.kind == "dragan":
            return penalties.dragan(
                critic, real, ctx.uniform(*real.shape), mix, args=labels, per_sample=per_sample
            )
        return penalties.gradient_penalty(
            critic, real, fake, mix, one_sided=term.kind == "one_sided", args=labels, per_sample=per_sample
        )


def _weighted(ctx: Context, term: Penalty, value: Tensor) -> Tensor:
    ctx.log(**{term.name: value})
    return ctx.variable(f"{term.name}_weight") * value
