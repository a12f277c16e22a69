"""What the ranks of a run must agree on, and the signals that stop them."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist

from funcgan.errors import FuncganError

T = TypeVar("T")

_ECHO_SECONDS = 1.0  # Launchers pass on a Ctrl-C that the terminal has already delivered.


def on_first(function: Callable[[], T], ranks: int) -> T:
    """Runs `function` on rank 0 alone. Every rank gets its result, or raises its error."""
    if ranks == 1:
        return function()
    outcome: list[Any] = [None, None]
    if dist.get_rank() == 0:
        try:
            outcome[0] = function()
        except FuncganError as error:
            outcome[1] = error
    dist.broadcast_object_list(outcome, 0)
    if outcome[1] is not None:
        raise outcome[1]
    return outcome[0]


def highest(value: int, device: torch.device) -> int:
    shared = torch.tensor(value, device=device)
    dist.all_reduce(shared, dist.ReduceOp.MAX)
    return int(shared)


@contextlib.contextmanager
def reporting_lost_ranks(ranks: int) -> Iterator[None]:
    """gloo reports a dead peer as a plain RuntimeError."""
    try:
        yield
    except RuntimeError as error:
        if ranks == 1 or not (isinstance(error, dist.DistError) or "gloo" in str(error).lower()):
            raise
        raise FuncganError(
            f"Rank {dist.get_rank()} lost contact with another rank, whose own output has the cause. "
            f"The last checkpoint is intact: run the same command to resume. ({str(error).splitlines()[0]})"
        ) from error


class Signals:
    """Holds SIGTERM and Ctrl-C back until the state is saved."""

    def __init__(self) -> None:
        self.received = 0
        self._since = 0.0
        self._previous: dict[int, Callable[..., object] | int | None] = {}

    def __enter__(self) -> "Signals":
        if threading.current_thread() is threading.main_thread():
            self._previous = {n: signal.signal(n, self._note) for n in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, frame: object) -> None:
        if not self.received:
            self.received, self._since = number, time.monotonic()
        elif time.monotonic() - self._since > _ECHO_SECONDS:
            self.leave(number)  # A second signal does not wait for a step or a loader that is stuck.

    def leave(self, number: int) -> NoReturn:
        """Ends as the signal would have, after the handler that the program had set for it."""
        if callable(handler := self._previous.get(number)):
            handler(number, None)
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
