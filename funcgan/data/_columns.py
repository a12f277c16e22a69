"""Column names, and finding a column by name or index."""

import re
import unicodedata
from collections.abc import Sequence
from numbers import Integral

from funcgan.data._options import option
from funcgan.errors import InputError


def default_names(count: int) -> list[str]:
    return [f"column_{index}" for index in range(count)]


def fold(name: str) -> str:
    """A name without the differences that people do not mean: case, spacing and Unicode form."""
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFKC", name)).strip().casefold()


def find_column(label: str | int, names: Sequence[str], source: str) -> int:
    """A name wins over an index, since a command line gives both as text."""
    if isinstance(label, str):
        if label in names:
            return names.index(label)
        alike = [index for index, name in enumerate(names) if fold(name) == fold(label)]
        if len(alike) == 1:
            return alike[0]
        if re.fullmatch(r"[+-]?\d+", label.strip()):
            label = int(label)
    if isinstance(label, Integral) and not isinstance(label, bool) and -len(names) <= label < len(names):
        return int(label) % len(names)
    listed = ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")
    raise InputError(
        f"{source} has no column {label!r}. Set {option('label')} to a name ({listed}) "
        f"or an index from {-len(names)} to {len(names) - 1}."
    )
