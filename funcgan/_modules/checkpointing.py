"""Runs activation-checkpointed blocks as ordinary calls.

A block recomputed during backward would see neither the swapped-in parameters nor the keyed noise,
and give a wrong gradient with no error.
"""

import functools
from collections.abc import Iterator
from typing import Any

from torch.utils import checkpoint

from funcgan._modules.switches import Shared, replaced

_reentrant = checkpoint.CheckpointFunction
# From torch 2.14 there are two, and `checkpoint` calls the one whose name ends in _impl.
_NON_REENTRANT = [name for name in vars(checkpoint) if name.startswith("_checkpoint_without_reentrant_gen")]


class _Reentrant(_reentrant):  # type: ignore[valid-type, misc]
    @classmethod
    def apply(cls, function: Any, preserve_rng_state: bool, *args: Any) -> Any:
        if no_recomputation.held_here():
            return function(*args)
        return _reentrant.apply(function, preserve_rng_state, *args)


def _without_reentry(original: Any, *args: Any, **kwargs: Any) -> Iterator[None]:
    if no_recomputation.held_here():
        yield
    else:
        yield from original(*args, **kwargs)


_PLAIN = {name: functools.partial(_without_reentry, getattr(checkpoint, name)) for name in _NON_REENTRANT}


# Affects only the threads that hold it, and leaves torch as it was.
no_recomputation = Shared(
    lambda: replaced(
        (checkpoint, "CheckpointFunction", _Reentrant),
        *((checkpoint, name, plain) for name, plain in _PLAIN.items()),
    )
)
