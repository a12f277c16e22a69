"""A text table as cells. pandas splits them; this file decides which rows are names, notes and data."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice, takewhile
from pathlib import Path
from typing import NamedTuple

import charset_normalizer
import numpy as np
import pandas as pd

from funcgan.data._array_files import open_plain
from funcgan.data._cells import is_missing, is_number, is_quantity, number, text_of
from funcgan.data._options import Options, option, warn
from funcgan.data._table import default_names, fold
from funcgan.errors import InputError

MAX_BYTES = 2 << 30

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_CHUNK_CELLS = 200_000
_HASH_LINE = re.compile(r'^#.*|(?<![^,;|\t\n])"[^"]*"', re.MULTILINE)  # Or a quoted cell, to step over it.
_RULE = re.compile(r"[-=_*+:|\s]*[-=_*]{3}[-=_*+:|\s]*|```\w*")
_TOTAL = re.compile(r"((grand |sub)?totals?|sum|summe|gesamt|totale?):?", re.IGNORECASE)
_STATISTIC = re.compile(r"(mean|average|avg|median|std|stdev|mittelwert|moyenne)[.:]?", re.IGNORECASE)


class Row(NamedTuple):
    line: int  # from 1, as a spreadsheet counts
    cells: list[str]

    @property
    def words(self) -> list[str]:
        return [cell.strip() for cell in self.cells if cell.strip()]

    @property
    def width(self) -> int:
        return max((index + 1 for index, cell in enumerate(self.cells) if cell.strip()), default=0)


class Sheet:
    """Holds the file's text, and never all of its cells at once.

    Stored runs depend on how a table of numbers is read, so a doubtful row of one is treated as in version
    0.1.0, with a warning. A `mixed` table may lack numbers, and takes the likelier reading.
    """

    def __init__(self, path: Path, options: Options, *, mixed: bool = False) -> None:
        self.path, self._options, self._mixed = path, options, mixed
        self._said: set[str] = set()
        self._comments: dict[int, Row] = {}
        text = _read(path, options.encoding, mixed).replace("\r\n", "\n").replace("\r", "\n")
        declared = re.match(r'"?sep=(.)"?(?=\n)', text)
        text = text[declared.end() :] if declared else text
        lines = [line for line in _first_lines(text) if line.strip() and not _is_comment(line)][:100]
        self.separator = declared[1] if declared else _find_separator(lines, options.decimal)
        self.content = self._without_comments(text, _split(lines, self.separator)).encode()
        rows = _split(io.TextIOWrapper(io.BytesIO(self.content), "utf-8"), self.separator)
        self.sample = list(islice((row for row in rows if _carries_data("".join(row.cells))), 200))
        self._longest = max((len(row.cells) for row in self.sample), default=0)
        self.header: Row | None = None
        self.titles = self._read_head()  # One for each cell of a row; empty where there is none.

    def names(self, columns: Iterable[int]) -> dict[int, str]:
        """A distinct name for each of these places in a row."""
        columns, names = list(columns), dict[str, int]()
        for index, default in zip(columns, default_names(len(columns)), strict=True):
            name = self.titles[index] or default
            while name in names:
                name = f"{name}_{index}"
            names[name] = index
        return {index: name for name, index in names.items()}

    def first_cells(self, index: int) -> list[str]:
        return [cell for row in self.sample for cell in row.cells[index : index + 1] if cell.strip()]

    def is_index(self, first: np.ndarray) -> bool:
        """Whether the first column, with these numbers, is the row numbers that pandas and R write."""
        if self.header is None or self.titles[0] or not (first == first.round()).all():
            return False
        return len(np.unique(first)) == len(first) or (self._options.header is None and _counts(self.header))

    def chunks(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The data, a part at a time: the rows' numbers, and their cells as (rows, len(titles)) strings."""
        held = None
        for lines, cells in self._parsed():
            if held:
                yield held
            held = lines, cells
        if held:
            lines, cells = held
            count = len(lines) - self._summary_rows(lines, cells)
            yield lines[:count], cells[:count]

    def decimal(self, cells: Iterable[tuple[int, int, str]]) -> str:
        """The mark of the first (row, column, cell) that can be read in only one way."""
        if self._options.decimal:
            return self._options.decimal
        if self.separator != ";" and (b'"' if self.separator == "," else b",") not in self.content:
            return "."
        unclear = None
        for line, index, cell in cells:
            if "." not in cell and "," not in cell:
                continue
            with_point, with_comma = number(cell, "."), number(cell, ",")
            if (with_point is None) != (with_comma is None):
                return "," if with_point is None else "."
            # Semicolons mark the locales where 1.234 can be a thousand and more.
            if with_point != with_comma and ("," in cell or self.separator == ";"):
                unclear = unclear or (line, index, f"{cell.strip()!r} may be {with_point} or {with_comma}")
        if unclear:
            raise self.error(*unclear[:2], f"{unclear[2]}. Set {option('decimal')} to '.' or ','")
        return "."

    def error(self, line: int, index: int, problem: str) -> InputError:
        name = f" ({self.titles[index]!r})" if self.titles[index] else ""
        return InputError(f"{self.path}, row {line}, column {index + 1}{name}: {problem}.")

    def _warn(self, line: int, message: str) -> None:
        """Once for each message, at the first row that has it."""
        if message not in self._said:
            self._said.add(message)
            warn(f"{self.path}, row {line}: {message}.")

    def _is_skipped(self, line: int, what: str, *, by_default: bool = True) -> bool:
        if self._options.skip_notes is None:
            done = f"skipped as {what}" if by_default else f"read as data, but it looks like {what}"
            self._warn(
                line, f"{done}. Set {option('skip_notes')} to True to skip such rows, or False to keep"
            )
        return by_default if self._options.skip_notes is None else self._options.skip_notes

    def _without_comments(self, text: str, first: Iterable[Row]) -> str:
        rows = list(first)
        length, has_numbers = _usual(len(row.cells) for row in rows), _numeric_share(rows) > 0
        line, place = 1, 0

        def blanked(match: re.Match[str]) -> str:
            nonlocal line, place
            if not _is_comment(match[0]):
                return match[0]
            line, place = line + text.count("\n", place, match.start()), match.start()
            row = self._comments[line] = next(_split([match[0].lstrip("# ")], self.separator), Row(0, []))
            like_data = any(map(is_number, row.cells)) or (line > 1 and length > 1 and not has_numbers)
            doubtful = len(row.cells) == length and like_data
            return match[0] if doubtful and not self._is_skipped(line, "a comment, for its '#'") else ""

        return _HASH_LINE.sub(blanked, text) if text.startswith("#") or "\n#" in text else text

    def _read_head(self) -> list[str]:
        """Finds the header, and leaves only data in `sample`."""
        rows, given = self.sample, self._options.header
        filled = [row for row in rows if any(is_number(cell) or is_quantity(cell) for cell in row.cells)]
        if not (rows if self._mixed else filled):
            kind = "rows" if self._mixed else "rows of numbers"
            raise InputError(f"{self.path} holds no {kind}. Give a table with at least one.")
        body = rows if self._mixed else filled
        body = body[len(body) // 2 :]  # clear of anything above the table
        width = (max if self._mixed else _usual)(row.width for row in body)
        votes = Counter(index for row in body for index, cell in enumerate(row.cells) if is_number(cell))
        numeric = {index for index, count in votes.items() if 2 * count > len(body)}

        def is_data(row: Row) -> bool:
            if not numeric:
                return row in filled
            return numeric <= {index for index, cell in enumerate(row.cells) if is_number(cell)}

        def is_text(row: Row) -> bool:
            """Words, and no number, where the data has numbers."""
            cells = [cell for index, cell in enumerate(row.cells) if index in numeric or not numeric]
            return not any(map(is_number, cells)) and not all(is_missing(c) or is_quantity(c) for c in cells)

        def is_title(row: Row) -> bool:
            """A damaged first row is data to report, not a title to pass over."""
            if is_text(row) or (len(row.cells) == width and row.line + 1 == rows[len(above) :][0].line):
                return is_text(row)
            is_word = not is_number(row.words[0]) and not is_missing(row.words[0])
            return is_word and len(row.words) < width and (0 in numeric or len(row.words) == 1)

        def merit(row: Row) -> tuple[int, bool, bool]:
            """The fullest row. Of equals, the first with no gap before the data: units come second."""
            touches_data = above[-1].line - row.line == len(above) - 1 - above.index(row)
            return min(width, len(set(row.words))), touches_data, not row.words[0].endswith(":")

        above = list(takewhile(lambda row: not is_data(row), rows[:-1]))
        named = [row for row in above if is_text(row) and (len(row.words) > 1 or row.width == width)]
        if self._mixed and not numeric:  # Nothing tells names from data, but titles are narrower.
            above, named = (
                list(takewhile(lambda row: 2 * len(row.words) <= width or row.width < width, rows)),
                [],
            )
            data = rows[len(above) :] or rows
        elif named and given is not False:
            self.header = named[-1] if width == 1 else max(named, key=merit)
            units = list(takewhile(is_text, above[above.index(self.header) + 1 :]))
            for row in units:
                self._warn(row.line, f"skipped as a second header row: {row.cells[:5]}")
            data = rows[rows.index(self.header) + 1 + len(units) :]
        else:
            data = rows[len(list(takewhile(is_title, above))) :]
        names = self._comments.get(data[0].line - 1)  # where numpy.savetxt puts them
        if given is not None or (names and (names.width != width or any(map(is_number, names.cells)))):
            names = None
        if not self.header and (given or (given is None and self._starts_with_names(data, numeric, names))):
            self.header, data = data[0], data[1:]
        if not data:
            raise InputError(
                f"{self.path} has a header and no data. Add rows, or set {option('header')} to False."
            )
        self.sample = data
        self._check_shape(self.header or (above[-1] if above else None), width)
        names = self.header or names
        titles = [text_of(cell) for cell in names.cells[: names.width]] if names else []
        return titles + [""] * (width - len(titles))

    def _starts_with_names(self, data: list[Row], numeric: set[int], comment: Row | None) -> bool:
        """Whether a first row that has the form of data is a header all the same."""
        first, below, label = data[0], data[1:], self._options.label
        if isinstance(label, str) and not is_number(label) and fold(label) in map(fold, first.cells):
            return True
        if not numeric:
            return self._mixed and not comment
        if not below:
            return False
        row_numbers = [row.cells[0].strip() for row in below] == list(map(str, range(len(below))))
        if 0 in numeric and not first.cells[0].strip() and (_counts(first) or row_numbers):
            return True  # DataFrame.to_csv
        advice = f"may be a header or data. Set {option('header')} to True or False"
        if len(first.words) > 1 and _counts(first):
            if not any(word.lstrip("-").isdigit() for word in below[0].words):
                raise InputError(f"{self.path}, row {first.line} counts 0, 1, ... and {advice}.")
            if len(first.words) > 3:
                self._warn(first.line, f"read as data, but it counts 0, 1, ... and {advice}")
        for index, cell in enumerate(first.cells):
            others = [other for row in below for other in row.cells[index : index + 1]]
            is_word = index not in numeric and not is_number(cell) and not is_missing(cell)
            if is_word and cell not in others and (len(set(others)) < len(others) or len(others) < 5):
                done = "the header" if self._mixed else "data"
                self._warn(first.line, f"read as {done}. With {cell!r} in no other early row, it {advice}")
                return self._mixed
        return False

    def _check_shape(self, top: Row | None, width: int) -> None:
        data, header = self.sample, self.header
        pairs = [row for row in data if len(row.cells) == 2]
        # `1,5` under one word is a decimal comma under a header, or two columns under a title.
        under_a_word = self.separator == "," and not self._options.decimal and top and len(top.cells) == 1
        if under_a_word and pairs and all(len(r.cells) <= 2 and is_number(",".join(r.cells)) for r in data):
            raise InputError(
                f"{self.path}, row {pairs[0].line}: {','.join(pairs[0].cells)!r} may be one number or two. "
                f"Set {option('decimal')} to ',' for one or '.' for two."
            )
        if header and (len(header.cells) < width or header.width > max(len(row.cells) for row in data)):
            row = next((row for row in data if row.width == width), data[0])
            raise InputError(
                f"{self.path}: the header in row {header.line} has {header.width} names, but row {row.line} "
                f"has {row.width} cells. Give each column one name, and quote cells that contain the "
                f"separator. If that row is a title, set {option('header')} to False."
            )

    def _parsed(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        width, length = len(self.titles), max(len(self.titles), self._longest) + 1
        header = self.header and self.header.cells + [""] * (length - len(self.header.cells))
        try:
            for frame in pd.read_csv(
                io.BytesIO(self.content),
                sep=r"\s+" if self.separator == " " else self.separator,
                header=None,
                names=range(length),
                dtype=object,
                na_filter=False,
                skip_blank_lines=False,
                skipinitialspace=True,
                chunksize=max(200, _CHUNK_CELLS // length),
            ):
                lines, cells = frame.index.to_numpy() + 1, frame.to_numpy()
                rows = zip(lines.tolist(), cells.tolist(), strict=True)
                # Joined files repeat their header.
                kept = [row != header and self._is_data(line, row, width) for line, row in rows]
                if any(kept):
                    yield lines[kept], cells[kept, :width]
        except pd.errors.ParserError as error:
            if start := re.search(r"inside string starting at row (\d+)", str(error)):
                raise self._open_quote(int(start[1]) + 1) from error
            if long := re.search(r"in line (\d+), saw (\d+)", str(error)):
                raise self._too_long(int(long[1]), int(long[2])) from error
            raise InputError(f"{self.path} is not a table: {error} Save it again as CSV.") from error

    def _is_data(self, line: int, cells: list[str], width: int) -> bool:
        joined = "".join(cells)
        if line < self.sample[0].line or not joined.strip():
            return False
        if not _carries_data(joined) and self._is_skipped(
            line, "a rule, as it holds only dashes or the like"
        ):
            return False
        if "".join(cells[width:]).strip():
            raise self._too_long(line, Row(line, cells).width)
        for swallowed in joined.split("\n")[1:]:
            parts = swallowed.split(self.separator)
            if len(parts) >= width and any(map(is_number, parts[:-1])):
                raise self._open_quote(line)
        return True

    def _summary_rows(self, lines: np.ndarray, cells: np.ndarray) -> int:
        """How many to skip at the end. The word must be new: `total` may be one of a column's classes."""
        for count, (line, row) in enumerate(zip(lines[::-1], cells[::-1], strict=True)):
            earlier = {cell for early in self.sample if early.line < line for cell in early.cells}
            new = [cell.strip() for cell in row if cell not in earlier]
            total = any(map(_TOTAL.fullmatch, new))
            if not (total or any(map(_STATISTIC.fullmatch, new))) or not self._is_skipped(
                line,
                "a row of totals" if total else "a row of means or other statistics",
                by_default=self._mixed or (total and not count),
            ):
                return count
        return len(lines)

    def _open_quote(self, line: int) -> InputError:
        return InputError(f"{self.path}, row {line}: a quote is not closed. Check the quotes in that row.")

    def _too_long(self, line: int, count: int) -> InputError:
        return InputError(
            f"{self.path}, row {line} has {count} cells where the table has {len(self.titles)} columns. "
            "Remove the extra cells, and quote any that contain the separator."
        )


def _read(path: Path, encoding: str | None, mixed: bool) -> str:
    content = bytearray()
    with open_plain(path) as file:
        while block := file.read(1 << 22):
            content += block
            if max(len(content), path.stat().st_size) > MAX_BYTES:
                raise InputError(
                    f"{path} is past the limit of {MAX_BYTES >> 30} GiB for a text table. "
                    "Take fewer rows, or save its numbers as .npy."
                )
    unknown = (
        f"{path} is not an image, an idx, .npy or .npz file, or text in a known encoding. Unpack an archive "
        f"other than .zip first. For a table, save it as UTF-8 or set {option('encoding')}, such as cp1251."
    )
    if encoding is None:
        match = charset_normalizer.from_bytes(
            content, steps=1, chunk_size=1 << 16, cp_isolation=_ENCODINGS
        ).best()
        encoding = match.encoding if match else None
    try:
        # Without an encoding the numbers are still right, and runs of version 0.1.0 hold the garbled names.
        text = content.decode(
            encoding or ("latin-1" if re.search(b"[\x81\x8d\x8f\x90\x9d]", content) else "cp1252")
        )
    except LookupError as error:
        raise InputError(f"{option('encoding')} is {encoding!r}, which Python does not know.") from error
    except UnicodeError as error:
        raise InputError(unknown) from error
    if "\0" in text[:4096] or (mixed and not encoding):
        raise InputError(unknown)
    if not encoding:
        warn(f"{path} is not UTF-8, and its names may be garbled. Set {option('encoding')}, such as cp1251.")
    return text.lstrip("\ufeff").removesuffix("\x1a")


def _first_lines(text: str) -> Iterator[str]:
    return (match[0] for match in islice(re.finditer(r".+\n?", text), 1000))


def _split(lines: Iterable[str], separator: str) -> Iterator[Row]:
    """For the first rows, whose lengths differ until the titles are past. pandas would pad them."""
    if separator == " ":
        lines = (line.replace("\t", " ").strip() for line in lines)
    try:
        for line, cells in enumerate(csv.reader(lines, delimiter=separator, skipinitialspace=True), 1):
            yield Row(line, cells)
    except csv.Error:  # An overlong cell. pandas reads it, or finds the open quote behind it.
        return


def _find_separator(lines: list[str], decimal: str | None) -> str:
    last = [line for line in lines if any(map(str.isdigit, line))][-20:]  # below any titles
    # Commas and spaces also occur inside numbers and text, so the other separators come first.
    for separator in "\t;|":
        rows = list(_split(last, separator))
        split = [r for r in rows if r.cells[1:] and not any(c.strip().endswith(",") for c in r.cells[:-1])]
        if 2 * len(split) >= len(rows) and _numeric_share(split):
            return separator
    spaced = list(_split(last, " "))
    if any(len(row.cells) > 1 for row in spaced) or decimal == ",":
        whole = all(
            is_number(cell) for row in spaced[len(spaced) // 2 :] for cell in row.cells if "," in cell
        )
        unquoted = decimal == "," and not any('"' in line for line in last)
        if whole and spaced and (unquoted or _numeric_share(spaced) > _numeric_share(_split(last, ","))):
            return " "

    def even_rows(separator: str) -> int:
        lengths = Counter(len(row.cells) for row in _split(lines, separator) if len(row.cells) > 1)
        return max(lengths.values(), default=0)

    return "," if _numeric_share(_split(last, ",")) == 1 else max(",\t;|", key=even_rows)


def _usual(counts: Iterable[int]) -> int:
    return next((count for count, _ in Counter(counts).most_common(1)), 0)


def _numeric_share(rows: Iterable[Row]) -> float:
    """The share of cells that are numbers in a row of the usual length."""
    rows = list(rows)
    length = _usual(len(row.cells) for row in rows)
    numbers = sum(is_number(cell) for row in rows if len(row.cells) == length for cell in row.cells)
    return numbers / max(1, sum(len(row.words) for row in rows))


def _is_comment(line: str) -> bool:
    """Not `#N/A`, a label such as `#ff0000` with its numbers, or a column named `#`."""
    if not line.startswith("#"):
        return False
    first, *rest = re.split(r"[,;|\t]", line.strip())
    if line.startswith(("# ", "##")) and first.strip("#"):
        return True
    return not (is_missing(first) or (rest and not first.strip("#")) or any(map(is_number, rest)))


def _carries_data(joined: str) -> bool:
    joined = joined.strip()
    return bool(joined) and not (joined[0] in "-=_*+:|`" and _RULE.fullmatch(joined))


def _counts(row: Row) -> bool:
    """pandas writes 0, 1, 2, ... above unnamed columns."""
    return row.words == [str(index) for index in range(len(row.words))]
