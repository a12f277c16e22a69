"""StyleGAN2's residual discriminator (Karras et al., 2020, figure 7c)."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn

from funcgan.nets._checks import check_batch, check_counts, check_labels
from funcgan.nets._precision import widened
from funcgan.nets._resample import downsample
from funcgan.nets._style_layers import EqualisedConv, EqualisedLinear, activate, level_widths


def append_minibatch_stddev(features: Tensor, group_size: int) -> Tensor:
    """(N, C, H, W) -> (N, C + 1, H, W): the new channel is the mean deviation among neighbouring samples.

    Groups take the largest size from 2 to `group_size` that divides N, or else the whole batch.
    """
    count, _, height, width = features.shape
    fallback = count if group_size > 1 else 1
    size = next((size for size in range(group_size, 1, -1) if count % size == 0), fallback)
    groups = widened(features).flatten(1).unflatten(0, (-1, size))  # (group, member, feature)
    variance = (groups - groups.mean(1, keepdim=True)).square().mean(1)
    # The epsilon keeps every derivative finite where a group's members are equal.
    deviation = (variance + 1e-8).sqrt().mean(1).to(features.dtype)
    channel = deviation[:, None, None, None, None].expand(-1, size, 1, height, width).flatten(0, 1)
    return torch.cat([features, channel], dim=1)


class _ResidualBlock(nn.Module):
    """(N, inputs, 2H, 2W) -> (N, outputs, H, W)."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv = EqualisedConv(inputs, inputs, 3)
        self.down = EqualisedConv(inputs, outputs, 3, down=True)
        self.skip = EqualisedConv(inputs, outputs, 1, bias=False)

    def forward(self, features: Tensor) -> Tensor:
        residual = activate(self.down(activate(self.conv(features))))
        return (residual + self.skip(downsample(features))) * math.sqrt(0.5)


class StyleCritic(nn.Module):
    """Images (N, channels, resolution, resolution) and labels (N,) -> scores (N, 1).

    `width` and `max_width` are as in `StyleSynthesis`. Minibatch-stddev makes a score depend on the other
    samples of its group; `group_size=1` keeps samples independent.
    """

    def __init__(
        self,
        resolution: int,
        channels: int = 3,
        *,
        width: int | None = None,
        max_width: int = 512,
        classes: int = 0,
        group_size: int = 4,
    ) -> None:
        super().__init__()
        check_counts(1, channels=channels, group_size=group_size)
        check_counts(0, classes=classes)
        widths = level_widths(resolution, width, max_width)[::-1]
        self.shape, self.classes, self.group_size = (channels, resolution, resolution), classes, group_size
        self.from_image = EqualisedConv(channels, widths[0], 1)
        self.blocks = nn.Sequential(*(_ResidualBlock(*pair) for pair in pairwise(widths)))
        self.conv = EqualisedConv(widths[-1] + 1, widths[-1], 3)
        self.linear = EqualisedLinear(widths[-1] * 4 * 4, widths[-1])
        self.score = EqualisedLinear(widths[-1], 1)
        self.embedding = nn.Embedding(classes, widths[-1]) if classes else None

    def forward(self, images: Tensor, labels: Tensor | None = None) -> Tensor:
        check_batch(self, "images", images, self.shape)
        check_labels(self, labels, self.classes, images)
        features = self.blocks(activate(self.from_image(images)))
        features = activate(self.conv(append_minibatch_stddev(features, self.group_size)))
        features = activate(self.linear(features.flatten(1)))
        scores = self.score(features)
        if self.embedding is None:
            return scores
        return scores + (self.embedding(labels) * features).sum(1, keepdim=True) * self.score.scale
