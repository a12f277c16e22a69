"""One image file's bytes to upright pixels, and the resizing that files and arrays share."""

import io
from typing import NamedTuple

import numpy as np
from einops import rearrange, repeat
from PIL import ExifTags, Image, ImageOps
from torch import Tensor
from torch.nn import functional

from funcgan.data._options import option

_GREY = {"1", "L", "LA", "La"}
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}


class Header(NamedTuple):
    size: tuple[int, int]  # upright height and width
    grey: bool
    deep: bool  # more than 8 bits


def read_header(data: bytes) -> Header:
    with _open(data) as picture:
        # The base method looks at the header alone, where PNG's own would decode the pixels.
        turned = Image.Image.getexif(picture).get(ExifTags.Base.Orientation) in (5, 6, 7, 8)
        if turned and picture.format == "TIFF":  # Pillow turns these itself as it loads them
            picture.load()
            turned = False
        size = (picture.width, picture.height) if turned else (picture.height, picture.width)
        return Header(size, picture.mode in _GREY or _deep(picture), _deep(picture))


def decode(
    data: bytes, shape: tuple[int, int, int], dtype: np.dtype, value_range: tuple[float, float] | None
) -> np.ndarray:
    """The first frame as (C, H, W), spanning the range of `dtype`, which is uint8 or uint16."""
    channels, size, white = shape[0], shape[1:], np.iinfo(dtype).max
    with _open(data) as picture:
        ImageOps.exif_transpose(picture, in_place=True)
        if _deep(picture):
            grey = np.asarray(resize_picture(_unit_grey(picture, value_range), size))
            pixels = repeat(np.rint(grey.clip(0, 1) * white), "h w -> c h w", c=channels).astype(dtype)
            pixels[3:] = white
            return pixels
        pixels = np.atleast_3d(np.asarray(resize_picture(_eight_bit(picture, channels), size)))
    return rearrange(pixels, "h w c -> c h w").astype(dtype) * dtype.type(white // 255)


def _open(data: bytes) -> Image.Image:
    try:
        picture = Image.open(io.BytesIO(data))
    except Image.UnidentifiedImageError:
        raise ValueError("not an image that Pillow can read" if data else "empty file") from None
    if picture.format == "EPS":  # decoding it would run Ghostscript
        raise ValueError("PostScript, not an image")
    return picture


def _deep(picture: Image.Image) -> bool:
    return picture.mode.startswith(("I", "F"))


def _unit_grey(picture: Image.Image, value_range: tuple[float, float] | None) -> Image.Image:
    """Pillow's own conversion would clip these modes at 255."""
    values = np.asarray(picture).astype(np.float32)
    black, white = value_range or (0, 1 if picture.mode == "F" else 65535)
    if not np.isfinite(values).all():
        raise ValueError("holds NaN or infinity")
    if value_range is None and not black - 1e-3 <= values.min() <= values.max() <= white + 1e-3:
        raise ValueError(f"has values outside {black}..{white}; set {option('value_range')}")
    if "transparency" in picture.info:
        values[values == picture.info["transparency"]] = white
    return Image.fromarray(((values - black) / (white - black)).clip(0, 1))


def _eight_bit(picture: Image.Image, channels: int) -> Image.Image:
    if picture.has_transparency_data:
        picture = picture.convert("RGBA")
        if channels != 4:  # the colour under a transparent pixel is arbitrary, so show it on white
            picture = Image.alpha_composite(Image.new("RGBA", picture.size, "white"), picture)
    elif picture.mode not in ("L", "RGB"):
        picture = picture.convert("RGB")
    return picture if picture.mode == _MODES[channels] else picture.convert(_MODES[channels])


def resize_picture(picture: Image.Image, target: tuple[int, int]) -> Image.Image:
    height, width = target
    if picture.size == (width, height):
        return picture
    (full_height, full_width), (top, left) = _cover((picture.height, picture.width), target)
    # Only the part that survives the crop is resampled, so a long strip never becomes a huge intermediate.
    box = (
        left * picture.width / full_width,
        top * picture.height / full_height,
        (left + width) * picture.width / full_width,
        (top + height) * picture.height / full_height,
    )
    return picture.resize((width, height), Image.Resampling.BICUBIC, box=box)


def resize_batch(images: Tensor, target: tuple[int, int]) -> Tensor:
    """(N, C, H, W) floats to (N, C, *target)."""
    full, (top, left) = _cover((images.shape[2], images.shape[3]), target)
    if full != images.shape[2:]:
        images = functional.interpolate(images, size=full, mode="bicubic", antialias=True)
    return images[:, :, top : top + target[0], left : left + target[1]]


def _cover(source: tuple[int, int], target: tuple[int, int]) -> tuple[tuple[int, int], tuple[int, int]]:
    """The smallest size of the source's proportions that covers the target, and the crop's corner in it."""
    scale = max(target[0] / source[0], target[1] / source[1])
    height, width = round(source[0] * scale), round(source[1] * scale)
    return (height, width), ((height - target[0]) // 2, (width - target[1]) // 2)
