"""StyleGAN2 (Karras et al., 2020): the mapping, the synthesis with skip outputs, and the residual critic."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn

from funcgan.errors import InputError
from funcgan.nets._parts import check_batch, check_counts, check_labels
from funcgan.nets._spec import recorded
from funcgan.nets._style_layers import (
    EqualisedConv,
    EqualisedLinear,
    activate,
    downsample,
    level_widths,
    modulated_conv,
    upsample,
    widened,
    without_autocast,
)


def _normalised(vectors: Tensor) -> Tensor:
    return vectors * (widened(vectors).square().mean(1, keepdim=True) + 1e-8).rsqrt().to(vectors.dtype)


class StyleMapping(nn.Module):
    """Latents (N, latent_size) and labels (N,) -> styles (N, style_size). It learns at 0.01 of the rate.

    Args:
        latent_size: The length of a latent vector.
        style_size: The length of a style vector.
        depth: The number of linear layers.
        classes: The number of classes to condition on, or 0 for none.
    """

    @recorded
    def __init__(
        self, latent_size: int = 512, style_size: int = 512, *, depth: int = 8, classes: int = 0
    ) -> None:
        super().__init__()
        check_counts(1, latent_size=latent_size, style_size=style_size, depth=depth)
        check_counts(0, classes=classes)
        self.latent_size, self.style_size, self.classes = latent_size, style_size, classes
        self.embedding = nn.Embedding(classes, latent_size) if classes else None
        sizes = [2 * latent_size if classes else latent_size, *[style_size] * depth]
        self.layers = nn.ModuleList(EqualisedLinear(*pair, rate=0.01) for pair in pairwise(sizes))

    def forward(self, latents: Tensor, labels: Tensor | None = None) -> Tensor:
        """Styles (N, style_size).

        Args:
            latents: Noise (N, latent_size).
            labels: int64 classes (N,), if and only if the net has classes.
        """
        check_batch(self, "latents", latents, (self.latent_size,))
        check_labels(self, labels, self.classes, latents)
        features = _normalised(latents)
        if self.embedding is not None:
            features = torch.cat([features, _normalised(self.embedding(labels))], dim=1)
        for layer in self.layers:
            features = activate(layer(features))
        return features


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

    Args:
        resolution: The side of the square images: a power of two from 16 to 1024.
        channels: Channels in an image.
        style_size: The length of a style vector.
        width: Channels at the full resolution, which double at each lower one. The default, 32768 /
            resolution, is the paper's configuration F.
        max_width: The most channels at any resolution.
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
        """Images (N, channels, resolution, resolution).

        Args:
            styles: One style for each layer, (N, num_layers, style_size).
            noise: Add the per-pixel noise, in eval mode too.
        """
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


_DECAY = 0.995


def _size(name: str, given: int | None, owner: str, net: nn.Module) -> int:
    size = getattr(net, name, None) if given is None else given
    if size is None:
        raise InputError(f"The {owner} has no `{name}` attribute. Pass StyleGenerator(..., {name}=...).")
    check_counts(1, **{name: size})
    return size


class StyleGenerator(nn.Module):
    """Latents (N, ...) and labels (N,) -> images, through any `mapping` and `synthesis`.

    The buffer `style_mean`, (num_layers, style_size), is the running mean that truncation pulls towards.

    Args:
        mapping: Takes latents, and labels if there are any, to (N, style_size) or (N, num_layers,
            style_size).
        synthesis: Takes styles (N, num_layers, style_size) to images.
        num_layers: The styles that `synthesis` takes for each image. By default `synthesis.num_layers`.
        style_size: The length of a style vector. By default `mapping.style_size`.
    """

    style_mean: Tensor
    style_weight: Tensor

    @recorded
    def __init__(
        self,
        mapping: nn.Module,
        synthesis: nn.Module,
        *,
        num_layers: int | None = None,
        style_size: int | None = None,
    ) -> None:
        super().__init__()
        for name, net in (("mapping", mapping), ("synthesis", synthesis)):
            if not isinstance(net, nn.Module):
                raise InputError(f"The {name} must be an nn.Module, not {net!r}. Wrap it in one.")
        self.mapping, self.synthesis = mapping, synthesis
        self.num_layers = _size("num_layers", num_layers, "synthesis", synthesis)
        self.style_size = _size("style_size", style_size, "mapping", mapping)
        like = next((p for p in self.parameters() if p.is_floating_point()), torch.empty(0))
        self.register_buffer("style_mean", like.new_zeros(self.num_layers, self.style_size))
        # The total weight of the batches seen, 1 - decay**count: dividing by it removes the bias.
        self.register_buffer("style_weight", like.new_zeros(()))

    def styles(
        self,
        latents: Tensor,
        labels: Tensor | None = None,
        *,
        truncation: float | Tensor = 1.0,
        track: bool = False,
    ) -> Tensor:
        """Styles (N, num_layers, style_size).

        Args:
            latents: Noise (N, ...).
            labels: int64 classes (N,), if and only if the net has classes.
            truncation: Pulls the styles towards their running mean: 1 leaves them alone, and 0 gives the
                mean.
            track: In training mode, advance `style_mean` with these styles.
        """
        styles = self.mapping(latents) if labels is None else self.mapping(latents, labels)
        if tuple(styles.shape[1:]) == (self.style_size,):
            styles = styles[:, None].expand(-1, self.num_layers, -1)
        elif tuple(styles.shape[1:]) != (self.num_layers, self.style_size):
            raise InputError(
                f"The mapping returned {tuple(styles.shape)}, not (N, {self.style_size}) or "
                f"(N, {self.num_layers}, {self.style_size}). Set num_layers and style_size to match it."
            )
        if track and self.training:
            batch_mean = styles.detach().mean(0, dtype=self.style_mean.dtype)
            self.style_weight.mul_(_DECAY).add_(1 - _DECAY)
            self.style_mean.add_((batch_mean - self.style_mean) * ((1 - _DECAY) / self.style_weight))
        if isinstance(truncation, Tensor) or truncation != 1:
            styles = self.style_mean + truncation * (styles - self.style_mean)
        return styles

    def synthesize(self, styles: Tensor) -> Tensor:
        """The images of the styles.

        Args:
            styles: One style for each layer, (N, num_layers, style_size).
        """
        return self.synthesis(styles)

    def forward(
        self, latents: Tensor, labels: Tensor | None = None, *, truncation: float | Tensor = 1.0
    ) -> Tensor:
        """Images, as `synthesize(styles(...))`.

        Args:
            latents: Noise (N, ...).
            labels: int64 classes (N,), if and only if the net has classes.
            truncation: Pulls the styles towards their running mean: 1 leaves them alone, and 0 gives the
                mean.
        """
        return self.synthesize(self.styles(latents, labels, truncation=truncation))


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

    Args:
        resolution: The side of the square images: a power of two from 16 to 1024.
        channels: Channels in an image.
        width: Channels at the full resolution, which double at each lower one. The default, 32768 /
            resolution, is the paper's configuration F.
        max_width: The most channels at any resolution.
        classes: The number of classes to condition on, or 0 for none.
        group_size: The most samples in a group of minibatch-stddev, which makes a score depend on the group's
            other samples. 1 keeps samples independent.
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
        """Scores (N, 1), where higher means more real.

        Args:
            images: A batch (N, channels, resolution, resolution).
            labels: int64 classes (N,), if and only if the net has classes.
        """
        check_batch(self, "images", images, self.shape)
        check_labels(self, labels, self.classes, images)
        features = self.blocks(activate(self.from_image(images)))
        features = activate(self.conv(append_minibatch_stddev(features, self.group_size)))
        features = activate(self.linear(features.flatten(1)))
        scores = self.score(features)
        if self.embedding is None:
            return scores
        return scores + (self.embedding(labels) * features).sum(1, keepdim=True) * self.score.scale
