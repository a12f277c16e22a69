"""The numbers and labels of a text table."""

import math
import re
import warnings
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from funcgan.data._options import Options, option
from funcgan.data._table import default_names, find_column
from funcgan.data._text.cells import is_missing, is_number, is_quantity, number, text_of
from funcgan.data._text.header import Head, read_head
from funcgan.data._text.rows import Row, TextRows
from funcgan.errors import FuncganWarning, InputError

_TOTAL = re.compile(r"((grand |sub)?totals?|sum|summe|gesamt|totale?):?", re.IGNORECASE)


class TextTable(NamedTuple):
    values: np.ndarray
    columns: list[str]
    labels: np.ndarray | None  # of str objects


def read_table(path: Path, options: Options) -> TextTable:
    rows = TextRows(path, options)
    head = read_head(rows, options)
    names = _names(head)
    label = None
    if options.label is not None:
        label = list(names)[find_column(options.label, list(names.values()), str(path))]
    numeric = [index for index in names if index != label and _is_numeric(index, head)]
    if not numeric:
        raise InputError(
            f"{path} has no column of numbers{'' if label is None else ' but the label'}. Add one."
        )
    unused = [index for index in range(len(head.names)) if index not in {*numeric, label}]
    decimal = options.decimal or _find_decimal(rows, head, numeric, names)

    values = array("d")
    labels: list[str] = []
    spellings: dict[str, str] = {}  # so that a million rows share a few strings
    for row in _data(rows, head):
        parsed = _plain_numbers(row, numeric) if decimal == "." else None
        values.extend(parsed or [_number(row, index, decimal, names, path) for index in numeric])
        if label is not None:
            cell = row.cells[label]
            if cell not in spellings:
                if _is_missing_label(cell, label, head):
                    raise _cell_error(path, row, label, names, "the label is missing. Fill it in")
                spellings[cell] = text_of(cell)
            labels.append(spellings[cell])
        for index in unused:
            if is_number(row.cells[index]):  # so this column holds numbers after all
                _number(head.sample[0], index, decimal, names, path)
    if not values:
        raise InputError(f"{path} holds no rows of numbers. Give a table with at least one.")

    if left_out := [names[index] for index in unused if index in names]:
        _warn(
            f"{path}: left out {', '.join(map(repr, left_out))}, holding no numbers. "
            f"A column of classes can be named with {option('label')}."
        )
    table = np.frombuffer(values).reshape(-1, len(numeric))
    if _is_row_index(table, numeric, head):
        table, numeric = table[:, 1:], numeric[1:]
    return TextTable(
        table, [names[index] for index in numeric], None if label is None else np.array(labels, object)
    )


def _warn(message: str) -> None:
    warnings.warn(message, FuncganWarning, stacklevel=2)


def _column(index: int, head: Head) -> list[str]:
    return [row.cells[index] for row in head.sample if index < len(row.cells) and row.cells[index].strip()]


def _names(head: Head) -> dict[int, str]:
    """A distinct name for each column that has a name or a value, by its place in the row."""
    present = [index for index, name in enumerate(head.names) if name or _column(index, head)]
    names: dict[str, int] = {}
    for index, default in zip(present, default_names(len(present)), strict=True):
        name = head.names[index] or default
        while name in names:
            name = f"{name}_{index}"
        names[name] = index
    return {index: name for name, index in names.items()}


def _is_numeric(index: int, head: Head) -> bool:
    """Numbers with units count, so that they are reported and not left out as text."""
    cells = _column(index, head)
    return any(map(is_number, cells)) or 2 * sum(map(is_quantity, cells)) > len(cells)


def _is_missing_label(cell: str, index: int, head: Head) -> bool:
    """Among words, `NA` or `none` may well be a class. Among numbers it is not."""
    if not is_missing(cell):
        return False
    return not cell.strip() or cell.startswith("#") or any(map(is_number, _column(index, head)))


def _is_row_index(table: np.ndarray, numeric: list[int], head: Head) -> bool:
    """pandas and R write row numbers under an empty name."""
    if head.header is None or head.names[0] or numeric[0] != 0 or len(numeric) == 1:
        return False
    first = table[:, 0]
    return bool((first == first.round()).all()) and len(np.unique(first)) == len(first)


