"""Small line and scatter charts. Pillow draws one in milliseconds, which a 70 µs step can afford."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

GREY, BLUE = "#b4b4b4", "#1764c0"
Series = tuple[np.ndarray, np.ndarray, str]  # x, y and a colour.

_LEFT, _TOP, _RIGHT, _BOTTOM = 58, 24, 22, 22


@functools.cache
def _font() -> Any:
    return ImageFont.load_default(12)


def _span(columns: Sequence[np.ndarray], margin: float) -> tuple[float, float]:
    values = np.concatenate(columns)
    values = values[np.isfinite(values)]
    low, high = (float(values.min()), float(values.max())) if values.size else (0.0, 0.0)
    pad = (high - low) * margin if high - low > 1e-9 * abs(high) else abs(high) * 0.1 or 1.0
    return low - pad, high + pad


def _ticks(low: float, high: float) -> list[float]:
    power = 10.0 ** math.floor(math.log10((high - low) / 5))
    gap = next(power * factor for factor in (1, 2, 5, 10, 20) if (high - low) / (power * factor) <= 5)
    return [gap * i for i in range(math.ceil(low / gap), math.floor(high / gap) + 1)]


def chart(
    title: str, series: Sequence[Series], *, dots: bool = False, size: tuple[int, int] = (360, 220)
) -> Image.Image:
    """With `dots` the axes fit the first series and then some, so that they hold still over time."""
    image = Image.new("RGB", size, "white")
    draw = ImageDraw.Draw(image)
    right, bottom = size[0] - _RIGHT, size[1] - _BOTTOM
    fitted, margin = (series[:1], 0.2) if dots else (series, 0.04)
    x_span, y_span = _span([s[0] for s in fitted], margin), _span([s[1] for s in fitted], margin)

    def across(x: Any) -> Any:
        return np.interp(x, x_span, (_LEFT, right))

    def down(y: Any) -> Any:
        return np.interp(y, y_span, (bottom, _TOP))

    draw.text((_LEFT, 5), title, "black", _font())
    for tick in _ticks(*x_span):
        draw.line((across(tick), _TOP, across(tick), bottom), "#eeeeee")
        draw.text((across(tick), bottom + 4), f"{tick:g}", "#444444", _font(), "ma")
    for tick in _ticks(*y_span):
        draw.line((_LEFT, down(tick), right, down(tick)), "#eeeeee")
        draw.text((_LEFT - 4, down(tick)), f"{tick:g}", "#444444", _font(), "rm")
    draw.rectangle((_LEFT, _TOP, right, bottom), outline="#888888")
    for x, y, colour in series:
        points = np.stack([across(x), down(y)], 1)[np.isfinite(x) & np.isfinite(y)]
        if dots or len(points) == 1:
            spots = points[:, None] + [(i, j) for i in (-1, 0, 1) for j in (-1, 0, 1) if not i * j]
            draw.point(spots.ravel().tolist(), colour)
        else:
            draw.line(points.ravel().tolist(), colour, 2 if len(points) < 200 else 1)
    return image


def sheet(charts: Sequence[Image.Image]) -> Image.Image:
    columns = math.ceil(math.sqrt(len(charts)))
    width, height = charts[0].size
    image = Image.new("RGB", (columns * width, math.ceil(len(charts) / columns) * height), "white")
    for index, part in enumerate(charts):
        image.paste(part, (index % columns * width, index // columns * height))
    return image
