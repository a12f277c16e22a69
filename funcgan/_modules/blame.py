"""Finds the submodule in which an error arose."""

import traceback
from collections.abc import Iterable
from operator import attrgetter
from types import FrameType
from typing import Any

from torch import nn

from funcgan.errors import InputError


class Caller(nn.Module):
    """Lets `functional_call`, which knows only `forward`, reach any method. Messages leave it out."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            target = attrgetter(method)(self.net) if method else self.net
        except AttributeError:
            raise InputError(f"It has no method or submodule {method!r}.") from None
        return target(*args, **kwargs)


def innermost(frames: Iterable[tuple[FrameType, int]]) -> str | None:
    """The last module running in `frames`, named from the first: such as `submodule 'blocks.1' (LSTM)`."""
    owners = (frame.f_locals.get("self") for frame, _ in frames)
    called = [owner for owner in owners if isinstance(owner, nn.Module)]
    if not called:
        return None
    root = called[0].net if isinstance(called[0], Caller) else called[0]
    names = {id(layer): name for name, layer in root.named_modules()}
    for layer in reversed(called):
        if id(layer) in names:
            kind = type(layer).__name__
            return f"submodule {names[id(layer)]!r} ({kind})" if names[id(layer)] else kind
    return None


def culprit(error: BaseException) -> str | None:
    return innermost(traceback.walk_tb(error.__traceback__))
