"""Resampling with the filter [1, 3, 3, 1] on each axis, and zeros beyond the edge.

The filter is a sum of shifted slices, which Inductor fuses. A depthwise convolution's double backward loops
over the channels, and a chain of average pools is slower both to compile and to run.
"""

import torch.nn.functional as F
from einops import rearrange
from torch import Tensor


def _blur(images: Tensor, before: int, after: int, *, stride: int = 1, gain: float = 1.0) -> Tensor:
    """Pad both axes, then filter: each side becomes (side + before + after - 4) // stride + 1.

    `gain` applies to each axis. Upsampling needs 2, since every other pixel is an inserted zero.
    """
    images = F.pad(images, (before, after, before, after))
    for axis in (2, 3):
        span = images.shape[axis] - 3
        a, b, c, d = (images[(slice(None),) * axis + (slice(tap, tap + span, stride),)] for tap in range(4))
        images = ((a + d) * (gain / 8)).add(b + c, alpha=3 * gain / 8)
    return images


def upsample(images: Tensor) -> Tensor:
    """(N, C, H, W) -> (N, C, 2H, 2W)."""
    cells = F.pad(rearrange(images, "n c h w -> n c h 1 w 1"), (0, 1, 0, 0, 0, 1))
    return _blur(rearrange(cells, "n c h y w x -> n c (h y) (w x)"), 2, 1, gain=2)


def downsample(images: Tensor) -> Tensor:
    """(N, C, 2H, 2W) -> (N, C, H, W)."""
    return _blur(images, 1, 1, stride=2)


def upsampling_conv(images: Tensor, weight: Tensor) -> Tensor:
    """(N, I, H, W) -> (N, O, 2H, 2W), for a weight (O, I, 3, 3). Filtering last skips the inserted zeros."""
    return _blur(F.conv_transpose2d(images, weight.transpose(0, 1), stride=2), 1, 1, gain=2)


def downsampling_conv(images: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """(N, I, 2H, 2W) -> (N, O, H, W), for a weight (O, I, 3, 3). Filtering first skips the dropped pixels."""
    return F.conv2d(_blur(images, 2, 2), weight, bias, stride=2)
