"""A numeric table, and the scaling between its units and a network's."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from funcgan.data._dataset import Items, digest
from funcgan.data._labels import Labels
from funcgan.errors import InputError


@dataclass(frozen=True)
class Scaling:
    """Maps each column's `low`..`high` linearly onto [-1, 1]. A constant column maps to 0 and back.

    `Scaling(**table.describe()["scaling"])` rebuilds a table's scaling.
    """

    low: Sequence[float]
    high: Sequence[float]

    def __post_init__(self) -> None:
        object.__setattr__(self, "low", tuple(map(float, self.low)))
        object.__setattr__(self, "high", tuple(map(float, self.high)))
        if len(self.low) != len(self.high):
            raise InputError(f"low= has {len(self.low)} columns and high= has {len(self.high)}; match them.")

    @classmethod
    def from_description(cls, description: Mapping[str, Any]) -> "Scaling":
        """The scaling in a `Table.describe()` record."""
        if "scaling" not in description:
            raise InputError("This description has no scaling. Pass what Table.describe() returned.")
        return cls(**description["scaling"])

    def apply(self, values: np.ndarray | Tensor) -> Tensor:
        """Rows in the table's units, as float32 items. Values beyond low..high are not clipped."""
        centre, radius = self._centre_and_radius()
        scaled = self._rows(values) - centre
        scaled /= np.where(radius > 0, radius, np.inf)
        return torch.from_numpy(scaled.astype(np.float32, order="C"))

    def invert(self, items: np.ndarray | Tensor) -> np.ndarray:
        """Items or generated samples, as float64 rows in the table's units."""
        centre, radius = self._centre_and_radius()
        return self._rows(items) * radius + centre

    def _centre_and_radius(self) -> tuple[np.ndarray, np.ndarray]:
        low, high = np.array(self.low) / 2, np.array(self.high) / 2  # halved first, so no sum overflows
        return high + low, high - low

    def _rows(self, rows: np.ndarray | Tensor) -> np.ndarray:
        if isinstance(rows, Tensor):
            rows = rows.detach().cpu().double().numpy()
        rows = np.asarray(rows, np.float64)
        if rows.shape[-1:] != (len(self.low),):
            raise InputError(f"The scaling is for rows of {len(self.low)} columns, not shape {rows.shape}.")
        return rows


class Table(Items):
    """A table from `load`. Item i is row i of `values` under `scaling`, as a float32 vector."""

    def __init__(
        self,
        values: np.ndarray,
        columns: Sequence[str],
        labels: Labels | None = None,
        scaling: Scaling | None = None,
    ) -> None:
        super().__init__(len(values), values.shape[1:], labels)
        self.values = np.ascontiguousarray(values, np.float64)
        self.columns = tuple(columns)
        self.scaling = scaling or fit_scaling(self.values)
        self._items = self.scaling.apply(self.values).numpy()

    def describe(self) -> dict[str, Any]:
        return self._describe("table", digest(self.values)) | {
            "columns": list(self.columns),
            "scaling": {"low": list(self.scaling.low), "high": list(self.scaling.high)},
        }

    def _scaled_as(self, scaling: Scaling) -> "Table":
        labels = None if self.labels is None else Labels(self.labels.numpy(), self.classes)
        return Table(self.values, self.columns, labels, scaling)

    def _gather(self, rows: np.ndarray) -> np.ndarray:
        return self._items.take(rows, axis=0)


def fit_scaling(values: np.ndarray) -> Scaling:
    return Scaling(values.min(axis=0), values.max(axis=0))
