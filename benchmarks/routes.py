"""The ways of training one workload, and the check that they all compute the same update."""

import functools
import statistics
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import measure
import torch
from by_hand import N_CRITIC, HingeLoop, StyleLoop, WganLoop
from torch import Tensor, nn
from workloads import Workload, build

import funcgan as fg
from funcgan._engine.game import runner_of

NEVER = 10**9  # As n_critic: a step is then the critic's update alone.
Update = dict[str, tuple[Tensor, Tensor]]  # By net: the change in its parameters, and Adam's first moment.


def flat(tensors: Any) -> Tensor:
    return torch.cat([leaf.detach().flatten() for leaf in fg.tree.leaves(tensors)])


def hinge_game(workload: Workload, generator: nn.Module, critic: nn.Module, **options: Any) -> fg.Game:
    def samples(ctx: fg.Context, batch: Any) -> tuple[Tensor, Tensor]:
        shared = ctx.shared()
        inputs, real = (
            batch if workload.distance else (shared.normal(len(batch), *workload.latent_shape), batch)
        )
        return real, shared.net("generator")(inputs)

    def critic_loss(ctx: fg.Context, batch: Any) -> dict[str, Tensor]:
        (real, fake), score = samples(ctx, batch), ctx.net("critic")
        if workload.one_pass:
            scores, gradients = fg.jacobians.scores_and_gradients(score, real)
            loss = fg.losses.hinge.critic(scores, score(fake))
            return {"critic": loss + fg.penalties.squared_norm(gradients)}
        loss = fg.losses.hinge.critic(score(real), score(fake))
        return {"critic": loss + fg.penalties.r1(score, real) if workload.r1 else loss}

    def generator_loss(ctx: fg.Context, batch: Any) -> dict[str, Tensor]:
        real, fake = samples(ctx, batch)
        loss = -ctx.net("critic")(fake).mean()
        return {"generator": loss + 10 * workload.distance(fake, real) if workload.distance else loss}

    nets = {"generator": generator, "critic": critic}
    players = {name: fg.Player(name, fg.optim.adam(2e-4, (0.5, 0.999))) for name in nets}
    phases = [fg.Phase("critic", critic_loss, "critic"), fg.Phase("generator", generator_loss, "generator")]
    return fg.Game(nets, players, phases, **options)


class Funcgan:
    """Through the public `game.step`. Only a graph's first call is checked: `overhead.py` times the rest."""

    def __init__(
        self, workload: Workload, device: torch.device, n_critic: int = N_CRITIC, **options: Any
    ) -> None:
        generator: Any
        generator, critic, self.real = build(workload, device)
        self.device = device
        if workload.method == "hinge":
            self.game = hinge_game(workload, generator, critic, **options)
        elif workload.method == "stylegan2":
            nets = (generator.mapping, generator.synthesis, critic)
            self.game = fg.recipes.stylegan2(*nets, workload.latent_shape, **options)
        else:
            self.game = fg.recipes.wgan_gp(
                generator, critic, workload.latent_shape, n_critic=n_critic, **options
            )
        self.state = self.game.init()
        self.compiler = runner_of(self.game).compiler
        self.compiler.checks_again = False

    def step(self) -> None:
        self.state, _ = self.game.step(self.state, self.real)

    def cycle(self) -> None:
        for _ in range(self.game.cycle):
            self.step()

    def from_scratch(self, steps: int) -> None:
        self.state = self.game.init()
        for _ in range(steps):
            self.step()

    def update(self, steps: int) -> Update:
        start = self.game.init()
        self.from_scratch(steps)
        return {
            net: (flat(params) - flat(start.params[net]), flat(self.state.optimizers[net]["mean"]))
            for net, params in self.state.params.items()
        }

    def phases_beside(self, theirs: "ByHand") -> list[dict[str, Any]]:
        phases = {
            name: functools.partial(update, theirs.real) for name, update in theirs.loop.phases().items()
        }
        loop = {
            name: statistics.median(times)
            for name, times in measure.interleaved(phases, self.device, 5).items()
        }
        own = fg.profile(self.game, self.state, self.real, repeats=5)
        return [
            {
                "phase": name,
                "loop ms": 1e3 * loop[name],
                "compiled ms": 1e3 * own[name],
                "speed-up": loop[name] / own[name],
                "multiple of the generator phase": own[name] / own["generator"],
            }
            for name in own
        ]


class ByHand:
    def __init__(
        self, workload: Workload, device: torch.device, channels_last: bool = False, **options: Any
    ) -> None:
        generator, critic, self.real = build(workload, device)
        if channels_last:
            layout: Any = {"memory_format": torch.channels_last}
            generator, critic = generator.to(**layout), critic.to(**layout)
            self.real = fg.tree.map(lambda images: images.contiguous(**layout), self.real)
        loops: dict[str, tuple[Any, int]] = {
            "wgan_gp": (WganLoop, N_CRITIC),
            "stylegan2": (StyleLoop, 16),
            "hinge": (functools.partial(HingeLoop, r1=workload.r1, distance=workload.distance), 1),
        }
        kind, self._steps = loops[workload.method]
        self.loop = kind(generator, critic, workload.latent_shape, **options)

    def step(self) -> None:
        self.loop.critic_update(self.real)

    def cycle(self) -> None:
        self.run(self._steps)

    def run(self, steps: int) -> None:
        for _ in range(steps):
            self.loop.step(self.real)

    def update(self, steps: int, draws: list[Tensor]) -> Update:
        params = {net: list(getattr(self.loop, net).parameters()) for net in ("generator", "critic")}
        start = {net: flat(held) for net, held in params.items()}
        remaining = iter(draws)
        with ExitStack() as stack:
            for name in ("randn", "rand", "randint"):
                stack.enter_context(mock.patch.object(torch, name, lambda *args, **kwargs: next(remaining)))
            self.run(steps)
        moments = {net: getattr(self.loop, f"{net}_optimizer").state for net in params}
        return {
            net: (flat(held) - start[net], flat([moments[net][param]["exp_avg"] for param in held]))
            for net, held in params.items()
        }


def channels_last_is_faster(workload: Workload, device: torch.device, **options: Any) -> bool:
    if len(workload.sample_shape) != 3:
        return False
    loops = {str(last): ByHand(workload, device, last, **options) for last in (False, True)}
    times = measure.interleaved({name: functools.partial(x.run, 1) for name, x in loops.items()}, device, 5)
    return statistics.median(times["True"]) < statistics.median(times["False"])


@contextmanager
def recorded_draws() -> Iterator[list[Tensor]]:
    draws: list[Tensor] = []

    def recording(draw: Any) -> Any:
        def call(*args: Any) -> Tensor:
            draws.append(draw(*args))
            return draws[-1]

        return call

    with ExitStack() as stack:
        for name in ("normal", "uniform", "randint"):
            stack.enter_context(mock.patch.object(fg.random, name, recording(getattr(fg.random, name))))
        yield draws


def check_same(name: str, update: Update, reference: Update, half: bool = False) -> float:
    """The largest relative difference, in the changes of the parameters and in the moments.

    Adam's first steps are signs, which rounding can flip near zero, so each change is weighted by its moment.
    """
    errors = []
    for net, (change, moment) in reference.items():
        for own, expected in ((update[net][0] * moment, change * moment), (update[net][1], moment)):
            errors.append(((own - expected).norm() / expected.norm()).item())
    if not all(error < (0.5 if half else 0.02) for error in errors):
        raise SystemExit(f"{name} does not compute the hand-written loop's update: relative errors {errors}.")
    return max(errors)
