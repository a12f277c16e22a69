"""Finds the submodule in which an error arose."""

import traceback

from torch import nn


def _frames_modules(error: BaseException) -> list[nn.Module]:
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
    return [owner for owner in owners if isinstance(owner, nn.Module)]


def culprit(error: BaseException, root: nn.Module | None = None) -> str | None:
    """Such as `submodule 'blocks.1' (LSTM)`. `root` defaults to the outermost module in the traceback."""
    called = _frames_modules(error)
    if not called:
        return None
    names = {id(layer): name for name, layer in (called[0] if root is None else root).named_modules()}
    for layer in reversed(called):
        if id(layer) in names:
            kind = type(layer).__name__
            return f"submodule {names[id(layer)]!r} ({kind})" if names[id(layer)] else kind
    return None
