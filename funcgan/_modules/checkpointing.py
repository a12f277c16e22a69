"""Runs activation-checkpointed blocks as ordinary calls.

A block recomputed during backward would see neither the swapped-in parameters nor the keyed noise,
and give a wrong gradient with no error.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.utils import checkpoint

_lock = threading.Lock()
_threads: list[int] = []
_reentrant = checkpoint.CheckpointFunction
_non_reentrant = checkpoint._checkpoint_without_reentrant_generator


class _Reentrant(_reentrant):  # type: ignore[valid-type, misc]
    @classmethod
    def apply(cls, function: Any, preserve_rng_state: bool, *args: Any) -> Any:
        if threading.get_ident() in _threads:
            return function(*args)
        return _reentrant.apply(function, preserve_rng_state, *args)


def _without_reentry(*args: Any, **kwargs: Any) -> Iterator[None]:
    return iter([None]) if threading.get_ident() in _threads else _non_reentrant(*args, **kwargs)


def _install(reentrant: Any, non_reentrant: Any) -> None:
    vars(checkpoint).update(
        CheckpointFunction=reentrant, _checkpoint_without_reentrant_generator=non_reentrant
    )


@contextmanager
def no_recomputation() -> Iterator[None]:
    """Affects this thread only, and leaves torch as it was."""
    with _lock:
        _threads.append(threading.get_ident())
        _install(_Reentrant, _without_reentry)
    try:
        yield
    finally:
        with _lock:
            _threads.remove(threading.get_ident())
            if not _threads:
                _install(_reentrant, _non_reentrant)
