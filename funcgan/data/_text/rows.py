"""A text file as rows of cells: its encoding, its separator, and the lines that carry nothing."""

import _csv
import codecs
import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from funcgan.data._array_files import open_plain
from funcgan.data._options import Options, option
from funcgan.data._text.cells import is_missing, is_number
from funcgan.errors import InputError

MAX_BYTES = 2 << 30

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark it starts with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_RULE = re.compile(r"[-=_*+:|\s]*[-=_*]{3}[-=_*+:|\s]*|```\w*")
_SAMPLE_LINES = 100


class Row(NamedTuple):
    line: int  # from 1, as an editor or a spreadsheet counts
    cells: list[str]


class TextRows:
    """Can be iterated more than once. Only the file's bytes are held, never all of its cells."""

    def __init__(self, path: Path, options: Options) -> None:
        self.path = path
        self._data = _as_utf8(_read(path), options.encoding, path)
        declared = re.match(rb'"?sep=(.)"?[\r\n]', self._data)
        self._skip = 1 if declared else 0
        self.separator = declared[1].decode("latin-1") if declared else self._find_separator(options.decimal)

    def __iter__(self) -> Iterator[Row]:
        """The rows that are not empty, a comment or a rule."""
        reader = _split(self._lines(), self.separator)
        line = 1
        try:
            for cells in reader:
                if reader.line_num > line and any(self._swallows_rows(cell) for cell in cells):
                    raise csv.Error("a quote is not closed")
                joined = "".join(cells).strip()
                if joined and not (joined[0] in "-=_*+:|`" and _RULE.fullmatch(joined)):
                    yield Row(line, cells)
                line = reader.line_num + 1
        except csv.Error as error:
            raise InputError(f"{self.path}, row {line}: {error}. Check the quotes in that row.") from error

    def __contains__(self, text: str) -> bool:
        return text.encode() in self._data

    def comment_above(self, line: int) -> list[str] | None:
        """The cells of a comment just above `line`, which is where numpy.savetxt puts its header."""
        above = next(islice(self._text(), line - 2, None)).strip() if line > 1 else ""
        return next(_split([above.lstrip("# ")], self.separator)) if above.startswith("#") else None

    def _swallows_rows(self, cell: str) -> bool:
        return any(
            is_number(part) for line in cell.splitlines()[1:] for part in line.split(self.separator)[:-1]
        )

    def _text(self) -> io.TextIOWrapper:
        return io.TextIOWrapper(io.BytesIO(self._data), "utf-8", newline="")

    def _lines(self) -> Iterator[str]:
        for index, line in enumerate(self._text()):
            yield "\n" if index < self._skip or (line[0] == "#" and _is_comment(line)) else line

    def _find_separator(self, decimal: str | None) -> str:
        lines = list(islice((line for line in self._lines() if line.strip()), _SAMPLE_LINES))
        lines = [line for line in lines if any(map(str.isdigit, line))][-20:]  # below any titles
        # Commas and spaces also occur inside numbers and text, so the other separators come first.
        for separator in "\t;|":
            rows = _sample(lines, separator)
            split = [row for row in rows if len(row) > 1 and not any(cell.endswith(",") for cell in row[:-1])]
            if 2 * len(split) >= len(rows) > 0 and _numeric_share(split) > 0:
                return separator
        if decimal == "," and not any('"' in line for line in lines):
            return " "
        if any("," in line for line in lines) and all(len(line.split()) == 1 for line in lines):
            return ","
        return max(", ", key=lambda separator: _numeric_share(_sample(lines, separator)))


def _is_comment(line: str) -> bool:
    """Not `#N/A`, a label such as `#ff0000` with its numbers, or a column named `#`."""
    first, *rest = re.split(r"[,;|\t]", line.strip())
    if line.startswith(("# ", "##")) and first.strip("#"):
        return True
    return not (is_missing(first) or (rest and not first.strip("#")) or any(map(is_number, rest)))


def _split(lines: Iterable[str], separator: str) -> "_csv.Reader":
    if separator == " ":
        lines = (line.replace("\t", " ").strip() for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _sample(lines: list[str], separator: str) -> list[list[str]]:
    try:
        return [[cell.strip() for cell in row] for row in _split(lines, separator)]
    except csv.Error:
        return []


def _numeric_share(rows: list[list[str]]) -> float:
    """The share of cells that are numbers in a row of the usual width."""
    if not rows:
        return 0
    width = Counter(map(len, rows)).most_common(1)[0][0]
    numbers = sum(is_number(cell) for row in rows if len(row) == width for cell in row)
    return numbers / max(1, sum(bool(cell) for row in rows for cell in row))


def _read(path: Path) -> bytes:
    too_large = InputError(
        f"{path} is past the limit of {MAX_BYTES >> 30} GiB for a text table. Save it as .npy."
    )
    if path.stat().st_size > MAX_BYTES:
        raise too_large
    data = io.BytesIO()
    with open_plain(path) as file:
        while block := file.read(1 << 22):
            data.write(block)
            if data.tell() > MAX_BYTES:
                raise too_large
    return data.getvalue()


def _as_utf8(data: bytes, encoding: str | None, path: Path) -> bytes:
    if encoding is None and data.isascii() and b"\0" not in data:
        return data
    for candidate in [encoding] if encoding else _likely_encodings(data):
        try:
            text = data.decode(candidate)
        except LookupError as error:
            raise InputError(f"{option('encoding')} is {encoding!r}, which Python does not know.") from error
        except UnicodeError:
            continue
        start = text[:4096]
        if 20 * len(re.findall(r"[\x00-\x08\x0e-\x19]", start)) <= len(start):  # binary has more controls
            return text.lstrip("\ufeff").removesuffix("\x1a").encode()
    raise InputError(
        f"{path} is not an image, an idx, .npy or .npz file, or text in a known encoding. "
        f"Unpack an archive other than .zip first. For a table, save it as UTF-8 or set {option('encoding')}."
    )


def _likely_encodings(data: bytes) -> list[str]:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return [encoding]
    even, odd = data[0:512:2].count(0), data[1:512:2].count(0)
    if max(even, odd) > len(data[:512]) / 4:  # digits in UTF-16 are half zero bytes
        return ["utf-16-be" if even > odd else "utf-16-le"]
    return ["utf-8", "cp1252", "latin-1"]
