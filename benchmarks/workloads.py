"""The nets and batches that the benchmarks time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any, Literal

import architectures
import diffusion_nets
import torch
import torch.nn.functional as F
from architectures import Nets
from torch import Tensor, nn

import funcgan as fg


@dataclass(frozen=True)
class Workload:
    title: str
    nets: Callable[[], Nets]
    sample_shape: tuple[int, ...]
    latent_shape: tuple[int, ...]  # Of the generator's input, whether that is noise or data.
    batch_size: int
    method: Literal["wgan_gp", "stylegan2", "hinge"] = "wgan_gp"
    r1: bool = False
    distance: Callable[[Tensor, Tensor], Tensor] | None = None  # With one, a batch is (inputs, targets).
    one_pass: bool = False  # Whether funcgan's loss takes the real scores and R1 from one pass of the critic.


def mlps(generator: list[int], critic: list[int], slope: float = 0.2) -> Nets:
    def mlp(sizes: list[int]) -> nn.Module:
        layers: list[nn.Module] = []
        for pair in pairwise(sizes):
            layers += [nn.Linear(*pair), nn.LeakyReLU(slope) if slope else nn.ReLU()]
        return nn.Sequential(*layers[:-1])

    return mlp(generator), mlp(critic)


def _widths(width: int, size: int) -> list[int]:
    """Doubling at each halving of the side, down to 4 px."""
    return [min(width << level, 8 * width) for level in range((size // 4).bit_length() - 1)]


def dcgan_generator(width: int, size: int = 32) -> nn.Module:
    widths = _widths(width, size)[::-1]
    layers: list[nn.Module] = [nn.ConvTranspose2d(64, widths[0], 4)]
    for inputs, outputs in pairwise([*widths, 1]):
        layers += [nn.LeakyReLU(0.2), nn.ConvTranspose2d(inputs, outputs, 4, 2, 1)]
    return nn.Sequential(*layers, nn.Tanh())


def dcgan(width: int = 32, size: int = 32, norm: bool = False) -> Nets:
    widths = _widths(width, size)
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise([1, *widths]):
        layers.append(nn.Conv2d(inputs, outputs, 4, 2, 1))
        if norm and inputs > 1:
            layers.append(nn.InstanceNorm2d(outputs, affine=True))
        layers.append(nn.LeakyReLU(0.2))
    return dcgan_generator(width, size), nn.Sequential(*layers, nn.Conv2d(widths[-1], 1, 4), nn.Flatten())


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.first = nn.Conv2d(inputs, outputs, 3, padding=1)
        self.second = nn.Conv2d(outputs, outputs, 3, padding=1)
        self.skip = nn.Conv2d(inputs, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        inner = F.leaky_relu(self.second(F.leaky_relu(self.first(x), 0.2)), 0.2)
        return F.avg_pool2d(inner, 2) + self.skip(F.avg_pool2d(x, 2))


def residual() -> Nets:
    blocks = (Block(*pair) for pair in pairwise([16, 32, 64, 64]))
    return dcgan_generator(16), nn.Sequential(
        nn.Conv2d(1, 16, 1), *blocks, nn.Flatten(), nn.Linear(64 * 16, 1)
    )


def stylegan2(size: int = 32, width: int = 16, max_width: int = 64) -> Nets:
    synthesis = fg.nets.StyleSynthesis(size, 1, 64, width=width, max_width=max_width)
    generator = fg.nets.StyleGenerator(fg.nets.StyleMapping(64, 64, depth=2), synthesis)
    return generator, fg.nets.StyleCritic(size, 1, width=width, max_width=max_width)


_IMAGE, _LATENT = (1, 32, 32), (64, 1, 1)
_PENALISED = {
    "mlp-small": Workload("MLP 2-64-64-1", lambda: mlps([2, 64, 64, 2], [2, 64, 64, 1]), (2,), (2,), 64),
    "mlp-784": Workload(
        "MLP 784-512-256-1",
        lambda: mlps([100, 128, 256, 512, 1024, 784], [784, 512, 256, 1]),
        (784,),
        (100,),
        64,
    ),
    "mlp-wide": Workload(
        "MLP 2-512-512-512-1", lambda: mlps([2, 512, 512, 512, 2], [2, 512, 512, 512, 1], 0), (2,), (2,), 256
    ),
    "dcgan": Workload("DCGAN 32 px", dcgan, _IMAGE, _LATENT, 64),
    "dcgan-norm": Workload("DCGAN 32 px, InstanceNorm", lambda: dcgan(norm=True), _IMAGE, _LATENT, 64),
    "residual": Workload("Residual critic 32 px", residual, _IMAGE, _LATENT, 32),
    "stylegan2": Workload("StyleGAN2 32 px", stylegan2, _IMAGE, (64,), 32, "stylegan2"),
}
_HINGE = {
    "dcgan-r1": Workload(
        "DCGAN with R1", architectures.colour_dcgan, (3, 32, 32), (100, 1, 1), 48, "hinge", r1=True
    ),
    "grouped": Workload(
        "Grouped residual nets with R1", architectures.grouped, (3, 16, 16), _LATENT, 32, "hinge", r1=True
    ),
    "translator": Workload(
        "Image to image", architectures.translator, (3, 64, 64), (3, 64, 64), 4, "hinge", distance=F.l1_loss
    ),
    "vocoder": Workload(
        "Vocoder",
        architectures.vocoder,
        (1, 4096),
        (80, 64),
        8,
        "hinge",
        distance=architectures.spectral_distance,
    ),
    "transformers": Workload("Transformers", architectures.transformers, (1024, 8), (1024, 8), 4, "hinge"),
}
_TRANSFORMERS = {
    f"dit-{size**2 // 4}{'-r1' * r1}": Workload(
        f"Diffusion transformers, {size**2 // 4} tokens{', with R1' * r1}",
        partial(diffusion_nets.diffusion_transformers, size),
        (3, size, size),
        (3, size, size),
        batch_size,
        "hinge",
        r1,
    )
    for size, batch_size in ((16, 16), (32, 4))
    for r1 in (False, True)
}
STANDARD = _HINGE | _TRANSFORMERS | _PENALISED
WORKLOADS = STANDARD | {
    "unet": Workload("UNet with R1", diffusion_nets.unet, (3, 16, 16), (3, 16, 16), 12, "hinge", r1=True),
    **{
        f"{name}-one-pass": replace(_HINGE[name], title=f"{_HINGE[name].title}, in one pass", one_pass=True)
        for name in ("dcgan-r1", "grouped")
    },
    "dcgan-batch-640": Workload("DCGAN 32 px, ten times the batch", dcgan, _IMAGE, _LATENT, 640),
    "dcgan-128": Workload("DCGAN 128 px", lambda: dcgan(size=128), (1, 128, 128), _LATENT, 64),
    "dcgan-64": Workload("DCGAN 64 px", lambda: dcgan(64, 64), (1, 64, 64), _LATENT, 64),
    "stylegan2-128": Workload(
        "StyleGAN2 128 px", lambda: stylegan2(128, 64, 512), (1, 128, 128), (64,), 32, "stylegan2"
    ),
}


def build(workload: Workload, device: torch.device) -> tuple[nn.Module, nn.Module, Any]:
    """The same nets and real batch on every call."""
    torch.manual_seed(0)
    generator, critic = workload.nets()
    real = torch.rand(workload.batch_size, *workload.sample_shape) * 2 - 1
    batch: Any = real.to(device)
    if workload.distance:
        batch = (torch.randn(workload.batch_size, *workload.latent_shape).to(device), batch)
    return generator.to(device), critic.to(device), batch
