"""What the ranks of a run must agree on."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from funcgan.errors import FuncganError

T = TypeVar("T")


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
def reporting_loss(ranks: int) -> Iterator[None]:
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
