"""StyleGAN2's synthesis network, with skip outputs (Karras et al., 2020, figures 2d and 7b)."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn

from funcgan.nets._checks import check_batch, check_counts
from funcgan.nets._modulation import modulated_conv
from funcgan.nets._precision import without_autocast
from funcgan.nets._resample import upsample
from funcgan.nets._spec import recorded
from funcgan.nets._style_layers import EqualisedLinear, activate, level_widths


class _Modulated(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel: int, style_size: int) -> None:
        super().__init__()
        self.affine = EqualisedLinear(style_size, inputs, bias=1.0)
        self.weight = nn.Parameter(torch.randn(outputs, inputs, kernel, kernel))
        self.bias = nn.Parameter(torch.zeros(outputs))
        self.scale = 1 / math.sqrt(inputs * kernel**2)

    def convolve(self, features: Tensor, style: Tensor, *, demodulate: bool, up: bool = False) -> Tensor:
        with without_autocast(style):
            scales = self.affine(style)
        return modulated_conv(features, self.weight * self.scale, scales, demodulate=demodulate, up=up)


class _StyledConv(_Modulated):
    """Features (N, inputs, H, W), a style (N, style_size) and noise with a value for each output pixel."""

    def __init__(self, inputs: int, outputs: int, style_size: int, *, up: bool = False) -> None:
        super().__init__(inputs, outputs, 3, style_size)
        self.noise_strength = nn.Parameter(torch.zeros(()))
        self.up = up

    def forward(self, features: Tensor, style: Tensor, noise: Tensor | None) -> Tensor:
        features = self.convolve(features, style, demodulate=True, up=self.up)
        if noise is not None:
            noise = noise.unflatten(1, (1, *features.shape[2:]))
            features = features + (noise * self.noise_strength).to(features.dtype)
        return activate(features + self.bias.to(features.dtype)[:, None, None])


class _ToImage(_Modulated):
    def __init__(self, inputs: int, channels: int, style_size: int) -> None:
        super().__init__(inputs, channels, 1, style_size)

    def forward(self, features: Tensor, style: Tensor) -> Tensor:
        # The bias widens the result, so the skip outputs add up in the weights' precision.
        return self.convolve(features, style, demodulate=False) + self.bias[:, None, None]


class StyleSynthesis(nn.Module):
    """Styles (N, num_layers, style_size) -> images (N, channels, resolution, resolution), not bounded.

    `width` is the number of channels at the full resolution; it doubles at each lower one, up to `max_width`.
    The default is the paper's configuration F. `noise=False` leaves out the per-pixel noise.
    """

    @recorded
    def __init__(
        self,
        resolution: int,
        channels: int = 3,
        style_size: int = 512,
        *,
        width: int | None = None,
        max_width: int = 512,
    ) -> None:
        super().__init__()
        check_counts(1, channels=channels, style_size=style_size)
        widths = level_widths(resolution, width, max_width)
        self.shape, self.style_size = (channels, resolution, resolution), style_size
        self.num_layers = 2 * len(widths)
        self.constant = nn.Parameter(torch.randn(1, widths[0], 4, 4))
        self.convs = nn.ModuleList([_StyledConv(widths[0], widths[0], style_size)])
        for inputs, outputs in pairwise(widths):
            self.convs.append(_StyledConv(inputs, outputs, style_size, up=True))
            self.convs.append(_StyledConv(outputs, outputs, style_size))
        self.to_images = nn.ModuleList(_ToImage(inputs, channels, style_size) for inputs in widths)
        self._pixels = [(4 << ((layer + 1) // 2)) ** 2 for layer in range(len(self.convs))]

    def forward(self, styles: Tensor, noise: bool = True) -> Tensor:
        check_batch(self, "styles", styles, (self.num_layers, self.style_size))
        style = styles.to(self.constant.dtype).unbind(1)
        noises: tuple[Tensor | None, ...] = (None,) * len(self.convs)
        if noise:
            # One draw for all layers: each keyed draw adds dozens of operations to a traced graph.
            drawn = torch.randn(
                styles.shape[0], sum(self._pixels), dtype=style[0].dtype, device=styles.device
            )
            noises = drawn.split(self._pixels, dim=1)

        features = self.convs[0](self.constant, style[0], noises[0])
        images = self.to_images[0](features, style[1])
        for level in range(1, len(self.to_images)):
            for layer in (2 * level - 1, 2 * level):
                features = self.convs[layer](features, style[layer], noises[layer])
            # An output shares its style with the next convolution, which gives the paper's 18 at 1024 px.
            images = upsample(images) + self.to_images[level](features, style[2 * level + 1])
        return images
