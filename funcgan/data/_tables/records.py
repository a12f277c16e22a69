"""A table with columns of any kind, as a data set."""

import contextlib
import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, cast

import numpy as np
import torch

from funcgan._base import checks
from funcgan._base.files import JsonObject, PathLike
from funcgan.data._items import Items, digest
from funcgan.data._options import Options, warn
from funcgan.data._tables.codec import described
from funcgan.data._tables.column import Column, Name
from funcgan.data._tables.reader import LEGACY_READER, READER
from funcgan.errors import FuncganWarning, InputError

if TYPE_CHECKING:
    import pandas as pd

    from funcgan.data._tables.learning import Learned

_FEWEST_ROWS = 10
_FOR_OLD_WEIGHTS = "To use weights from that release, read the table with funcgan.data.LegacyRecords."


class Records(Items):
    """A table with categories, numbers, dates and empty cells. Item i is training row i as a float32 vector.

    `columns` has the kinds and the rules, and makes new rows. `rows` and `held_out` are DataFrames of the
    learned columns. `near_rules` has the rules that only a few rows break, each with the number of those.

    Args:
        source: A pandas DataFrame, or the path of a text table or a Parquet file.
        kinds: By column, a kind in place of the inferred one: "category", "boolean", "integer", "decimal",
            "date", "identifier" or "text". A date can have its format, as in "date:%d/%m/%Y".
        holdout: The share of the rows that is kept from training, to score against.
        rules: True finds and keeps the rules that every row obeys. A list does so too, and adds rules that a
            few rows break, such as "end >= start", "total = net + tax" or "district -> city". Those rows are
            left out. By default the table is encoded as in funcgan 0.1.0, so that weights from then still
            suit it, and its rules are found only if you pass it straight to `funcgan.recipes.tabular`.
        drop_rules: Found rules not to keep, as `columns.rules` spells them, or columns to have no rules.
        decimal: As in `load`.
        header: As in `load`.
        encoding: As in `load`.
        skip_notes: As in `load`.
    """

    near_rules: Mapping[str, int] = {}
    arguments: dict[str, Any] | None = None  # For reading the table again as an earlier release did.
    encoding_version = 1  # For the first release's pickles, which lack it.
    _reader = READER
    # The columns as read today and by the first release, for as long as `find_rules` may run.
    _undecided: tuple[list[Column], list[Column]] | None = None
    _is_in_use = False  # Whether the caller may hold nets or encoded rows that suit only this encoding.

    def __init__(
        self,
        source: "PathLike | pd.DataFrame",
        kinds: Mapping[Name, str] | None = None,
        *,
        holdout: float = 0.0,
        rules: Literal[True] | Sequence[str] | None = None,
        drop_rules: Sequence[str] = (),
        decimal: str | None = None,
        header: bool | None = None,
        encoding: str | None = None,
        skip_notes: bool | None = None,
    ) -> None:
        from funcgan.data._tables.kinds import read_typed  # These import pandas.
        from funcgan.data._tables.learning import learn_whole_columns, obeying

        checks.within("holdout", holdout, high=1)
        if rules is False:
            raise InputError("rules= takes True or a list. To drop rules, name them in drop_rules=.")
        asks_for_rules = rules is not None or bool(drop_rules)
        rules, drop_rules = (
            () if texts in (None, True) else [texts] if isinstance(texts, str) else texts
            for texts in (rules, drop_rules)
        )
        given: JsonObject = {
            "decimal": decimal,
            "header": header,
            "encoding": encoding,
            "skip_notes": skip_notes,
        }
        try:
            table, each = read_typed(source, kinds or {}, Options(**given, reader=self._reader))
        except InputError as error:
            if not asks_for_rules and _legacy_reading(source, kinds, given) is not None:
                raise InputError(f"{error} funcgan 0.1.0 did not refuse this. {_FOR_OLD_WEIGHTS}") from None
            raise

        # The caller may go on to change folder, or to add columns to the DataFrame.
        if isinstance(source, str | os.PathLike):
            source = os.path.abspath(os.path.expanduser(source))
        else:
            source = cast("pd.DataFrame", source).copy(deep=False)
        stated = {"kinds": kinds, "holdout": holdout, "rules": rules, "drop_rules": drop_rules}
        self.arguments = {"source": source, **stated, **given}
        held = _held_out(table, each, holdout)
        if (count := int((~held).sum())) < _FEWEST_ROWS:
            raise InputError(f"The table has {count} rows to train on. Give it {_FEWEST_ROWS} or more.")
        learned = [column.name for column in each if column.is_learned]
        if not learned:
            raise InputError(
                "The table has only identifiers and free text. Set the kind of a column to learn."
            )
        self.rows, self.held_out = (table.loc[part, learned].reset_index(drop=True) for part in (~held, held))
        each = [_numbered(column, table[column.name]) for column in each]
        self.rows = obeying(each, self.rows, rules)

        def read_before() -> list[Column] | None:
            return _if_read_rightly(_legacy_reading(source, kinds, given), table, each)

        self._undecided = None
        if self._reader is LEGACY_READER:
            self._encode(1, learn_whole_columns(each, self.rows))
        elif not asks_for_rules and (before := read_before()):
            self._undecided = each, before
            self._encode(1, learn_whole_columns(before, self.rows))
        else:
            self._encode(2, _with_rules(each, self.rows, rules, drop_rules, read_before))
            if not asks_for_rules:
                warn(
                    "funcgan 0.1.0 misread some cells of this table, so nets that were trained then "
                    f"do not fit these Records. {_FOR_OLD_WEIGHTS} Otherwise pass rules=True, which ends "
                    "this warning."
                )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "arguments"}

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one encoded row."""
        self._is_in_use = True
        return cast(tuple[int, ...], vars(self)["shape"])

    @shape.setter
    def shape(self, shape: tuple[int, ...]) -> None:
        vars(self)["shape"] = shape

    def describe(self) -> JsonObject:
        return self._describe("records", self._content) | described(self.columns)

    def find_rules(self) -> None:
        """Changes these `Records`, and their `columns`, to what `rules=True` would have made.

        `funcgan.recipes.tabular` calls this. It does nothing if the rules were asked for already, or if the
        encoding was chosen for weights from funcgan 0.1.0. If you have read `shape` or taken items, your own
        nets or tensors may depend on the encoding, so it only warns of the rules that are not kept.
        """
        if self._undecided is None:
            return
        each, before = self._undecided
        learned = _with_rules(each, self.rows, (), (), lambda: before)
        if not self._is_in_use:
            vars(self.columns).update(vars(learned.columns))
            self._encode(2, learned._replace(columns=self.columns))
        elif learned.columns.latent_size != self.columns.latent_size:
            warn(
                "New rows may break this table's rules, such as orders and sums. Keeping those would change "
                "the encoding, and you have already read the shape of these Records or taken items from "
                "them. To keep the rules, make the Records with rules=True."
            )
        self._undecided = None

    def _encode(self, version: int, learned: "Learned") -> None:
        columns, cells, self.near_rules = learned
        self.columns, self.encoding_version = columns, version
        slots = {i: columns.parts[i].slots(cells[i]).astype(np.int16) for i in columns.learned}
        self._slots = np.stack(list(slots.values()), 1)
        ranks = np.zeros((len(self.rows), len(columns.gates)), np.int32)
        self._scores = np.zeros(ranks.shape, np.float32)
        for place, index in enumerate(columns.scored):
            part = columns.parts[index]
            groups = np.where(slots[index] == len(part.values), part.groups(slots), -1)
            for group in range(1 + len(part.group_quantiles)):
                # Ties are broken at random, so that the scores have no steps for the generator to copy.
                rows = np.random.RandomState(index).permutation(np.flatnonzero(groups == group))
                order = rows[cells[index][rows].argsort(kind="stable")]
                ranks[order, place] = np.arange(1, len(rows) + 1)
                shares = torch.from_numpy((ranks[order, place] - 0.5) / len(rows))
                self._scores[order, place] = torch.special.ndtri(shares).float().numpy()
        self._content = digest(self._slots) + digest(ranks) + ("rules" if version > 1 else "")
        self._starts = np.cumsum(columns.sizes) - columns.sizes
        super().__init__(len(self.rows), (sum(columns.sizes) + len(columns.gates),), None)

    def _gather(self, rows: np.ndarray) -> np.ndarray:
        items = np.zeros((len(rows), *self.shape), np.float32)  # Reading `shape` marks the encoding as used.
        np.put_along_axis(items, self._slots[rows] + self._starts, 1, axis=1)
        items[:, sum(self.columns.sizes) :] = self._scores[rows]
        return items


def _with_rules(
    each: list[Column],
    rows: "pd.DataFrame",
    rules: Sequence[str],
    dropped: Sequence[str],
    read_before: Callable[[], list[Column] | None],
) -> "Learned":
    """The second encoding. Unless that equals the first, a generator for one cannot run on the other."""
    from funcgan.data._tables.learning import learn, learn_whole_columns

    learned = learn(each, rows, rules, dropped)
    found = described(learned.columns)
    before = None if "parts" in found else read_before()  # The first encoding has no parts.
    if before is None or found != described(learn_whole_columns(before, rows).columns):
        learned.columns.latent_size += 1
    return learned


def _legacy_reading(
    source: "PathLike | pd.DataFrame", kinds: Mapping[Name, str] | None, given: JsonObject
) -> "tuple[pd.DataFrame, list[Column]] | None":
    from funcgan.data._tables.kinds import read_typed

    with warnings.catch_warnings(action="ignore", category=FuncganWarning), contextlib.suppress(InputError):
        return read_typed(source, kinds or {}, Options(**given, reader=LEGACY_READER))
    return None


def _if_read_rightly(
    reading: "tuple[pd.DataFrame, list[Column]] | None", table: "pd.DataFrame", columns: list[Column]
) -> list[Column] | None:
    """The columns of the first release's `reading`, unless that gives other values than today's does."""
    if reading is None or not reading[0].equals(table):
        return None
    for column in (column for column in columns if column.zone):
        # That release dropped the zone. This leaves a time right, but gives a plain day a wrong hour.
        local = table[column.name].dt.tz_localize("UTC").dt.tz_convert(column.zone).dt.tz_localize(None)
        if local.equals(local.dt.normalize()):
            return None
    before = [_numbered(column, table[column.name]) for column in reading[1]]
    return before if before == [replace(column, zone="") for column in columns] else None


def _held_out(table: "pd.DataFrame", columns: list[Column], share: float) -> np.ndarray:
    """A fixed random choice of rows. A row of each category stays, so that a rare one is still learned."""
    order, held = np.random.RandomState(0).permutation(len(table)), np.zeros(len(table), bool)
    stays = np.zeros(len(table), bool)
    for column in columns:
        if column.kind in ("category", "boolean"):
            stays |= ~table[column.name].iloc[order].duplicated(keep="last").to_numpy()
    held[order[~stays][: int(share * len(table))]] = True
    return held


def _numbered(column: Column, typed: "pd.Series") -> Column:
    """New whole-number identifiers start past the real ones, so that none is a real one."""
    if column.kind == "identifier" and typed.dtype.kind == "f" and 0 <= typed.max() < 2**52:
        return replace(column, first_id=int(typed.max()) + 1)
    return column
