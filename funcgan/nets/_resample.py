"""Resampling with the filter [1, 3, 3, 1] on each axis, and zeros beyond the edge.

That filter is three 2×2 box filters in a row, so average pooling computes it. Pooling's derivatives are
single operations that keep the memory format; a depthwise convolution's double backward loops over channels.
"""

import torch.nn.functional as F
from einops import repeat
from torch import Tensor


def _box(images: Tensor, *, grow: bool, gain: int = 1) -> Tensor:
    """Each side grows or shrinks by one."""
    return F.avg_pool2d(images, 2, stride=1, padding=int(grow), divisor_override=4 // gain)


def upsample(images: Tensor) -> Tensor:
    """(N, C, H, W) -> (N, C, 2H, 2W). Repeating the pixels is the first box."""
    repeated = repeat(images, "n c h w -> n c (h 2) (w 2)")
    return _box(_box(repeated, grow=True), grow=False)


def downsample(images: Tensor) -> Tensor:
    """(N, C, 2H, 2W) -> (N, C, H, W)."""
    return F.avg_pool2d(_box(_box(images, grow=True), grow=False), 2)


def upsampling_conv(images: Tensor, weight: Tensor) -> Tensor:
    """(N, I, H, W) -> (N, O, 2H, 2W), for a weight (O, I, 3, 3). Filtering last skips the inserted zeros."""
    spread = F.conv_transpose2d(images, weight.transpose(0, 1), stride=2)
    return _box(_box(_box(spread, grow=True), grow=False), grow=False, gain=4)


def downsampling_conv(images: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """(N, I, 2H, 2W) -> (N, O, H, W), for a weight (O, I, 3, 3). Filtering first skips the dropped pixels."""
    return F.conv2d(_box(_box(_box(images, grow=True), grow=True), grow=False), weight, bias, stride=2)
