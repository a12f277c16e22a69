"""Writes that happen whole or not at all, and the lock on a run folder."""

import contextlib
import errno
import json
import math
import os
import sys
import uuid
import warnings
from collections.abc import Iterator, Mapping
from enum import Enum
from pathlib import Path
from typing import Any

from funcgan.errors import FuncganError, FuncganWarning, InputError

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        fix = "Free some space and run again" if full else "Choose a place that you can write to"
        raise FuncganError(
            f"Cannot write {path}: {error.strerror or error}. What was saved before is intact. {fix}."
        ) from error


def write(path: Path, content: bytes) -> None:
    """Replaces `path` atomically."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with open(partial, "wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())  # Or a power cut could leave the new name on an empty file.
            os.replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)


def plain(value: Any) -> Any:
    """`value` as it would come back from strict JSON. NaN and the infinities become None."""
    if isinstance(value, Enum):
        return plain(value.value)
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    if isinstance(value, Mapping):
        return {str(name): plain(item) for name, item in value.items()}
    if isinstance(value, tuple | list):
        return [plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if value is None or isinstance(value, str | int | float):
        return value
    raise InputError(f"Cannot record {value!r:.60} as JSON. Use numbers, strings, lists and dicts.")


def write_json(path: Path, value: Any) -> None:
    write(path, (json.dumps(plain(value), indent=2) + "\n").encode())


def read_json(path: Path) -> dict[str, Any]:
    """Empty if the file is missing or is not a JSON object."""
    try:
        value = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return value if isinstance(value, dict) else {}


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The system drops this lock when the process dies, so it is never stale."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder / ".lock", os.O_RDWR | os.O_CREAT, 0o666)
    try:
        try:
            _set_lock(descriptor, True)
        except (BlockingIOError, PermissionError):
            raise InputError(
                f"Another process is training in {folder}. Wait for it, stop it, or choose another folder."
            ) from None
        except OSError as error:
            message = f"{folder} cannot be locked ({error.strerror}). Run only one process on it."
            warnings.warn(message, FuncganWarning, stacklevel=2)
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                _set_lock(descriptor, False)  # Closing is not enough while forked data workers live.
    finally:
        os.close(descriptor)


def _set_lock(descriptor: int, held: bool) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK if held else msvcrt.LK_UNLCK, 1)
    else:
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB if held else fcntl.LOCK_UN)
