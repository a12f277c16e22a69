"""Nets of the kinds that adversarial losses train today, in plain PyTorch."""

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrizations import weight_norm

Nets = tuple[nn.Module, nn.Module]  # The generator and the critic.


class Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


def colour_dcgan(width: int = 64) -> Nets:
    up: list[nn.Module] = [nn.ConvTranspose2d(100, 4 * width, 4, bias=False)]
    for inputs, outputs in pairwise([4 * width, 2 * width, width, 3]):
        up += [
            nn.BatchNorm2d(inputs),
            nn.ReLU(True),
            nn.ConvTranspose2d(inputs, outputs, 4, 2, 1, bias=False),
        ]
    down: list[nn.Module] = []
    for pair in pairwise([3, width, 2 * width, 4 * width]):
        down += [nn.Conv2d(*pair, 4, 2, 1), nn.LeakyReLU(0.2, True)]
    return nn.Sequential(*up, nn.Tanh()), nn.Sequential(*down, nn.Conv2d(4 * width, 1, 4), nn.Flatten())


def grouped(width: int = 64) -> Nets:
    """R3GAN's block, an inverted bottleneck with 16 channels to a group, at 4, 8 and 16 px."""

    def block() -> nn.Module:
        wide = 2 * width
        return Residual(
            nn.Conv2d(width, wide, 1),
            nn.LeakyReLU(0.2, True),
            nn.Conv2d(wide, wide, 3, padding=1, groups=wide // 16),
            nn.LeakyReLU(0.2, True),
            nn.Conv2d(wide, width, 1, bias=False),
        )

    def stages(scale: float) -> list[nn.Module]:
        resize = nn.Upsample(scale_factor=scale, mode="bilinear")
        return [block(), resize, block(), resize, block()]

    generator = nn.Sequential(nn.ConvTranspose2d(64, width, 4), *stages(2), nn.Conv2d(width, 3, 1))
    return generator, nn.Sequential(
        nn.Conv2d(3, width, 1), *stages(0.5), nn.Conv2d(width, 1, 4), nn.Flatten()
    )


def translator(width: int = 32) -> Nets:
    """CycleGAN's residual generator, and a patch critic."""

    def normed(layer: nn.Conv2d | nn.ConvTranspose2d, slope: float = 0.0) -> list[nn.Module]:
        activation = nn.LeakyReLU(slope, True) if slope else nn.ReLU(True)
        return [layer, nn.InstanceNorm2d(layer.out_channels), activation]

    def reflected(inputs: int, outputs: int, size: int) -> list[nn.Module]:
        return [nn.ReflectionPad2d(size // 2), *normed(nn.Conv2d(inputs, outputs, size))]

    widths, deep = [width, 2 * width, 4 * width], 4 * width
    layers = reflected(3, width, 7)
    for pair in pairwise(widths):
        layers += normed(nn.Conv2d(*pair, 3, 2, 1))
    layers += [Residual(*reflected(deep, deep, 3), *reflected(deep, deep, 3)[:-1]) for _ in range(3)]
    for pair in pairwise(widths[::-1]):
        layers += normed(nn.ConvTranspose2d(*pair, 3, 2, 1, 1))
    critic = [nn.Conv2d(3, width, 4, 2, 1), nn.LeakyReLU(0.2, True)]
    for pair in pairwise(widths):
        critic += normed(nn.Conv2d(*pair, 4, 2, 1), 0.2)
    generator = nn.Sequential(*layers, *reflected(width, 3, 7)[:2], nn.Tanh())
    return generator, nn.Sequential(*critic, nn.Conv2d(deep, 1, 4, 1, 1))


def vocoder(width: int = 128) -> Nets:
    """MelGAN's generator, from 80 bands to 64 samples a frame, and its critic."""

    def layer(*settings: int, kind: type = nn.Conv1d, **options: int) -> list[nn.Module]:
        return [nn.LeakyReLU(0.1), weight_norm(kind(*settings, **options))]

    up = layer(80, width, 7, padding=3)[1:]
    for inputs, outputs in pairwise([width >> level for level in range(4)]):
        up += layer(inputs, outputs, 8, 4, 2, kind=nn.ConvTranspose1d)
        for gap in (1, 3):
            dilated = layer(outputs, outputs, 3, padding=gap, dilation=gap)
            up.append(Residual(*dilated, *layer(outputs, outputs, 3, padding=1)))
    down = layer(1, 16, 15, padding=7)[1:]
    for inputs, outputs in pairwise([16, 64, 256]):
        down += layer(inputs, outputs, 41, 4, 20, groups=inputs // 4)
    generator = nn.Sequential(*up, *layer(width >> 3, 1, 7, padding=3), nn.Tanh())
    return generator, nn.Sequential(*down, *layer(256, 256, 5, padding=2), *layer(256, 1, 3, padding=1))


def spectral_distance(fake: Tensor, real: Tensor) -> Tensor:
    def spectrum(sound: Tensor) -> Tensor:
        window = torch.hann_window(512, device=sound.device)
        bins = torch.stft(sound.flatten(1).float(), 512, 128, window=window, return_complex=True)
        return (torch.view_as_real(bins).square().sum(-1) + 1e-3).log() / 2

    return F.l1_loss(spectrum(fake), spectrum(real))


def transformers(width: int = 64) -> Nets:
    def net(outputs: int) -> nn.Module:
        options: dict[str, Any] = {
            "dropout": 0.0,
            "activation": "gelu",
            "batch_first": True,
            "norm_first": True,
        }
        blocks = (nn.TransformerEncoderLayer(width, 4, 2 * width, **options) for _ in range(2))
        return nn.Sequential(nn.Linear(8, width), *blocks, nn.Linear(width, outputs))

    return net(8), net(1)
