"""What StyleGAN2's nets share: equalised layers, the activation and the widths.

An equalised layer stores unit-variance weights and scales them at each call, so that Adam moves every layer
at the same relative rate (Karras et al., 2018).
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from funcgan.errors import InputError
from funcgan.nets._checks import check_counts
from funcgan.nets._resample import downsampling_conv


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
