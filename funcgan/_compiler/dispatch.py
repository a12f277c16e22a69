"""Picks the compiled program for a call's layouts, builds it on first use, or falls back to eager."""

import logging
import sys
import threading
import time
import warnings
from collections.abc import Callable
from typing import Any

from funcgan._packing import Packed, pack, unpack
from funcgan.errors import CompileError, FuncganWarning

Program = Callable[..., list[Packed]]

_MAX_PROGRAMS = 16
_building = threading.RLock()  # Tracing and Inductor keep global state.
_log = logging.getLogger("funcgan")


def _announce(message: str) -> None:
    """On stderr, unless the user has set the "funcgan" logger's level."""
    if _log.level == logging.NOTSET:
        print(f"funcgan: {message}", file=sys.stderr, flush=True)
    else:
        _log.info(message)


class Compiler:
    """A game's compile policy, and its record of what happened."""

    total_compiles = 0

    def __init__(self, *, enabled: bool, required: bool) -> None:
        self.enabled, self.required = enabled, required
        self.compiles, self.seconds = 0, 0.0
        self.failures: set[str] = set()

    def wrap(
        self, label: str, traced: Callable[..., Any], eager: Callable[..., Any], mapped: tuple[bool, ...] = ()
    ) -> Program:
        """`traced`, from packed arguments to packed results. `mapped` marks arguments to `vmap` over."""
        programs: dict[tuple[Any, ...], Program] = {}

        def run_eagerly(*arguments: Packed) -> list[Packed]:
            return [pack(result) for result in eager(*map(unpack, arguments))]

        def call(*arguments: Packed) -> list[Packed]:
            layouts = tuple([argument[0] for argument in arguments])
            program = programs.get(layouts)
            if program is not None:
                return program(*arguments)
            with _building:
                try:
                    if len(programs) >= _MAX_PROGRAMS:
                        raise CompileError(f"it has met {_MAX_PROGRAMS} different shapes of state or batch")
                    program = programs.get(layouts) or self._build(label, traced, arguments, mapped)
                except Exception as error:
                    failure = error
            if program is not None:
                programs[layouts] = program
                return program(*arguments)
            results = run_eagerly(*arguments)  # A mistake of the user's is raised here, in its plain form.
            self._fall_back(label, failure)
            programs[layouts] = run_eagerly
            return results

        return call

    def _build(
        self,
        label: str,
        function: Callable[..., Any],
        arguments: tuple[Packed, ...],
        mapped: tuple[bool, ...],
    ) -> Program:
        from funcgan._compiler.program import build  # Importing Inductor takes seconds.

        start = time.perf_counter()
        notice = f"compiling {label}; this takes a while the first time, then it is cached"
        program = build(function, arguments, mapped, lambda: _announce(notice))
        self.compiles += 1
        self.seconds += time.perf_counter() - start
        Compiler.total_compiles += 1
        return program

    def _fall_back(self, label: str, error: Exception) -> None:
        from funcgan._compiler.trace import explain

        cause = explain(error)
        if self.required:
            raise CompileError(
                f"Cannot compile {label}: {cause}. Pass compile=False to run eagerly."
            ) from error
        if not self.failures:
            _log.debug("Compiling %s failed", label, exc_info=error)
            warnings.warn(
                f"Cannot compile {label}: {cause}. It runs eagerly, as will any other phase that cannot be "
                'compiled. Pass compile=False to silence this, or compile="require" to make it an error.',
                FuncganWarning,
                stacklevel=5,
            )
        self.failures.add(label)
