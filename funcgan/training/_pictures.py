"""Samples and loss curves as PNG, and samples as a table."""

import io
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange
from PIL import Image
from torch import Tensor

from funcgan.data import Scaling, write_table
from funcgan.training._charts import BLUE, GREY, chart, sheet

Description = Mapping[str, Any]  # From `describe()` of the training data; empty if there is none.

_MAX_HISTOGRAMS = 25
_TILE = 64  # Smaller images are enlarged up to this side.


def is_images(samples: Tensor) -> bool:
    return samples.ndim == 4 or (samples.ndim == 3 and min(samples.shape[1:]) >= 8)


def grid_columns(classes: int, count: int = 64) -> int:
    """Labels go through the classes in turn, so this gives each class a column."""
    return classes if 2 <= classes <= 16 else math.ceil(math.sqrt(count))


def png(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()


def samples_picture(samples: Tensor, real: Tensor | None, data: Description, classes: int) -> Image.Image:
    if is_images(samples):
        unit_range = "kind" not in data and real is not None and bool(real.min() >= 0)
        return _grid(samples * 2 - 1 if unit_range else samples, grid_columns(classes, len(samples)))
    names, fake = table(samples, data)
    sets = [(fake, BLUE)]
    if real is not None and real.shape[1:] == samples.shape[1:]:
        sets.insert(0, (table(real, data)[1], GREY))
    legend = " (real in grey)" if len(sets) == 2 else ""
    if len(names) == 2:
        series = [(rows[:, 0], rows[:, 1], colour) for rows, colour in sets]
        return chart(f"{names[1]} against {names[0]}{legend}", series, dots=True, size=(560, 526))
    return sheet([_histogram(name + legend, i, sets) for i, name in enumerate(names[:_MAX_HISTOGRAMS])])


def write_samples(path: Path, samples: Tensor, data: Description, classes: int) -> None:
    """As CSV, in the units and under the column names of the training table."""
    names, rows = table(samples, data)
    columns: dict[str, Any] = dict(zip(names, rows.T, strict=True))
    if classes:
        known = data["classes"] if len(data.get("classes", ())) == classes else range(classes)
        title = "label"
        while title in columns:
            title += "_"
        columns[title] = [known[row % classes] for row in range(len(rows))]
    write_table(path, columns)


def curves(rows: Sequence[Mapping[str, Any]]) -> Image.Image:
    points: dict[str, list[tuple[int, float]]] = {}
    for row in rows:
        for name, value in row.items():
            if name not in ("step", "seconds") and isinstance(value, int | float):
                points.setdefault(name, []).append((row["step"], value))
    arrays = {name: np.array(pairs, float) for name, pairs in points.items()}
    charts = [chart(name, [(pairs[:, 0], pairs[:, 1], BLUE)]) for name, pairs in arrays.items()]
    return sheet(charts or [Image.new("RGB", (1, 1), "white")])


def picture(image: Tensor) -> Image.Image:
    """(C, H, W) in [-1, 1]. With an unusual number of channels, the first is shown."""
    pixels = ((image.detach().cpu().float().nan_to_num().clamp(-1, 1) + 1) * 127.5).round().to(torch.uint8)
    pixels = pixels if pixels.ndim == 3 else pixels[None]
    return Image.fromarray((pixels.permute(1, 2, 0) if len(pixels) in (3, 4) else pixels[0]).numpy())


def _grid(images: Tensor, columns: int) -> Image.Image:
    images = (images if images.ndim == 4 else images[:, None]).detach().cpu().float()
    zoom = max(1, _TILE // max(images.shape[2:]))
    images = images.repeat_interleave(zoom, 2).repeat_interleave(zoom, 3)
    images = F.pad(images, (1, 1, 1, 1, 0, 0, 0, -len(images) % columns))
    return picture(rearrange(images, "(row column) c h w -> c (row h) (column w)", column=columns))


def table(samples: Tensor, data: Description) -> tuple[list[str], np.ndarray]:
    rows = samples.detach().reshape(len(samples), -1).cpu().double().numpy()
    if len(data.get("columns", ())) == rows.shape[1]:
        return list(data["columns"]), Scaling.from_description(data).invert(rows)
    return [f"column_{i}" for i in range(rows.shape[1])], rows


def _histogram(title: str, index: int, sets: Sequence[tuple[np.ndarray, str]]) -> Image.Image:
    columns = [(rows[np.isfinite(rows[:, index]), index], colour) for rows, colour in sets]
    edges = np.histogram_bin_edges(np.concatenate([column for column, _ in columns]).astype("f4"), 24)
    series = []
    for column, colour in columns:
        shares = np.histogram(column.astype("f4"), edges)[0] / max(1, len(column))
        series.append((edges.repeat(2).astype(float), np.pad(shares.repeat(2), 1), colour))
    return chart(title, series, size=(300, 180))
