"""torch's process-wide switches, held safely by several threads at once."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel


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
