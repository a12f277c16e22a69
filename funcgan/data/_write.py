"""CSV that a spreadsheet opens as it was meant."""

import csv
import os
import uuid
from collections.abc import Iterator, Mapping
from numbers import Real
from pathlib import Path
from typing import Any

from torch import Tensor

from funcgan.data._cells import guard
from funcgan.errors import InputError


def write_table(path: str | os.PathLike[str], columns: Mapping[str, Any]) -> None:
    """Write equally long sequences, arrays or tensors as CSV, atomically. Numbers keep every digit.

    Text that a spreadsheet would evaluate or alter (`=A1`, `007`, `1-2`) gets a leading apostrophe,
    which `load` takes off again.
    """
    for name, column in columns.items():
        if isinstance(column, str) or not hasattr(column, "__len__") or getattr(column, "ndim", 1) != 1:
            raise InputError(f"Column {name!r} must be a one-dimensional sequence, with one value a row.")
    lengths = {name: len(column) for name, column in columns.items()}
    if len(set(lengths.values())) != 1:
        raise InputError(f"A table needs one or more columns of equal length, not {lengths}.")
    path = Path(path)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            # Without the byte-order mark Excel reads the file in the local code page.
            with open(partial, "w", encoding="utf-8-sig", newline="") as file:
                # Text is always quoted: a spreadsheet set to split at semicolons must not split inside it.
                writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
                writer.writerow(guard(str(name)) for name in columns)
                writer.writerows(zip(*map(_cells, columns.values()), strict=True))
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}. Choose another place.") from error


def _cells(column: Any) -> Iterator[Any]:
    if isinstance(column, Tensor):
        column = column.detach().cpu()
        column = (column.float() if column.is_floating_point() and column.itemsize < 4 else column).numpy()
    for value in column:
        if isinstance(value, Tensor):
            value = value.item()
        yield value if value is None or isinstance(value, Real) else guard(str(value))
