"""Errors and warnings as a command's user should see them."""

import contextlib
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from funcgan.errors import FuncganError


def _show(message: Warning | str, *_: Any, **__: Any) -> None:
    print(f"Warning: {message}", file=sys.stderr)


@contextlib.contextmanager
def plain_messages() -> Iterator[None]:
    previous, warnings.showwarning = warnings.showwarning, _show
    try:
        yield
    except (FuncganError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        raise SystemExit(1) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None
    finally:
        warnings.showwarning = previous
