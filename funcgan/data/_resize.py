"""One geometry and one filter for files and arrays: cover the target bicubically, then crop the centre."""

from PIL import Image
from torch import Tensor
from torch.nn import functional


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
