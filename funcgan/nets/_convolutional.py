"""DCGAN (Radford et al., 2016) for images of any size, LeNet, and the choice between DCGAN and MLP."""

import math
from collections.abc import Sequence
from itertools import pairwise

from torch import Tensor, nn

from funcgan.errors import InputError
from funcgan.nets._mlp import MLPCritic, MLPGenerator
from funcgan.nets._parts import (
    LabelledLatents,
    ProjectionHead,
    check_batch,
    check_counts,
    check_labels,
    checked_shape,
)
from funcgan.nets._spec import recorded


def _pyramid(shape: Sequence[int], width: int) -> list[tuple[int, ...]]:
    """(C, H, W) of the image and of each feature map below it, halved until the shorter side is near 4."""
    image = checked_shape(shape)
    if len(image) != 3 or min(image[1:]) < 8:
        raise InputError(
            f"A DCGAN needs a shape (channels, height, width) with sides of 8 or more, not {image}. "
            "Put the channels first, or use MLPGenerator and MLPCritic for tables and tiny images."
        )
    stages = max(2, round(math.log2(min(image[1:]))) - 2)
    return [image, *((width * min(2**i, 8), image[1] >> (i + 1), image[2] >> (i + 1)) for i in range(stages))]


class DCGANGenerator(nn.Module):
    """Latents (N, latent_size) and labels (N,) -> images (N, *shape) in [-1, 1].

    Args:
        shape: (channels, height, width) of one image, with sides of 8 or more.
        latent_size: The length of a latent vector.
        width: Channels in the last hidden layer. Earlier layers double it, up to 8 times.
        classes: The number of classes to condition on, or 0 for none.
    """

    @recorded
    def __init__(
        self, shape: Sequence[int], latent_size: int = 64, *, width: int = 32, classes: int = 0
    ) -> None:
        super().__init__()
        check_counts(1, latent_size=latent_size, width=width)
        check_counts(0, classes=classes)
        maps = _pyramid(shape, width)[::-1]
        self.shape, self.latent_size, self.classes = maps[-1], latent_size, classes
        self.inputs = LabelledLatents(latent_size, classes)
        layers = [nn.Linear(self.inputs.size, math.prod(maps[0]), bias=False), nn.Unflatten(1, maps[0])]
        for stage, (small, large) in enumerate(pairwise(maps), start=2):
            odd = (large[1] % 2, large[2] % 2)
            layers += [
                nn.BatchNorm2d(small[0]),
                nn.ReLU(),
                nn.ConvTranspose2d(small[0], large[0], 4, 2, 1, output_padding=odd, bias=stage == len(maps)),
            ]
        self.layers = nn.Sequential(*layers, nn.Tanh())

    def forward(self, latents: Tensor, labels: Tensor | None = None) -> Tensor:
        """Samples (N, *shape).

        Args:
            latents: Noise (N, latent_size).
            labels: int64 classes (N,), if and only if the net has classes.
        """
        check_batch(self, "latents", latents, (self.latent_size,))
        check_labels(self, labels, self.classes, latents)
        return self.layers(self.inputs(latents, labels))


class DCGANCritic(nn.Module):
    """Images (N, *shape) and labels (N,) -> scores (N, outputs).

    InstanceNorm stands in for the paper's BatchNorm, so that samples stay independent, as a gradient
    penalty assumes.

    Args:
        shape: (channels, height, width) of one image, with sides of 8 or more.
        width: Channels in the first hidden layer. Later layers double it, up to 8 times.
        classes: The number of classes to condition on, or 0 for none.
        outputs: Scores for each sample.
    """

    def __init__(self, shape: Sequence[int], *, width: int = 32, classes: int = 0, outputs: int = 1) -> None:
        super().__init__()
        check_counts(1, width=width, outputs=outputs)
        check_counts(0, classes=classes)
        maps = _pyramid(shape, width)
        self.shape, self.classes = maps[0], classes
        layers = [nn.Conv2d(maps[0][0], maps[1][0], 4, 2, 1), nn.LeakyReLU(0.2)]
        for large, small in pairwise(maps[1:]):
            layers += [
                nn.Conv2d(large[0], small[0], 4, 2, 1, bias=False),
                nn.InstanceNorm2d(small[0], affine=True),
                nn.LeakyReLU(0.2),
            ]
        self.layers = nn.Sequential(*layers, nn.Flatten())
        self.head = ProjectionHead(math.prod(maps[-1]), outputs, classes)

    def forward(self, images: Tensor, labels: Tensor | None = None) -> Tensor:
        """Scores (N, outputs), where higher means more real.

        Args:
            images: Samples (N, *shape).
            labels: int64 classes (N,), if and only if the net has classes.
        """
        check_batch(self, "images", images, self.shape)
        check_labels(self, labels, self.classes, images)
        return self.head(self.layers(images), labels)


def lenet(shape: Sequence[int], features: int = 500) -> nn.Sequential:
    """Images (N, *shape) -> features (N, features), through two 5×5 convolutions with max pooling.

    Args:
        shape: (channels, height, width) of one image.
        features: The length of the output.
    """
    if len(shape) != 3 or min(shape[1:]) < 16:
        raise InputError(f"LeNet takes (C, H, W) images with sides of 16 or more, not {shape}. Resize them.")
    check_counts(1, features=features)
    height, width = ((side - 12) // 4 for side in shape[1:])
    return nn.Sequential(
        *(nn.Conv2d(shape[0], 20, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(20, 50, 5), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(50 * height * width, features), nn.ReLU()),
    )


def default_pair(
    shape: Sequence[int], latent_size: int = 64, *, width: int | None = None, classes: int = 0
) -> tuple[nn.Module, nn.Module]:
    """A generator and a critic: a DCGAN for images with sides of 16 or more, and otherwise MLPs.

    Args:
        shape: The shape of one sample, such as `data.shape`.
        latent_size: The length of a latent vector.
        width: The width of both nets. By default 32 for a DCGAN and 256 for MLPs.
        classes: The number of classes to condition on, or 0 for none.
    """
    shape = checked_shape(shape)
    if len(shape) == 3 and min(shape[1:]) >= 16:
        width = 32 if width is None else width
        return (
            DCGANGenerator(shape, latent_size, width=width, classes=classes),
            DCGANCritic(shape, width=width, classes=classes),
        )
    width = 256 if width is None else width
    # A table's extremes are at -1 and 1, which tanh could never reach.
    return (
        MLPGenerator(shape, latent_size, width=width, classes=classes, tanh=len(shape) > 1),
        MLPCritic(shape, width=width, classes=classes),
    )
