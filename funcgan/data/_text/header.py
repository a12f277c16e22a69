"""Where a text table's data starts, and what its columns are called."""

import warnings
from collections import Counter
from itertools import islice, takewhile
from typing import NamedTuple

from funcgan.data._options import Options, option
from funcgan.data._table import fold
from funcgan.data._text.cells import is_missing, is_number, is_quantity, text_of
from funcgan.data._text.rows import Row, TextRows
from funcgan.errors import FuncganWarning, InputError

_SAMPLE_ROWS = 200
_SAMPLE_CELLS = 50_000


class Head(NamedTuple):
    names: list[str]  # one for each cell of a row; empty where there is none
    header: list[str] | None  # the header's row as it was written
    sample: list[Row]  # the first rows of data


def read_head(rows: TextRows, options: Options) -> Head:
    sample = _first_rows(rows)
    filled = [row for row in sample if any(is_number(cell) or is_quantity(cell) for cell in row.cells)]
    if not filled:
        raise InputError(f"{rows.path} holds no rows of numbers. Give a table with at least one.")
    body = filled[len(filled) // 2 :]  # clear of anything above the table
    width = Counter(len(_trimmed(row.cells)) for row in body).most_common(1)[0][0]
    votes = Counter(index for row in body for index, cell in enumerate(row.cells) if is_number(cell))
    numeric = {index for index, count in votes.items() if 2 * count > len(body)}

    def is_data(row: Row) -> bool:
        numbers = {index for index, cell in enumerate(row.cells) if is_number(cell)}
        return bool(numbers) and numeric <= numbers if numeric else row in filled

    above = list(takewhile(lambda row: not is_data(row), sample))
    header = None if options.header is False else _find_header(above, width, numeric)
    if header is None:
        # A damaged first row is data to report, not a title to pass over.
        first = sample[min(len(above), len(sample) - 1)].line
        data = sample[len(list(takewhile(lambda row: _is_title(row, width, numeric, first), above))) :]
        if options.header or (options.header is None and _names_label(data[0], options.label)):
            header, data = data[0], data[1:]
        elif options.header is None:
            _check_not_numbered(data, rows)
    else:
        below = list(takewhile(lambda row: _is_text(row, numeric), above[above.index(header) + 1 :]))
        for row in below:
            warnings.warn(
                f"{rows.path}, row {row.line}: skipped as a second header row: {row.cells[:5]}.",
                FuncganWarning,
                stacklevel=2,
            )
        data = sample[sample.index(header) + 1 + len(below) :]
    if not data:
        raise InputError(
            f"{rows.path} has a header and no data. Add rows, or set {option('header')} to False."
        )
    if options.decimal is None:
        _check_not_one_column(above, header, data, rows)

    names = _trimmed(header.cells) if header else []
    if header is None and options.header is None:
        comment = _trimmed(rows.comment_above(data[0].line) or [])
        names = comment if len(comment) == width and not any(map(is_number, comment)) else []
    if header:
        _check_width(header, data, width, rows)
    names = [text_of(name) for name in names]
    return Head(names + [""] * (width - len(names)), header.cells if header else None, data)


def _first_rows(rows: TextRows) -> list[Row]:
    sample: list[Row] = []
    cells = 0
    for row in islice(rows, _SAMPLE_ROWS):
        sample.append(row)
        cells += len(row.cells)
        if cells > _SAMPLE_CELLS and len(sample) >= 20:
            break
    return sample


def _trimmed(cells: list[str]) -> list[str]:
    last = max((index for index, cell in enumerate(cells) if cell.strip()), default=-1)
    return cells[: last + 1]


def _words(row: Row) -> list[str]:
    return [cell.strip() for cell in row.cells if cell.strip()]


def _is_text(row: Row, numeric: set[int]) -> bool:
    """Words, and no number, where the data has numbers."""
    cells = [cell for index, cell in enumerate(row.cells) if index in numeric or not numeric]
    return not any(map(is_number, cells)) and not all(is_missing(cell) or is_quantity(cell) for cell in cells)


def _is_title(row: Row, width: int, numeric: set[int], first_data_line: int) -> bool:
    if _is_text(row, numeric):
        return True
    if len(row.cells) == width and row.line + 1 == first_data_line:
        return False
    words = _words(row)
    starts_with_word = not is_number(words[0]) and not is_missing(words[0])
    return starts_with_word and len(words) < width and (0 in numeric or len(words) == 1)


def _find_header(above: list[Row], width: int, numeric: set[int]) -> Row | None:
    """The fullest row of words. Of equals, the first with no gap before the data: units come second."""
    candidates = [
        row
        for row in above
        if _is_text(row, numeric) and (len(_words(row)) > 1 or len(_trimmed(row.cells)) == width)
    ]
    if not candidates or width == 1:
        return candidates[-1] if candidates else None

    def merit(row: Row) -> tuple[int, bool, bool]:
        touches_data = above[-1].line - row.line == len(above) - 1 - above.index(row)
        return min(width, len(set(_words(row)))), touches_data, not _words(row)[0].endswith(":")

    return max(candidates, key=merit)


def _names_label(row: Row, label: str | int | None) -> bool:
    """A label given by name shows a header even where the other names are numbers, such as years."""
    return isinstance(label, str) and not is_number(label) and fold(label) in map(fold, row.cells)


def _check_not_numbered(data: list[Row], rows: TextRows) -> None:
    """pandas writes 0, 1, 2, ... above unnamed columns."""
    first = _words(data[0])
    if len(data) < 2 or len(first) < 2 or first != [str(index) for index in range(len(first))]:
        return
    message = (
        f"{rows.path}, row {data[0].line} counts 0, 1, ... and may be a header or data. "
        f"Set {option('header')} to True or False."
    )
    if not any(word.lstrip("-").isdigit() for word in _words(data[1])):
        raise InputError(message)
    if len(first) > 3:
        warnings.warn(f"{message} It is read as data.", FuncganWarning, stacklevel=2)


def _check_not_one_column(above: list[Row], header: Row | None, data: list[Row], rows: TextRows) -> None:
    """`1,5` under one word is a decimal comma under a header, or two columns under a title."""
    if rows.separator != "," or not above or len((header or above[-1]).cells) != 1:
        return
    pairs = [row for row in data if len(row.cells) == 2]
    if pairs and all(len(row.cells) <= 2 and is_number(",".join(row.cells)) for row in data):
        raise InputError(
            f"{rows.path}, row {pairs[0].line}: {','.join(pairs[0].cells)!r} may be one number or two. "
            f"Set {option('decimal')} to ',' for one or '.' for two."
        )


def _check_width(header: Row, data: list[Row], width: int, rows: TextRows) -> None:
    if len(header.cells) < width or len(_trimmed(header.cells)) > max(len(row.cells) for row in data):
        row = next((row for row in data if len(_trimmed(row.cells)) == width), data[0])
        raise InputError(
            f"{rows.path}: the header in row {header.line} has {len(_trimmed(header.cells))} names, but row "
            f"{row.line} has {len(_trimmed(row.cells))} cells. Give each column one name, and quote cells "
            f"that contain the separator. If that row is a title, set {option('header')} to False."
        )
