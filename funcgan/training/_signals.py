"""Holds SIGTERM and Ctrl-C back until the state is saved."""

import signal
import threading
import time
from typing import Any, NoReturn

_ECHO_SECONDS = 1.0  # Launchers pass on a Ctrl-C that the terminal has already delivered.


class Signals:
    def __init__(self) -> None:
        self.received = 0
        self._since = 0.0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "Signals":
        if threading.current_thread() is threading.main_thread():
            self._previous = {n: signal.signal(n, self._note) for n in (signal.SIGINT, signal.SIGTERM)}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, frame: object) -> None:
        if not self.received:
            self.received, self._since = number, time.monotonic()
        elif time.monotonic() - self._since > _ECHO_SECONDS:
            self.leave(number)  # A second signal does not wait for a step or a loader that is stuck.

    def leave(self, number: int) -> NoReturn:
        """Ends as the signal would have, after the handler that the program had set for it."""
        if callable(handler := self._previous.get(number)):
            handler(number, None)
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)
