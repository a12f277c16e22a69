"""The plain data from which a game is put together."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

import torch
from torch import Tensor

from funcgan import _checks
from funcgan._model import Model
from funcgan.errors import InputError
from funcgan.optim import Optimizer
from funcgan.schedules import Schedule

Losses = Mapping[str, Tensor]
Info = dict[str, Tensor]
LossFunction = Callable[[Any, Any], Losses]

PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


def names(value: str | Sequence[str]) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else tuple(value)


@dataclass(frozen=True)
class Player:
    """One optimiser, and the name or names of the nets that it trains."""

    nets: str | Sequence[str]
    optimizer: Optimizer

    def __post_init__(self) -> None:
        if not isinstance(self.optimizer, Optimizer):
            raise InputError(
                f"Expected a funcgan optimiser, got {type(self.optimizer).__name__}. "
                "Use funcgan.optim.adam(lr) or the like, which takes no parameters."
            )


@dataclass(frozen=True)
class Phase:
    """`loss(ctx, batch) -> {player: scalar}`, run on the steps where `step % every == offset`.

    Its players update simultaneously, each on its own loss. A player that the loss leaves out stays put.
    """

    name: str
    loss: LossFunction
    players: str | Sequence[str]
    _: KW_ONLY
    every: int = 1
    offset: int = 0

    def __post_init__(self) -> None:
        if not callable(self.loss):
            raise InputError(f"The loss of phase {self.name!r} must be a function, not {self.loss!r}.")
        if not names(self.players):
            raise InputError(f"Phase {self.name!r} needs at least one player to update.")
        _checks.whole("every", self.every)
        _checks.whole("offset", self.offset, least=0)
        if self.offset >= self.every:
            raise InputError(f"Phase {self.name!r} would never run: offset must be below every={self.every}.")


@dataclass(frozen=True)
class Ema:
    """An exponential moving average of a net's parameters. Its buffers are copied, not averaged.

    `half_life` counts the steps on which the net is updated. With `ramp_up`, the half-life is at most that
    share of the steps so far, so the random start is soon forgotten.
    """

    half_life: float = 500.0
    ramp_up: float | None = 0.05

    def __post_init__(self) -> None:
        _checks.within("half_life", self.half_life, low=1e-9)
        if self.ramp_up is not None:
            _checks.within("ramp_up", self.ramp_up, low=1e-9)


@dataclass(frozen=True)
class Rules:
    """A game's fixed definition, as its pure functions see it."""

    models: dict[str, Model]
    players: dict[str, Player]
    schedules: dict[str, Schedule]
    half: torch.dtype | None
    world_size: int
    audited: set[str] = field(default_factory=set)  # Phases whose autograd graph has been checked.

    def owner(self, net: str) -> str | None:
        return next((name for name, player in self.players.items() if net in names(player.nets)), None)

    def trained(
        self, player: str, params: Callable[[str], dict[str, Tensor]]
    ) -> dict[str, dict[str, Tensor]]:
        """The tree that `player`'s optimiser sees: its nets' parameters, less the frozen ones."""
        return {
            net: {name: params(net)[name] for name in self.models[net]._trainable}
            for net in names(self.players[player].nets)
        }
