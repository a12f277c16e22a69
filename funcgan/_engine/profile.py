"""Times each phase truthfully, also on a device that works asynchronously."""

import statistics
import time
from typing import Any

import torch

from funcgan import _checks
from funcgan._engine.game import Game
from funcgan._engine.state import State


def profile(game: Game, state: State, batch: Any, *, repeats: int = 10) -> dict[str, float]:
    """The median seconds of one run of each phase and moving average. Nothing is trained.

    The device is drained before and after each, so queued work is charged to the phase that queued it.
    """
    _checks.whole("repeats", repeats)
    device = state.key.device

    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    game.prepare(state, batch)
    seconds: dict[str, list[float]] = {stage.name: [] for stage in game._stages}
    for _ in range(repeats + 1):
        for stage in game._stages:
            start = now()
            state, _info = game._runner.run([stage], state, batch, state.step)
            seconds[stage.name].append(now() - start)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}
