"""From a user's files to batches on the device. See docs/data.md."""

from funcgan.data._batches import Batches, prefetch
from funcgan.data._columns import Columns
from funcgan.data._domains import Domains
from funcgan.data._items import Images, Pairs
from funcgan.data._load import load, splits
from funcgan.data._records import Records
from funcgan.data._table import Scaling, Table, write_table

__all__ = [
    "Batches",
    "Columns",
    "Domains",
    "Images",
    "Pairs",
    "Records",
    "Scaling",
    "Table",
    "load",
    "prefetch",
    "splits",
    "write_table",
]
