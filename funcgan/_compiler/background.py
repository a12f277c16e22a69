"""Lets the C++ compiler work on one graph while Python goes on to the next."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from funcgan.errors import CompileError

_allowed = ContextVar("funcgan_background", default=False)


class Unfinished(CompileError):
    """The graph is with the C++ compiler. The same call, made again, waits for it."""


@contextlib.contextmanager
def allowed(allow: bool) -> Iterator[None]:
    """In the block, a route may raise `Unfinished`."""
    token = _allowed.set(allow)
    try:
        yield
    finally:
        _allowed.reset(token)


def is_allowed() -> bool:
    return _allowed.get()
