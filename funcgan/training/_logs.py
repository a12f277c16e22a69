"""metrics.jsonl, and its copy for TensorBoard."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from funcgan.training import _files

Row = dict[str, Any]


class Log:
    """Keeps the rows up to `last_step`, and drops what a stopped run wrote after its checkpoint."""

    def __init__(self, folder: Path, last_step: int, tensorboard: bool) -> None:
        self._path = folder / "metrics.jsonl"
        self._board = _board(folder / "tensorboard", last_step) if tensorboard else None
        self.rows, size = read(self._path, last_step)
        with _files.writing(self._path):
            self._file = self._path.open("ab")
            self._file.truncate(size)

    def append(self, row: Row) -> None:
        self.rows.append(row)
        with _files.writing(self._path):
            self._file.write(json.dumps(row).encode() + b"\n")
            self._file.flush()
        if self._board is not None:
            for name, value in row.items():
                if name != "step" and isinstance(value, int | float):
                    self._board.add_scalar(name, value, row["step"])

    def sync(self) -> None:
        """Called before a save, so that a checkpoint is never ahead of its log."""
        with _files.writing(self._path):
            os.fsync(self._file.fileno())
        if self._board is not None:
            self._board.flush()

    def close(self) -> None:
        with contextlib.suppress(OSError):  # Only a row whose failure was reported can be left to write.
            self._file.close()
        if self._board is not None:
            self._board.close()


def read(path: Path, last_step: int) -> tuple[list[Row], int]:
    """The whole rows up to `last_step`, and the length of the file up to the last of them."""
    rows, size, position = [], 0, 0
    for line in path.read_bytes().splitlines(keepends=True) if path.is_file() else ():
        position += len(line)
        try:
            row = json.loads(line)
            if row["step"] > last_step or not line.endswith(b"\n"):
                break
        except (ValueError, LookupError, TypeError):
            continue
        rows.append(row)
        size = position
    return rows, size


def _board(folder: Path, last_step: int) -> Any:
    from torch.utils.tensorboard import SummaryWriter

    with _files.writing(folder):
        return SummaryWriter(str(folder), purge_step=last_step + 1)
