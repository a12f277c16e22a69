"""Ways into torch: its dispatcher, and process-wide switches that several threads may hold at once."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode


class DispatchMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The default imports Dynamo, which costs an eager run seconds.


def named_arguments(op: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    """All the arguments of a call of an ATen op, with its defaults."""
    declared = op._schema.arguments
    given = {item.name: value for item, value in zip(declared, args, strict=False)}
    return {item.name: item.default_value for item in declared} | given | dict(kwargs)


class Shared:
    """The first thread in enters `make()`, and the last one out leaves it.

    If each restored what it found, overlapping threads would leave the switch set for good.
    """

    def __init__(self, make: Callable[[], AbstractContextManager[Any]]) -> None:
        self._make, self._lock, self._stack = make, threading.Lock(), ExitStack()
        self._holders: list[int] = []

    def held_here(self) -> bool:
        return threading.get_ident() in self._holders

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._lock:
            if not self._holders:
                self._stack.enter_context(self._make())
            self._holders.append(threading.get_ident())
        try:
            yield
        finally:
            with self._lock:
                self._holders.remove(threading.get_ident())
                if not self._holders:
                    self._stack.close()


@contextmanager
def replaced(*changes: tuple[Any, str, Any]) -> Iterator[None]:
    """Sets each (owner, attribute, value) for the block."""
    with ExitStack() as stack:
        for owner, name, value in changes:
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield


# Fused attention and cuDNN's recurrent kernels have no second derivative, and oneDNN's do not trace.
plain_attention = Shared(lambda: sdpa_kernel(SDPBackend.MATH))
plain_recurrence = Shared(
    lambda: replaced((torch.backends.cudnn, "enabled", False), (torch.backends.mkldnn, "enabled", False))
)


_reentrant = checkpoint.CheckpointFunction


class _Reentrant(_reentrant):  # type: ignore[valid-type, misc]
    @classmethod
    def apply(cls, function: Any, preserve_rng_state: bool, *args: Any) -> Any:
        if no_recomputation.held_here():
            return function(*args)
        return _reentrant.apply(function, preserve_rng_state, *args)


def _run_plainly(original: Any, *args: Any, **kwargs: Any) -> Iterator[None]:
    if no_recomputation.held_here():
        yield
    else:
        yield from original(*args, **kwargs)


def _run_once() -> AbstractContextManager[None]:
    """Makes a checkpointed block an ordinary call: rerun in backward, it would have no second derivative.

    Should torch rename these, the rerun meets the stand-ins in `Net`'s private copy, and raises.
    """
    return replaced(
        (checkpoint, "CheckpointFunction", _Reentrant),
        *((checkpoint, n, functools.partial(_run_plainly, getattr(checkpoint, n))) for n in NON_REENTRANT),
    )


# From torch 2.14 there are two, and `checkpoint` calls the one whose name ends in _impl.
NON_REENTRANT = [name for name in vars(checkpoint) if name.startswith("_checkpoint_without_reentrant_gen")]
no_recomputation = Shared(_run_once)  # Affects only the threads that hold it.
