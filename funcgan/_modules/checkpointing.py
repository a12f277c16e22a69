"""Runs activation-checkpointed blocks as ordinary calls.

A block recomputed during backward would see neither the swapped-in parameters nor the keyed noise,
and give a wrong gradient with no error.
"""

from collections.abc import Iterator
from typing import Any

from torch.utils import checkpoint

from funcgan._modules.switches import Shared, replaced

_reentrant = checkpoint.CheckpointFunction
_non_reentrant = checkpoint._checkpoint_without_reentrant_generator


class _Reentrant(_reentrant):  # type: ignore[valid-type, misc]
    @classmethod
    def apply(cls, function: Any, preserve_rng_state: bool, *args: Any) -> Any:
        if no_recomputation.held_here():
            return function(*args)
        return _reentrant.apply(function, preserve_rng_state, *args)


def _without_reentry(*args: Any, **kwargs: Any) -> Iterator[None]:
    return iter([None]) if no_recomputation.held_here() else _non_reentrant(*args, **kwargs)


# Affects only the threads that hold it, and leaves torch as it was.
no_recomputation = Shared(
    lambda: replaced(
        (checkpoint, "CheckpointFunction", _Reentrant),
        (checkpoint, "_checkpoint_without_reentrant_generator", _without_reentry),
    )
)
