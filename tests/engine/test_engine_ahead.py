"""Differentiating through updates, and two games with closed-form trajectories."""

import math

import pytest
import torch
from engine.plain import F64, mlp, randn, train
from torch import nn

import funcgan as fg
from funcgan import optim
from funcgan.testing import assert_trees_close

OPTIMIZERS = {
    "sgd": optim.sgd(0.1),
    "nesterov": optim.sgd(0.1, momentum=0.9, nesterov=True),
    "rmsprop": optim.rmsprop(0.02, momentum=0.5, eps=1e-3),
    "adam": optim.adam(0.05, eps=1e-3),
    "adamw": optim.adamw(0.05, eps=1e-3, weight_decay=0.1),
    "clipped": optim.clip_by_norm(optim.sgd(0.5), 0.1),
}


@pytest.mark.parametrize("learner", ["outer", "inner"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_the_gradient_through_updates_equals_finite_differences(name, learner, compile):
    """The outer net shapes the inner one's loss; the inner net's own gradient is as in meta-learning."""

    def response(ctx, x):
        return {"mover": ctx.net("inner")(ctx.net("outer")(x)).sub(1).square().mean()}

    def loss(ctx, x):
        future = ctx.ahead(response, x, "mover", steps=3)
        return {"reader" if learner == "outer" else "mover": future.net("inner")(x).sin().mean()}

    recorded = optim.Optimizer(
        lambda params: {"own": OPTIMIZERS[name].init(params), "seen": params},
        lambda found, state, params: (
            (result := OPTIMIZERS[name].update(found, state["own"], params))[0],
            {"own": result[1], "seen": found},
        ),
    )
    player = "reader" if learner == "outer" else "mover"
    players = {"reader": fg.Player("outer", recorded), "mover": fg.Player("inner", recorded)}
    nets = {"outer": mlp(2, 2), "inner": mlp(2, 1)}
    game, x = fg.Game(nets, players, [fg.Phase("p", loss, player)], compile=compile), randn(5, 2)
    state, _ = train(game, [x])  # Moments that are not zero.
    direction = fg.tree.map(torch.randn_like, state.params[learner])

    def value(shift):
        moved = fg.tree.map(lambda param, d: param + shift * d, state.params[learner], direction)
        return game.step(state.replace(params=state.params | {learner: moved}), x)[1]["p/loss"]

    gradient = game.step(state, x)[0].optimizers[player]["seen"][learner]
    slope = sum((gradient[key] * direction[key]).sum() for key in direction)
    assert abs(slope) > 1e-5
    assert_trees_close(slope, (value(1e-6) - value(-1e-6)) / 2e-6, rtol=1e-5)


class Point(nn.Module):
    """A generator of one point."""

    def __init__(self):
        super().__init__()
        self.at = nn.Parameter(torch.ones(1, dtype=F64))

    def forward(self, latents):
        return self.at.expand(len(latents), 1)


def dirac_field(theta, psi, gamma):
    slope = 1 / (1 + math.exp(-theta * psi))
    return psi * slope, -theta * slope - gamma * psi


@pytest.mark.parametrize(
    ("game_name", "order", "gamma", "converges"),
    [
        ("bilinear", "simultaneous", 0.0, False),
        ("bilinear", "extragradient", 0.0, True),
        ("bilinear", "simultaneous", 1.0, True),
        ("dirac", "simultaneous", 0.0, False),
        ("dirac", "extragradient", 0.0, True),
        ("dirac", "simultaneous", 1.0, True),
    ],
)
def test_closed_form_trajectories(game_name, order, gamma, converges, compile):
    critic, rate = nn.Linear(1, 1, bias=False).double(), 0.6
    nn.init.ones_(critic.weight)
    game = fg.recipes.gan(
        Point(),
        critic,
        (1,),
        loss=fg.losses.wasserstein if game_name == "bilinear" else fg.losses.minimax,
        penalties=[fg.recipes.Penalty("r1", gamma / 2)] if gamma else [],
        order=order,
        generator_optimizer=optim.sgd(rate),
        critic_optimizer=optim.sgd(rate),
        compile=compile,
    )

    def moved(start, at):
        velocity = dirac_field(*at, gamma) if game_name == "dirac" else (at[1], -at[0] - gamma * at[1])
        return start[0] + rate * velocity[0], start[1] + rate * velocity[1]

    state, point = game.init(), (1.0, 1.0)
    for _ in range(50):
        state, _ = game.step(state, torch.zeros(1, 1, dtype=F64))
        point = moved(point, moved(point, point) if order == "extragradient" else point)
        found = state.params["generator"]["at"].item(), state.params["critic"]["weight"].item()
        assert found == pytest.approx(point, rel=1e-9, abs=1e-12)
    assert math.hypot(*found) < 0.3 if converges else math.hypot(*found) > 2
