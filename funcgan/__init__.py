"""Adversarial training for PyTorch as pure, compiled steps."""

from funcgan import (
    augment,
    data,
    distributed,
    errors,
    jacobians,
    losses,
    metrics,
    nets,
    optim,
    penalties,
    random,
    schedules,
    tree,
)
from funcgan._engine.context import Context
from funcgan._engine.game import Game
from funcgan._engine.parts import Ema, Phase, Player
from funcgan._engine.profile import profile
from funcgan._engine.state import State
from funcgan._engine.sweep import Sweep
from funcgan._latents import Latents
from funcgan._model import Model, pick

# isort: split
# These are built on the names above.
from funcgan import recipes

__all__ = [
    "Context",
    "Ema",
    "Game",
    "Latents",
    "Model",
    "Phase",
    "Player",
    "State",
    "Sweep",
    "pick",
    "profile",
    "augment",
    "data",
    "distributed",
    "errors",
    "jacobians",
    "losses",
    "metrics",
    "nets",
    "optim",
    "penalties",
    "random",
    "recipes",
    "schedules",
    "tree",
]
