"""The layers of StyleGAN2's nets: equalised ones, resampling, and the modulated convolution.

An equalised layer stores unit-variance weights and scales them at each call, so that Adam moves every layer
at the same relative rate (Karras et al., 2018).
"""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from funcgan.errors import InputError
from funcgan.nets._parts import check_counts


def level_widths(resolution: int, width: int | None, max_width: int) -> list[int]:
    """The channels at 4×4, 8×8 and so on, up to `resolution`."""
    if resolution not in [2**power for power in range(4, 11)]:
        raise InputError(
            f"StyleGAN2's resolution must be a power of two from 16 to 1024, not {resolution!r}. "
            "Resize the images, or use DCGANGenerator and DCGANCritic, which take any size."
        )
    if width is None:
        width = 32 * 1024 // resolution  # configuration F has 32 channels at 1024 px
    check_counts(1, resolution=resolution, width=width, max_width=max_width)
    return [min(width << level, max_width) for level in reversed(range(int(math.log2(resolution)) - 1))]


def activate(features: Tensor) -> Tensor:
    """Leaky ReLU that keeps the variance. In fp16 it is clamped, so that the next layer cannot overflow."""
    features = F.leaky_relu(features, 0.2) * math.sqrt(2)
    return features.clamp(-256, 256) if features.dtype == torch.float16 else features


class EqualisedLinear(nn.Module):
    """(N, inputs) -> (N, outputs). `rate` multiplies the layer's learning rate."""

    def __init__(self, inputs: int, outputs: int, *, rate: float = 1.0, bias: float = 0.0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs) / rate)
        self.bias = nn.Parameter(torch.full((outputs,), bias / rate))
        self.rate, self.scale = rate, rate / math.sqrt(inputs)

    def forward(self, features: Tensor) -> Tensor:
        bias = self.bias if self.rate == 1 else self.bias * self.rate
        return F.linear(features, self.weight * self.scale, bias)


class EqualisedConv(nn.Module):
    """(N, inputs, H, W) -> (N, outputs, H, W), or half the size with `down`, which needs a kernel of 3."""

    def __init__(
        self, inputs: int, outputs: int, kernel: int, *, bias: bool = True, down: bool = False
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(outputs, inputs, kernel, kernel))
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None
        self.scale, self.padding, self.down = 1 / math.sqrt(inputs * kernel**2), kernel // 2, down

    def forward(self, features: Tensor) -> Tensor:
        if self.down:
            return downsampling_conv(features, self.weight * self.scale, self.bias)
        return F.conv2d(features, self.weight * self.scale, self.bias, padding=self.padding)


def _autocasts(tensor: Tensor) -> bool:
    device = tensor.device.type
    return (
        tensor.dtype != torch.float64
        and torch.amp.is_autocast_available(device)
        and torch.is_autocast_enabled(device)
    )


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype in which a convolution of `tensor` would run."""
    return torch.get_autocast_dtype(tensor.device.type) if _autocasts(tensor) else tensor.dtype


def without_autocast(tensor: Tensor) -> AbstractContextManager[object]:
    return torch.autocast(tensor.device.type, enabled=False) if _autocasts(tensor) else nullcontext()


def widened(tensor: Tensor) -> Tensor:
    """In float32, unless it is float64."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


class _Filter(torch.autograd.Function):
    """The filter [1, 3, 3, 1] on each axis, with zeros beyond the edge.

    Autograd's own double backward of a depthwise convolution loops over the channels. Filtering is linear, so
    each derivative is instead one more filtering, forward or transposed.
    """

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
    def setup_context(ctx: Any, inputs: tuple[Tensor, int, int, bool], output: Tensor) -> None:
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


_EPSILON = 1e-8


def modulated_conv(
    features: Tensor, weight: Tensor, scales: Tensor, *, demodulate: bool = True, up: bool = False
) -> Tensor:
    """Convolve features (N, I, H, W) with a weight (O, I, k, k) times each sample's scales (N, I).

    These are equations 1 to 3 of Karras et al. (2020).
    Scaling the activations before and after one shared convolution gives the same result as a weight for each
    sample, and avoids a grouped convolution, whose double backward is slow: see benchmarks/modulation.py.
    """
    dtype = compute_dtype(features)
    scales = widened(scales)
    if demodulate and dtype == torch.float16:
        # Demodulation cancels any factor, so this changes nothing but the range.
        scales = scales / (torch.linalg.vector_norm(scales.detach(), torch.inf, 1, keepdim=True) + _EPSILON)
    features = features.to(dtype) * scales.to(dtype)[:, :, None, None]
    if up:
        features = upsampling_conv(features, weight)
    else:
        features = F.conv2d(features, weight, padding=weight.shape[-1] // 2)
    if not demodulate:
        return features
    with without_autocast(features):
        variance = F.linear(scales.square(), widened(weight).square().sum((2, 3)))
    return features * (variance + _EPSILON).rsqrt().to(dtype)[:, :, None, None]
