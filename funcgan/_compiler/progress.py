"""Tells the user what is being compiled, for how long it has been, and when it is done."""

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator

_EVERY = 15  # Seconds.
_log = logging.getLogger("funcgan")


def _say(message: str) -> None:
    """On stderr, unless the user has set the "funcgan" logger's level."""
    if _log.level == logging.NOTSET:
        print(f"funcgan: {message}", file=sys.stderr, flush=True)
    else:
        _log.info(message)


@contextlib.contextmanager
def shown(label: str) -> Iterator[Callable[[], None]]:
    """Gives the function to call if there is something to wait for."""
    start, ended = time.monotonic(), threading.Event()

    def remind() -> None:
        while not ended.wait(_EVERY):
            _say(f"still compiling {label}, after {time.monotonic() - start:.0f} s")

    reminder = threading.Thread(target=remind, daemon=True)

    def announce() -> None:
        if reminder.ident is None:
            _say(f"compiling {label}; this takes a while the first time, then it is cached")
            reminder.start()

    try:
        yield announce
    finally:
        ended.set()
    if reminder.ident is not None:
        _say(f"compiled {label} in {time.monotonic() - start:.0f} s")
