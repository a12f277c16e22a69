"""Many runs of one game as a single vectorised step."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from funcgan import tree
from funcgan._engine.game import Game
from funcgan._engine.parts import Info
from funcgan._engine.stage import EmaStage, PhaseStage
from funcgan._engine.state import State
from funcgan.errors import InputError


def _member(states: State, index: int) -> State:
    return tree.map(lambda leaf: leaf[index], states)


class _Mapped:
    """A stage over stacked states: `vmap` of its graph when compiled, and a plain loop when not."""

    def __init__(self, stage: PhaseStage | EmaStage, game: Game, own_batches: bool) -> None:
        self.name, self.due = stage.name, stage.due
        self.run = functools.partial(self._loop, stage.run, own_batches)
        mapped = (True, own_batches, False, False)
        self.compiled = game._compiler.wrap(f"the sweep of {stage.name!r}", stage.traced, self.run, mapped)

    @staticmethod
    def _loop(run: Callable[..., Any], own_batches: bool, states: State, batch: Any, *clock: Tensor) -> Any:
        return tree.stack(
            [
                run(_member(states, index), _member(batch, index) if own_batches else batch, *clock)
                for index in range(len(states.key))
            ]
        )


class Sweep:
    """Trains states that differ in seed, weights or settings side by side. Members never interact.

    All members see the same batch, unless `own_batches`: then a batch has a first axis over members.
    """

    def __init__(self, game: Game, *, own_batches: bool = False) -> None:
        if game._accumulate > 1 or game._rules.world_size > 1:
            raise InputError(
                "A sweep runs whole batches in one process. Use accumulate=1 and distributed=False."
            )
        self._own_batches = own_batches
        self._runner = game._new_runner(
            [_Mapped(stage, game, own_batches) for stage in game._stages], self._first
        )

    def init(self, states: Sequence[State]) -> State:
        """One state whose tensors have a first axis over `states`."""
        if len({state.step for state in states}) != 1:
            raise InputError("A sweep needs at least one state, and all of them at the same step.")
        return tree.stack(states)

    def step(self, states: State, batch: Any) -> tuple[State, Info]:
        """As `Game.step`. Each value of `info` has one element a member."""
        return self._runner.step(states, batch)

    def member(self, states: State, index: int) -> State:
        """One member's own state, which the game can go on with."""
        return tree.map(torch.clone, _member(states, index))

    def summarize(self, info: Info) -> dict[str, dict[str, float]]:
        """Each value's `mean` and `std` over its finite members, and the count that has `diverged`."""
        summary = {}
        for name, values in info.items():
            finite = values[values.isfinite()].double()
            spread = finite.std().item() if len(finite) > 1 else float("nan")
            summary[name] = {
                "mean": finite.mean().item(),
                "std": spread,
                "diverged": len(values) - len(finite),
            }
        return summary

    def _first(self, states: State, batch: Any) -> tuple[State, Any]:
        if states.key.ndim != 1:
            raise InputError("A sweep steps stacked states. Start with states = sweep.init([state, ...]).")
        if self._own_batches and any(leaf.shape[:1] != states.key.shape for leaf in tree.leaves(batch)):
            raise InputError(
                f"With own_batches=True, a batch needs a first axis of {len(states.key)} members."
            )
        return _member(states, 0), _member(batch, 0) if self._own_batches else batch
