"""A small U-Net for flow matching, and the heads that make a critic from a diffusion model's features."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from funcgan.errors import InputError
from funcgan.nets._parts import check_batch, check_counts, check_labels, checked_shape
from funcgan.nets._spec import recorded

_FREQUENCIES, _LEAK = 8, 0.03


class _Block(nn.Module):
    """A residual convolution, whose input is scaled and shifted according to the level and the label."""

    def __init__(self, channels: int, embedding: int) -> None:
        super().__init__()
        self.modulation = nn.Linear(embedding, 2 * channels)
        self.conv = nn.Conv2d(channels, channels, 3, padding=1)

    def forward(self, maps: Tensor, embedding: Tensor) -> Tensor:
        scale, shift = self.modulation(embedding)[:, :, None, None].chunk(2, 1)
        return maps + self.conv(F.silu(maps * (1 + scale) + shift))


class _Dense(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(size), nn.Linear(size, size)

    def forward(self, hidden: Tensor) -> Tensor:
        return hidden + self.linear(F.silu(self.norm(hidden)))


def _bounded(flow: Tensor, noisy: Tensor, level: Tensor) -> Tensor:
    """Softly limits the flow to those of a clean pixel in [-1, 1].

    For a plain background the layers then need only overshoot, which they learn several times sooner.

    One bad update can saturate every pixel of a distilled student, which would then have no gradient to
    recover by. So for such a sample, at a level of 1, a little of the gradient passes straight through.
    """
    level = level.clamp_min(1e-3)
    below, above = (noisy - 1) / level - flow, flow - (noisy + 1) / level
    is_stuck = (level == 1) & (torch.maximum(below, above).amin((1, 2, 3), keepdim=True) > 0)
    leak = _LEAK * is_stuck * (flow - flow.detach())
    return flow + F.softplus(below, beta=3) - F.softplus(above, beta=3) + leak


class Denoiser(nn.Module):
    """Noisy images (N, *shape), noise levels (N,) and labels (N,) -> the flow, `noise - clean`.

    It is a U-Net for small pictures on a CPU, with the default `NoiseSchedule`. The clean pictures must be in
    [-1, 1]. It works on patches of 2×2 pixels, or 4×4 from a side of 24 up, and an MLP at its lowest
    resolution takes the place of attention. `feature_layers` names the layers that suit a critic.

    Args:
        shape: (channels, height, width) of one image, with sides of 4 or more.
        width: Channels at each resolution. The MLP has eight times as many units.
        classes: The number of classes to condition on, or 0 for none. The label `classes` stands for no
            class, as guidance needs.
    """

    @recorded
    def __init__(self, shape: Sequence[int], *, width: int = 48, classes: int = 0) -> None:
        super().__init__()
        check_counts(1, width=width)
        check_counts(0, classes=classes)
        self.shape, self.classes = checked_shape(shape), classes
        if len(self.shape) != 3 or min(self.shape[1:]) < 4:
            raise InputError(
                f"A Denoiser needs pictures (channels, height, width) with sides of 4 or more, not {shape}."
            )
        patch, embedding, hidden = 4 if min(self.shape[1:]) >= 24 else 2, 2 * width, 8 * width
        sides = [[side // patch for side in self.shape[1:]]]
        while len(sides) < 2 or min(sides[-1]) > 5:
            sides.append([(side + 1) // 2 for side in sides[-1]])
        lowest, above = width * math.prod(sides[-1]), sides[:-1]
        self.level = nn.Linear(2 * _FREQUENCIES, embedding)
        self.label = nn.Embedding(classes + 1, embedding) if classes else None
        self.patches = nn.Conv2d(self.shape[0], width, 2 * patch, patch, patch // 2)
        self.encoder = nn.ModuleList(_Block(width, embedding) for _ in above)
        self.down = nn.ModuleList(nn.Conv2d(width, width, 3, 2, 1) for _ in above)
        # Without the norms, most of these units die early in training.
        self.gather = nn.Sequential(
            nn.Linear(lowest + embedding, hidden), _Dense(hidden), _Dense(hidden), nn.LayerNorm(hidden)
        )
        self.spread = nn.Linear(hidden, lowest)
        self.up = nn.ModuleList(
            nn.ConvTranspose2d(width, width, 3, 2, 1, (1 - rows % 2, 1 - columns % 2))
            for rows, columns in reversed(above)
        )
        self.decoder = nn.ModuleList(_Block(width, embedding) for _ in above)
        left_over = (self.shape[1] % patch, self.shape[2] % patch)
        self.pixels = nn.ConvTranspose2d(width, 2 * self.shape[0], 2 * patch, patch, patch // 2, left_over)
        for param in self.pixels.parameters():
            nn.init.zeros_(param)
        self.feature_layers = (*(f"encoder.{index}" for index in range(len(above))), "gather")

    def forward(self, noisy: Tensor, levels: Tensor, labels: Tensor | None = None) -> Tensor:
        """The flow (N, *shape).

        Args:
            noisy: `(1 - level) * clean + level * noise`, of shape (N, *shape).
            levels: Noise levels (N,), from 0 to 1.
            labels: int64 classes (N,), if and only if the net has classes.
        """
        check_batch(self, "images", noisy, self.shape)
        check_labels(self, labels, self.classes, noisy)
        levels = levels.to(noisy.dtype)
        angles = levels[:, None] * 2 * torch.arange(1, _FREQUENCIES + 1, device=levels.device)
        embedding = self.level(torch.cat([angles.sin(), angles.cos()], 1))
        embedding = F.silu(embedding if self.label is None else embedding + self.label(labels))
        maps, skips = self.patches(noisy), []
        for block, down in zip(self.encoder, self.down, strict=True):
            skips.append(block(maps, embedding))
            maps = down(skips[-1])
        hidden = self.gather(torch.cat([maps.flatten(1), embedding], 1))
        maps = maps + self.spread(F.silu(hidden)).view(maps.shape)
        for up, block in zip(self.up, self.decoder, strict=True):
            maps = block(up(maps) + skips.pop(), embedding)
        # The layers only correct the flow that is exact for Gaussian data. A gain for each pixel lets them
        # remove its noise without carrying that through the lower resolutions.
        (offset, gain), level = self.pixels(F.silu(maps)).chunk(2, 1), levels[:, None, None, None]
        gaussian = (2 * level - 1) / (level**2 + (1 - level) ** 2) * noisy
        return _bounded(gaussian + (offset + (1 - level) * gain * noisy) / (level + 0.15), noisy, level)


class _MeanOverTokens(nn.Module):
    def forward(self, tokens: Tensor) -> Tensor:
        return tokens.mean(1)


def _head(shape: tuple[int, ...], width: int) -> nn.Sequential:
    if len(shape) > 3:
        raise InputError(f"Features are (C, H, W), (tokens, C) or (C,), with no batch axis, not {shape}.")
    if len(shape) < 3:
        layers = [nn.Linear(shape[-1], 4 * width), nn.LeakyReLU(0.2), *[_MeanOverTokens()] * (len(shape) - 1)]
        return nn.Sequential(*layers, nn.Linear(4 * width, 1))
    size = width * math.prod((side + 1) // 2 for side in shape[1:])
    layers = [nn.Conv2d(shape[0], width, 3, 2, 1), nn.LeakyReLU(0.2), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(size, 1))


def _unit_power(features: Tensor) -> Tensor:
    """A teacher's features differ widely in scale, between its layers and between noise levels."""
    wide = features.to(torch.promote_types(features.dtype, torch.float32))
    power = wide.square().mean(list(range(1, features.ndim)), keepdim=True)
    return (wide * (power + 1e-6).rsqrt()).to(features.dtype)


class FeatureHeads(nn.Module):
    """A list of features, such as `Features` returns -> scores (N, len(shapes)), from a small net on each.

    Args:
        shapes: The shape of each feature for one sample: (C, H, W), (tokens, C) or (C,).
        width: Hidden channels for a feature map. Tokens and vectors get four times as many.
    """

    def __init__(self, shapes: Sequence[Sequence[int]], *, width: int = 32) -> None:
        super().__init__()
        check_counts(1, width=width)
        self.shapes = [checked_shape(shape) for shape in shapes]
        self.heads = nn.ModuleList(_head(shape, width) for shape in self.shapes)

    def forward(self, features: Sequence[Tensor]) -> Tensor:
        """Scores (N, len(shapes)), where higher means more real.

        Args:
            features: One batch of features for each of `shapes`.
        """
        if (found := [tuple(x.shape[1:]) for x in features]) != self.shapes:
            raise InputError(f"These heads are for features {self.shapes}. Use FeatureHeads({found}).")
        return torch.cat([head(_unit_power(x)) for head, x in zip(self.heads, features, strict=True)], 1)
