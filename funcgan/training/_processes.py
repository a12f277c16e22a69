"""What the ranks of a run must agree on, and the signals that stop them."""

import contextlib
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import NoReturn, TypeVar, cast

import torch
import torch.distributed as dist

from funcgan.errors import FuncganError

T = TypeVar("T")

_ECHO_SECONDS = 1.0  # Launchers pass on a Ctrl-C that the terminal has already delivered.
_VOTE_SECONDS = 1.0  # torchrun kills the ranks 30 s after it has signalled them.
_MAX_GAP = 10


def on_first(function: Callable[[], T], ranks: int) -> T:
    """Runs `function` on rank 0 alone. Every rank gets its result, or raises its error."""
    if ranks == 1:
        return function()
    outcome: list[object] = [None, None]
    if dist.get_rank() == 0:
        try:
            outcome[0] = function()
        except FuncganError as error:
            outcome[1] = error
    dist.broadcast_object_list(outcome, 0)
    if isinstance(outcome[1], FuncganError):
        raise outcome[1]
    return cast(T, outcome[0])


def from_all(value: T, ranks: int) -> list[T]:
    values = [value] * ranks
    if ranks > 1:
        dist.all_gather_object(values, value)
    return values


class Votes:
    """The ranks' votes on stopping. Each waits for the device, so quick steps share one."""

    def __init__(self, device: torch.device) -> None:
        self.gap = 1  # Steps until the next vote.
        self._device, self._since = device, time.monotonic()

    def take(self, steps: int, signal: int, failed: bool) -> tuple[int, bool]:
        """After `steps` steps: the signal that any rank has received, and whether any has failed."""
        micros = int((time.monotonic() - self._since) / steps * 1e6) + 1
        shared = torch.tensor([signal, failed, micros], device=self._device)
        dist.all_reduce(shared, dist.ReduceOp.MAX)
        signal, any_failed, micros = shared.tolist()
        # It grows by one at most: a few quick steps say little of a phase that has not yet been due.
        self.gap = max(1, min(self.gap + 1, _MAX_GAP, int(_VOTE_SECONDS * 1e6 / micros)))
        self._since = time.monotonic()
        return signal, bool(any_failed)


@contextlib.contextmanager
def reporting_lost_ranks(ranks: int) -> Iterator[None]:
    """gloo reports a dead peer as a plain RuntimeError."""
    try:
        yield
    except RuntimeError as error:
        is_lost = isinstance(error, dist.DistError) or "gloo" in str(error).lower()
        if ranks == 1 or not is_lost or isinstance(error, FuncganError):
            raise
        raise FuncganError(
            f"Rank {dist.get_rank()} lost contact with another rank, whose own output has the cause. "
            f"The last checkpoint is intact: run the same command to resume. ({str(error).splitlines()[0]})"
        ) from error


@contextlib.contextmanager
def telling_at_once(ranks: int) -> Iterator[None]:
    """Prints an error while `Signals` still holds SIGTERM back. Once one rank has ended, torchrun sends that
    to the others, which may then not live to print a traceback."""
    try:
        with reporting_lost_ranks(ranks):
            yield
    except Exception as error:
        if ranks > 1:
            print(f"funcgan: rank {dist.get_rank()} stops: {error}", file=sys.stderr, flush=True)
        raise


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
            # A DataLoader whose workers die of the same signal raises from this handler, even inside a save.
            if hasattr(signal, "SIGCHLD"):
                self._previous[signal.SIGCHLD] = signal.signal(signal.SIGCHLD, lambda *_: None)
        elif time.monotonic() - self._since > _ECHO_SECONDS:
            self.leave(number)  # A second signal does not wait for a step or a loader that is stuck.

    def leave(self, number: int) -> NoReturn:
        """Ends as the signal would have, after the handler that the program had set for it."""
        if callable(handler := self._previous.get(number)):
            handler(number, None)
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