def _data(rows: TextRows, head: Head) -> Iterator[Row]:
    """The rows of data, each at least as long as the header."""
    width, start = len(head.names), head.sample[0].line
    previous = None
    for row in rows:
        if row.line < start or row.cells == head.header:  # joined files repeat their header
            continue
        if len(row.cells) != width:
            if any(cell.strip() for cell in row.cells[width:]):
                raise InputError(
                    f"{rows.path}, row {row.line} has {len(row.cells)} cells where the table has {width} "
                    "columns. Remove the extra cells, and quote any that contain the separator."
                )
            row.cells.extend([""] * (width - len(row.cells)))
        if previous:
            yield previous
        previous = row
    if previous and _is_total(previous, head):
        _warn(f"{rows.path}, row {previous.line}: skipped as a row of totals.")
    elif previous:
        yield previous


def _is_total(last: Row, head: Head) -> bool:
    """The word must be new: in a column of classes, `total` may be one of them."""
    earlier = {cell for row in head.sample if row.line < last.line for cell in row.cells}
    return any(_TOTAL.fullmatch(cell.strip()) and cell not in earlier for cell in last.cells)


def _find_decimal(rows: TextRows, head: Head, numeric: list[int], names: dict[int, str]) -> str:
    """The mark of the first number that can be read in only one way."""
    may_hold_commas = '"' in rows if rows.separator == "," else "," in rows
    if not may_hold_commas and rows.separator != ";":
        return "."
    unclear = None
    for row in rows:
        if row.line < head.sample[0].line:
            continue
        for index in numeric:
            cell = row.cells[index] if index < len(row.cells) else ""
            if "." not in cell and "," not in cell:
                continue
            with_point, with_comma = number(cell, "."), number(cell, ",")
            if (with_point is None) != (with_comma is None):
                return "," if with_point is None else "."
            # Semicolons mark the locales where 1.234 can be a thousand and more.
            if with_point != with_comma and ("," in cell or rows.separator == ";"):
                unclear = unclear or (row, index, f"{cell.strip()!r} may be {with_point} or {with_comma}")
    if unclear:
        row, index, problem = unclear
        raise _cell_error(rows.path, row, index, names, f"{problem}. Set {option('decimal')} to '.' or ','")
    return "."


def _plain_numbers(row: Row, numeric: list[int]) -> list[float] | None:
    """The fast way, for a row that Python reads as it stands."""
    cells = [row.cells[index] for index in numeric]
    try:
        values = list(map(float, cells))
    except ValueError:
        return None
    return values if math.isfinite(sum(values)) and "_" not in "".join(cells) else None


def _number(row: Row, index: int, decimal: str, names: dict[int, str], path: Path) -> float:
    cell = row.cells[index].strip() if index < len(row.cells) else ""
    value = number(cell, decimal)
    if value is not None and math.isfinite(value):
        return value
    if not cell:
        problem = "the value is missing. Fill it in or remove the row"
    elif value is not None or is_missing(cell):
        problem = f"{cell!r} is not a finite number. Fill in a value or remove the row"
    elif is_number(cell):
        problem = (
            f"{cell!r} is not a number with the decimal mark {decimal!r}. "
            f"Use one mark throughout, or set {option('decimal')}"
        )
    elif is_quantity(cell):
        problem = f"{cell!r} is not a plain number. Remove the unit, or for classes set {option('label')}"
    else:
        problem = (
            f"{cell[:40]!r} is not a number. Correct it or remove the row. A column of classes is named "
            f"with {option('label')}, and a first row of names with {option('header')}"
        )
    raise _cell_error(path, row, index, names, problem)


def _cell_error(path: Path, row: Row, index: int, names: dict[int, str], problem: str) -> InputError:
    name = f" ({names[index]!r})" if index in names and not names[index].startswith("column_") else ""
    return InputError(f"{path}, row {row.line}, column {index + 1}{name}: {problem}.")
