"""Resampling with the filter [1, 3, 3, 1] on each axis, and zeros beyond the edge.

Autograd's own double backward of a depthwise convolution loops over the channels. Filtering is linear, so
each derivative is instead one more filtering, forward or transposed.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class _Filter(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(images: Tensor, stride: int, padding: int, transposed: bool) -> Tensor:
        channels = images.shape[1]
        position = torch.arange(4, device=images.device, dtype=images.dtype)
        taps = (4 - (2 * position - 3).abs()) / 8
        kernel = (taps[:, None] * taps).expand(channels, 1, 4, 4).contiguous()
        if transposed and stride > 1:
            return F.conv_transpose2d(images, kernel, None, stride, padding, groups=channels)
        # The filter is symmetric, so at stride 1 its transpose only pads differently.
        return F.conv2d(images, kernel, None, stride, 3 - padding if transposed else padding, groups=channels)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.stride, ctx.padding, ctx.transposed = inputs[1:]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:  # type: ignore[override]
        return _Filter.apply(gradient, ctx.stride, ctx.padding, not ctx.transposed), None, None, None


def upsample(images: Tensor) -> Tensor:
    """(N, C, H, W) -> (N, C, 2H, 2W). The gain of 4 makes up for the inserted zeros."""
    return _Filter.apply(images * 4, 2, 1, True)


def downsample(images: Tensor) -> Tensor:
    """(N, C, 2H, 2W) -> (N, C, H, W)."""
    return _Filter.apply(images, 2, 1, False)


def upsampling_conv(images: Tensor, weight: Tensor) -> Tensor:
    """(N, I, H, W) -> (N, O, 2H, 2W), for a weight (O, I, 3, 3). Filtering last skips the inserted zeros."""
    return _Filter.apply(F.conv_transpose2d(images, weight.transpose(0, 1) * 4, stride=2), 1, 1, False)


def downsampling_conv(images: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """(N, I, 2H, 2W) -> (N, O, H, W), for a weight (O, I, 3, 3). Filtering first skips the dropped pixels."""
    return F.conv2d(_Filter.apply(images, 1, 2, False), weight, bias, stride=2)
